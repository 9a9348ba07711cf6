"""Holding models to the loss and accuracy that their training recorded."""

from collections.abc import Mapping

from pytest_quantcheck.checks.limits import default_quality, expected_bits
from pytest_quantcheck.checks.verdict import Limit, judge, judge_problems
from pytest_quantcheck.common.errors import SettingsError
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.common.record import LimitSource
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.inputs.training_log import TrainingLog
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.reference_logits import ReferenceLogits

_CAUSES = (
    "Suspect a wrong checkpoint, an adapter that was not merged, another chat template, "
    "or a corpus unlike the training's."
)


def assert_training_log(
    comparison: Comparison,
    log: TrainingLog,
    *,
    loss: float | None = None,
    token_accuracy: float | str | None = None,
) -> None:
    """The quant fits the text no worse than the log says. The keywords are tolerances."""
    __tracebackhide__ = True
    given = {"loss": loss, "token_accuracy": token_accuracy}
    tolerances = {name: metric(name).parse_limit(v) for name, v in given.items() if v is not None}
    hold_quant(comparison, log, tolerances, "test")


def hold_quant(
    comparison: Comparison, log: TrainingLog, tolerances: Mapping[str, float], source: LimitSource
) -> None:
    __tracebackhide__ = True
    # The log knows nothing of quantization, so the defaults leave room for a healthy one's cost.
    healthy = default_quality(expected_bits(comparison.quant), builtin_text=True)
    cost = {"loss": healthy["kld_mean"], "token_accuracy": (1 - healthy["top1"]) / 4}
    limits = {}
    for name, room in _rooms(log, tolerances, cost).items():
        logged = log.metrics[name]
        worst = max(logged - room, 0) if metric(name).higher_is_better else logged + room
        limits[name] = Limit(worst, source)
    logged_values = " and ".join(_logged(log, name) for name in log.metrics)
    judge(comparison, limits, printable(f"{log.path.name} has {logged_values}. {_CAUSES}"))


def hold_baseline(data: CalibrationData, log: TrainingLog, tolerances: Mapping[str, float]) -> None:
    """In both directions: a model that fits far better than the log says is another one too."""
    __tracebackhide__ = True
    fit = ReferenceLogits(data).fit(range(len(data.chunks)))
    problems = [
        f"The baseline {data.baseline.source.label} on {data.name}: {wanted.title} is "
        f"{wanted.format(value)}, where {log.path.name} has {_logged(log, name)}. "
        f"The tolerance is {wanted.format(room)}."
        for name, room in _rooms(log, tolerances, {}).items()
        for wanted, value in [(metric(name), getattr(fit, name))]
        if not abs(value - log.metrics[name]) <= room
    ]
    judge_problems(data.baseline.runtime, None, "baseline", problems, _CAUSES)


def _rooms(
    log: TrainingLog, tolerances: Mapping[str, float], cost: Mapping[str, float]
) -> dict[str, float]:
    for name in tolerances.keys() - log.metrics.keys():
        raise SettingsError(f"There is a tolerance for {name}, which {log.path} does not record.")
    usual = {"loss": max(0.1, 0.1 * log.loss), "token_accuracy": 0.05}
    return {name: tolerances.get(name, usual[name] + cost.get(name, 0)) for name in log.metrics}


def _logged(log: TrainingLog, name: str) -> str:
    return f"{metric(name).format(log.metrics[name])} ({log.origins[name]})"
