"""The checks that take no limit: a quant's integrity, and the baseline's own health."""

import json
import math
from collections.abc import Iterator, Sequence

from pytest_quantcheck.checks.limits import main_kind
from pytest_quantcheck.checks.verdict import judge_problems
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.naming import matches
from pytest_quantcheck.measurements.early_stopping import FIRST_LOOK, chunk_order
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.integrity.tensors import non_finite_tensors
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.embeddings import Passages
from pytest_quantcheck.results.integrity import Integrity
from pytest_quantcheck.results.reference_logits import ReferenceLogits

# Even a model of a few million weights gets a quarter of ordinary text right.
_CHANCE_ACCURACY = 0.05
_CHANCE_LOSS = 0.7  # As a share of the loss of a uniform guess.
_CHANCE_RECOGNITION = 0.7


def assert_integrity(model: Quant, corpora: Sequence[Corpus] = ()) -> None:
    """The file has the baseline's tokenizer, template, hyperparameters and tensors."""
    __tracebackhide__ = True
    findings = Integrity(model, corpora).findings()
    problems = [f"{model.name} ({model.source.label}): {found.message}" for found in findings]
    judge_problems(model.runtime, model.name, "integrity", problems, _advice(findings))


def assert_baseline_is_sound(project: Project) -> None:
    """A quant can match a broken baseline perfectly."""
    __tracebackhide__ = True
    source = project.baseline.source

    def accepted(key: str) -> bool:
        return any(matches(pattern, key) for pattern in project.settings.accept)

    findings = [f for f in non_finite_tensors(source.weights.summaries) if not accepted(f.key)]
    if not findings and not accepted("baseline"):
        embeds = main_kind(project.baseline, *project.quants.values()) == "embeddings"
        findings += _tells_no_texts_apart(project) if embeds else _no_better_than_chance(project)
    problems = [f"The baseline {source.label}: {found.message}" for found in findings]
    judge_problems(project.runtime, None, "baseline", problems, _advice(findings))


def _no_better_than_chance(project: Project) -> Iterator[Finding]:
    uniform = math.log(max(project.baseline.source.header.vocabulary_size, 1))
    for data in project.corpora.values():
        reference = ReferenceLogits(data)
        if not project.settings.early_stop:
            reference.complete()  # The quants need all of it, and one load is quicker than two.
        fit = reference.fit(chunk_order(len(reference))[:FIRST_LOOK])
        if fit.token_accuracy >= _CHANCE_ACCURACY or fit.loss <= _CHANCE_LOSS * uniform:
            return
    yield Finding(
        "baseline",
        f"it is garbage. On {data.name} it gets {fit.token_accuracy:.1%} of tokens right, with a "
        f"perplexity of {math.exp(fit.loss):,.0f}, so agreeing with it proves nothing. "
        "Convert it again.",
    )


def _tells_no_texts_apart(project: Project) -> Iterator[Finding]:
    for data in project.corpora.values():
        if (recognition := Passages(data).baseline_recognition()) >= _CHANCE_RECOGNITION:
            return
    yield Finding(
        "baseline",
        f"its vectors do not tell texts apart. On {data.name}, most of a passage is nearer to the "
        f"whole of it than to another only {recognition:.0%} of the time, so agreeing with it "
        "proves nothing. Convert it again.",
    )


def _advice(findings: Sequence[Finding]) -> str:
    keys = list(dict.fromkeys(finding.key for finding in findings if finding.may_be_deliberate))[:5]
    if not keys:
        return ""
    return f"If this is deliberate, say so in quantcheck.toml: accept = {json.dumps(keys)}"
