"""How far a metric may drift from its snapshot. docs/snapshots.md gives the measured noise."""

import math

from pytest_quantcheck.common.metrics import Metric, Unit
from pytest_quantcheck.inputs.settings import SnapshotSettings, Tolerance

_ALWAYS_HELD = ("kld_mean", "top1", "file_size")

_TOLERANCES = {
    "kld_mean": Tolerance(relative=0.1, absolute=1e-4),
    "kld_max": Tolerance(relative=2.0, absolute=0.01),
    "loss": Tolerance(relative=0.01, absolute=0.01),
    "perplexity": Tolerance(relative=0.02),
    "perplexity_ratio": Tolerance(relative=0.02),
    "delta_p_rms": Tolerance(relative=0.15, absolute=0.001),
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
    room = max(tolerance.relative * abs(recorded), tolerance.absolute)
    if tokens and wanted.name not in settings.tolerance:
        room = max(room, _noise(wanted, recorded) / math.sqrt(tokens))
    return recorded - room if wanted.higher_is_better else recorded + room


def _noise(wanted: Metric, recorded: float) -> float:
    if wanted.name.startswith("kld_"):
        return _KLD_NOISE * recorded
    if wanted.unit is Unit.SHARE and wanted.higher_is_better:
        return _AGREEMENT_NOISE * math.sqrt(max(recorded * (1 - recorded), 0))
    return 0.0
