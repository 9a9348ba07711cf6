"""What is wrong with a quant's file, whatever its KLD."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

from pytest_quantcheck.common.errors import ModelError, QuantcheckError
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.model_file import file_type
from pytest_quantcheck.inputs.naming import short_name, type_in
from pytest_quantcheck.measurements.integrity import identity, tokenizer
from pytest_quantcheck.measurements.integrity.finding import Finding
from pytest_quantcheck.measurements.integrity.metadata import ARCHITECTURE, compare_metadata
from pytest_quantcheck.measurements.integrity.tensors import compare_tensors, tensor_errors
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.sources.local import Source

_MOST_CORPUS_LINES = 20_000


class Integrity:
    def __init__(self, quant: Quant, corpora: Sequence[Corpus] = ()) -> None:
        self.quant, self._corpora = quant, corpora
        self._own, self._baseline = quant.source, quant.baseline.source

    def findings(self) -> list[Finding]:
        """All that the `accept` setting does not excuse."""
        own, baseline, cache = self._own, self._baseline, self.quant.runtime.cache
        metadata = self._unexcused(compare_metadata(baseline.header, own.header))
        if any(finding.key == ARCHITECTURE for finding in metadata):
            return metadata  # All else would differ too, and bury the cause.
        tensors = self._unexcused(
            cache.remember(
                cache.folder("integrity", baseline.sha256, own.sha256),
                list[Finding],
                lambda: compare_tensors(baseline.weights, own.weights),
            )
        )
        faulty = {finding.key for finding in tensors}
        return self._unexcused(
            [
                *own.provenance(self._corpora),
                *self._misnaming(),
                *identity.shards_of_another_quant(own.outline, own.header),
                *identity.shards_of_another_model(own.outline, own.header, faulty),
                *metadata,
                *self._tokenizer_findings(),
                *tensors,
            ]
        )

    def require_same_vocabulary(self) -> None:
        """Distributions over different tokens cannot be compared."""
        expected, found = self._baseline.header, self._own.header
        if expected.predicts_next_token != found.predicts_next_token:
            encoder = self._own if expected.predicts_next_token else self._baseline
            raise ModelError(
                f"{self._own.label} cannot be compared with the baseline. {encoder.label} is an "
                f"encoder ({encoder.header.architecture}): it has no next-token distribution."
            )
        if expected.metadata.get(tokenizer.TOKENS) == found.metadata.get(tokenizer.TOKENS):
            return
        if self.quant.accepts(tokenizer.TOKENS) and expected.real_tokens <= found.vocabulary_size:
            return
        cause = next(f for f in self._tokenizer_findings() if f.key == tokenizer.TOKENS)
        raise ModelError(f"{self._own.label} cannot be compared with the baseline. {cause.message}")

    def tensor_ranking(self, count: int = 3) -> str:
        if self._baseline.weights is self._own.weights:  # A checkpoint has no GGUF tensors.
            return ""
        errors = tensor_errors(self._baseline.weights, self._own.weights)
        lines = [f"  {printable(str(error))}" for error in errors[:count]]
        if errors and errors[0].error < 2 * errors[0].expected:
            lines.append("  None of them stands out from ordinary rounding.")
        return "\n".join(["The tensors furthest from what their type should give:", *lines])

    def _unexcused(self, findings: Iterable[Finding]) -> list[Finding]:
        return [finding for finding in findings if not self.quant.accepts(finding.key)]

    def _tokenizer_findings(self) -> list[Finding]:
        own, baseline = self._own, self._baseline
        if tokenizer.tokenizer_hash(own.header) == tokenizer.tokenizer_hash(baseline.header):
            return []
        quoted = self._corpora if self.quant.settings.quote_corpus else ()
        lines = (line for corpus in quoted for line in corpus.text.splitlines(keepends=True))
        count = min(own.header.real_tokens, baseline.header.real_tokens)
        changed = tokenizer.differing_tokens(baseline.vocabulary, own.vocabulary, count)[:20]
        texts = [baseline.vocabulary.pieces[token].decode(errors="ignore") for token in changed]
        expected = baseline.vocabulary.probes | baseline.tokenize(
            [*texts, *islice(lines, _MOST_CORPUS_LINES)]
        )
        return list(
            tokenizer.compare_tokenizers(
                tokenizer.Side(baseline.header, baseline.vocabulary, expected),
                tokenizer.Side(own.header, own.vocabulary, own.tokenize(list(expected))),
            )
        )

    def _misnaming(self) -> list[Finding]:
        if self.quant.declared:
            return []
        own = self._own
        copies = list(islice(self._copies(), 1))
        return copies or list(identity.misleading_name(type_in(own.path.name), own.header))

    def _copies(self) -> Iterator[Finding]:
        quant, own = self.quant, self._own
        if not quant.baseline.stands_in and _same_weights(own, self._baseline):
            yield Finding("copy", f"It is a copy of the baseline, {self._baseline.label}.")
            return
        for other in (q.source for q in quant.neighbours if not q.declared and q.source.is_at_hand):
            with suppress(QuantcheckError):  # The other's own tests report that.
                if _is_misnamed_copy(own, other):
                    yield Finding("copy", f"It is a copy of {other.label} under another name.")


def _is_misnamed_copy(own: Source, other: Source) -> bool:
    name, other_name = short_name(own.path.name), short_name(other.path.name)
    if not name or not other_name or name == other_name:
        return False
    if (named_type := type_in(name)) == type_in(other_name):
        return name != named_type and own.size == other.size and own.sha256 == other.sha256
    # A narrow model can give two types the same tensors, but not the same header.
    belied = named_type != file_type(own.header) == file_type(other.header)
    return belied and _same_weights(own, other)


def _same_weights(a: Source, b: Source) -> bool:
    same_layout = identity.layout(a.header) == identity.layout(b.header)
    return same_layout and (a.sha256 == b.sha256 or a.weights.summaries == b.weights.summaries)
