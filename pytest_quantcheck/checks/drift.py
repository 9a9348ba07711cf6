"""How far a metric may drift from its snapshot. docs/snapshots.md gives the measured noise."""

import math

from pytest_quantcheck.common.metrics import Metric, Unit
from pytest_quantcheck.inputs.settings import SnapshotSettings, Tolerance

# Each is held wherever its measurement is checked anyway.
_ALWAYS_HELD = ("kld_mean", "top1", "file_size", "cosine_mean", "recall")

_TOLERANCES = {
    "kld_mean": Tolerance(relative=0.1, absolute=1e-4),
    "kld_max": Tolerance(relative=2.0, absolute=0.01),
    "loss": Tolerance(relative=0.01, absolute=0.01),
    "perplexity": Tolerance(relative=0.02),
    "perplexity_ratio": Tolerance(relative=0.02),
    "delta_p_rms": Tolerance(relative=0.15, absolute=0.001),
    "recall": Tolerance(absolute=0.06),
    "recall_mean": Tolerance(absolute=0.03),
    "recall_drop": Tolerance(absolute=0.06),
    "first_divergent_token": Tolerance(relative=0.75, absolute=4.0),
    "ends_turn": Tolerance(absolute=0.25),
    "cosine_mean": Tolerance(relative=0.15, absolute=2e-5),
    "cosine_min": Tolerance(relative=1.0, absolute=1e-4),
    "neighbor_overlap": Tolerance(absolute=0.03),
    "file_size": Tolerance(relative=0.005, absolute=4096.0),
    "bits_per_weight": Tolerance(relative=0.005),
    "peak_memory": Tolerance(relative=0.05, absolute=8.0 * 2**20),
    "gpu_memory": Tolerance(relative=0.05, absolute=8.0 * 2**20),
}
_BY_UNIT = {Unit.SHARE: Tolerance(absolute=0.01), Unit.NATS: Tolerance(relative=0.3, absolute=1e-3)}
_OTHERWISE = Tolerance(relative=0.3)

# Another build rounds otherwise at every token. That averages out with the root of their number.
_KLD_NOISE = 5.0
_AGREEMENT_NOISE = 4.0


def held_metrics(settings: SnapshotSettings) -> list[str]:
    return list(dict.fromkeys([*_ALWAYS_HELD, *settings.metrics, *settings.tolerance]))


def drift_limit(wanted: Metric, recorded: float, tokens: int, settings: SnapshotSettings) -> float:
    """The worst value that still counts as the recorded one. `tokens` is 0 without a corpus."""
    default = _TOLERANCES.get(wanted.name) or _BY_UNIT.get(wanted.unit, _OTHERWISE)
    tolerance = settings.tolerance.get(wanted.name, default)
    scale = 1 - recorded if wanted.unit is Unit.COSINE else abs(recorded)
    room = max(tolerance.relative * scale, tolerance.absolute)
    if tokens and wanted.name not in settings.tolerance:
        room = max(room, _noise(wanted, recorded) / math.sqrt(tokens))
    return recorded - room if wanted.higher_is_better else recorded + room


def _noise(wanted: Metric, recorded: float) -> float:
    if wanted.name.startswith("kld_"):
        return _KLD_NOISE * recorded
    if wanted.unit is Unit.SHARE and wanted.higher_is_better:
        return _AGREEMENT_NOISE * math.sqrt(max(recorded * (1 - recorded), 0))
    return 0.0
