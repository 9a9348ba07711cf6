"""The assertions for users' tests."""

from collections.abc import Mapping

from pytest_quantcheck.checks.verdict import Limit, judge
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.embeddings import Embeddings
from pytest_quantcheck.results.generation import Generation
from pytest_quantcheck.results.latency import Latency
from pytest_quantcheck.results.measurement import Measurement
from pytest_quantcheck.results.memory import Memory
from pytest_quantcheck.results.recall import Recall
from pytest_quantcheck.results.size import Size

Amount = float | str | None  # A number, or one with its unit: "400 MiB", "800 ms", "85%".


def assert_limits(measurement: Measurement, **limits: Amount) -> None:
    """Hold any measurement to limits that go by their metric names, as in the settings."""
    __tracebackhide__ = True
    judge(measurement, _parse(measurement, limits))


def _parse(measurement: Measurement, written: Mapping[str, Amount]) -> dict[str, Limit]:
    __tracebackhide__ = True
    if not isinstance(measurement, Measurement):
        raise TypeError(f"Expected a measurement such as `comparison`, not {measurement!r}.")
    limits = {
        name: Limit(metric(name).parse_limit(value), "test")
        for name, value in written.items()
        if value is not None
    }
    if not limits:
        raise TypeError("Give at least one limit: without any, this check could not fail.")
    for name in limits:
        if metric(name).kind not in measurement.kinds:
            raise TypeError(f"{name} is not a metric of {measurement!r}.")
    return limits


def assert_kld(
    comparison: Comparison,
    *,
    mean: Amount = None,
    median: Amount = None,
    max: Amount = None,
    score: Amount = None,
    **percentiles: Amount,
) -> None:
    """Ceilings on the KL divergence, in nats. Any percentile will do: `p95`, `p99`, `p99_9`."""
    __tracebackhide__ = True
    limits = {"mean": mean, "median": median, "max": max, "score": score} | percentiles
    assert_limits(comparison, **{f"kld_{name}": value for name, value in limits.items()})


def assert_top_token_agreement(
    comparison: Comparison, at_least: Amount = None, *, top5: Amount = None
) -> None:
    """Floors on how often the baseline's top token is the quant's, or among the quant's five."""
    __tracebackhide__ = True
    assert_limits(comparison, top1=at_least, top5=top5)


def assert_perplexity(
    comparison: Comparison, at_most: Amount = None, *, ratio: Amount = None
) -> None:
    """Ceilings on the quant's perplexity, and on its ratio to the baseline's."""
    __tracebackhide__ = True
    assert_limits(comparison, perplexity=at_most, perplexity_ratio=ratio)


def assert_size(model: Quant, *, file_size: Amount = None, bits_per_weight: Amount = None) -> None:
    __tracebackhide__ = True
    assert_limits(Size(model), file_size=file_size, bits_per_weight=bits_per_weight)


def assert_memory(memory: Memory, peak: Amount = None, *, gpu: Amount = None) -> None:
    """Ceilings on main memory and on GPU memory."""
    __tracebackhide__ = True
    assert_limits(memory, peak_memory=peak, gpu_memory=gpu)


def assert_latency(latency: Latency, **limits: Amount) -> None:
    """Floors on rates and speed-ups, and ceilings on times, by metric name."""
    __tracebackhide__ = True
    assert_limits(latency, **limits)


def assert_recall(
    recall: Recall, at_least: Amount = None, *, drop: Amount = None, mean: Amount = None
) -> None:
    """`at_least` and `drop` hold at every length. `mean` is a floor on the mean over lengths."""
    __tracebackhide__ = True
    assert_limits(recall, recall=at_least, recall_drop=drop, recall_mean=mean)


def assert_generation(
    generation: Generation, first_divergent_token: Amount = None, *, ends_turn: Amount = None
) -> None:
    """Floors on how long the output follows the baseline's, and on the share of turns it ends."""
    __tracebackhide__ = True
    assert_limits(generation, first_divergent_token=first_divergent_token, ends_turn=ends_turn)


def assert_embeddings(embeddings: Embeddings, **limits: Amount) -> None:
    """Floors on `cosine_mean`, `cosine_min` and `neighbor_overlap`."""
    __tracebackhide__ = True
    assert_limits(embeddings, **limits)
