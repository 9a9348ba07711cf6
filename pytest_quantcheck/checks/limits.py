"""The limits that hold for a quant: the defaults of its family, under the settings' own."""

import math
from contextlib import suppress

from pytest_quantcheck.checks.drift import held_metrics
from pytest_quantcheck.checks.verdict import Limit
from pytest_quantcheck.common.errors import QuantcheckError
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.inputs.model_file import bits_per_weight
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.measurements.embeddings import is_embedder
from pytest_quantcheck.project.model import Model
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.training import read_training_log, training_corpus
from pytest_quantcheck.results.catalog import KINDS, measurements_of
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.embeddings import Embeddings
from pytest_quantcheck.results.measurement import Measurement

# Healthy models differ tenfold, so these only tell broken from working. By nominal bits:
# the highest mean KLD and the lowest top-token agreement on the built-in text.
_FAMILIES = {
    8: (0.05, 0.85),
    6: (0.10, 0.80),
    5: (0.25, 0.70),
    4: (0.70, 0.55),
    3: (1.00, 0.50),
    2: (2.00, 0.35),
    1: (4.50, 0.20),
}
_FEW_TOKENS = 250
# Likewise for embedding models: floors on the mean cosine, the lowest, and the neighbor overlap.
_EMBEDDING_FAMILIES = {
    8: (0.99, 0.90, 0.75),
    6: (0.98, 0.85, 0.70),
    5: (0.95, 0.75, 0.60),
    4: (0.90, 0.65, 0.50),
    3: (0.80, 0.50, 0.40),
    2: (0.60, 0.25, 0.25),
    1: (0.30, 0.05, 0.10),
}


def _family(bits: float) -> int:
    return max((family for family in _FAMILIES if family <= bits), default=1)


def default_quality(
    bits: float, *, builtin_text: bool, tokens: float = math.inf
) -> dict[str, float]:
    kld, top1 = _FAMILIES[_family(bits)]
    if not builtin_text:  # Chats, long documents and rare languages read far higher.
        kld, top1 = round(1.25 * kld + 0.3, 2), round(top1 - 0.1, 2)
    if tokens < _FEW_TOKENS:  # One or two unlucky tokens must not call a quant broken.
        kld *= 1 + 5 / math.sqrt(tokens)
        top1 = max(top1 - 3 * math.sqrt(top1 * (1 - top1) / tokens), 0)
    return {"kld_mean": kld, "top1": top1}


def expected_bits(quant: Quant) -> float:
    """The coarser of its weights and its KV cache sets what to expect of it."""
    weights = nominal_bits(quant.type or "") or bits_per_weight(quant.source.header) - 0.5
    return min(weights, nominal_bits(quant.engine.kv_cache) or 16)


def written_limits(quant: Quant, kind: str) -> dict[str, float | None]:
    """Later tables win, and None lifts a limit."""
    return {
        name: value
        for pattern, table in quant.settings.limits.items()
        if quant.matches(pattern)
        for name, value in table.items()
        if metric(name).kind == kind
    }


def default_limits(measurement: Measurement) -> dict[str, float]:
    if isinstance(measurement, Comparison):
        builtin_text = measurement.data.corpus.is_builtin
        return default_quality(
            expected_bits(measurement.quant), builtin_text=builtin_text, tokens=measurement.tokens
        )
    if isinstance(measurement, Embeddings):
        mean, lowest, overlap = _EMBEDDING_FAMILIES[_family(expected_bits(measurement.quant))]
        cosines = {"cosine_mean": mean, "cosine_min": lowest}
        # Among near copies, which other text may hold, the nearest is a matter of chance.
        return cosines | (
            {"neighbor_overlap": overlap} if measurement.data.corpus.is_builtin else {}
        )
    return {}


def limits_for(measurement: Measurement, kind: str) -> dict[str, Limit]:
    written = written_limits(measurement.quant, kind)
    defaults = {
        name: Limit(value, "default") for name, value in default_limits(measurement).items()
    }
    return {name: limit for name, limit in defaults.items() if name not in written} | {
        name: Limit(value, "settings") for name, value in written.items() if value is not None
    }


def main_kind(*models: Model) -> str:
    """What is checked unasked. The first model that can be read without a download decides."""
    if task := models[0].settings.task:
        return "embeddings" if task == "embedding" else "comparison"
    for source in (model.source for model in models if model.source.is_at_hand):
        with suppress(QuantcheckError):  # Its own tests report that.
            return "embeddings" if is_embedder(source.header) else "comparison"
    return "comparison"


def kinds_to_check(quant: Quant) -> list[str]:
    """The main kind always, and the other measurements only where a limit asks for them."""
    main = main_kind(quant.baseline, quant)
    return [
        kind
        for kind in KINDS
        if kind == main or any(v is not None for v in written_limits(quant, kind).values())
    ]


def kinds_to_snapshot(quant: Quant) -> dict[str, list[str]]:
    """The metrics that the snapshot holds, by kind. Only its own settings add a measurement."""
    settings, measured = quant.settings.snapshot, {"size", *kinds_to_check(quant)}
    asked = {*settings.metrics, *settings.tolerance}
    held = [n for n in held_metrics(settings) if n in asked or metric(n).kind in measured]
    by_kind = {kind: [name for name in held if metric(name).kind == kind] for kind in KINDS}
    return {kind: names for kind, names in by_kind.items() if names}


def validate_limits(project: Project) -> None:
    """Refuse a pattern that matches nothing, and a limit whose measurement lacks a setting."""
    project.select(list(project.settings.limits), f"{project.configuration.file}: limits")
    if project.settings.training_log:
        read_training_log(project)
        training_corpus(project)
    for quant in project.quants.values():
        for kind in (*kinds_to_check(quant), *kinds_to_snapshot(quant)):
            measurements_of(kind, quant, project.corpora)
