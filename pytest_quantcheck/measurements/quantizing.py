"""The steps of a recipe that need llama.cpp."""

from pathlib import Path

from pytest_quantcheck.common.errors import CorpusError, ModelError
from pytest_quantcheck.engine.quantize import Mix, quantize
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.imatrix_file import read_imatrix
from pytest_quantcheck.inputs.model_file import ModelFile, describe
from pytest_quantcheck.measurements.chat_template import render
from pytest_quantcheck.measurements.chunking import text_tools

IMATRIX_CHUNK_TOKENS = 512  # llama-imatrix's own default.


def make_quant(
    baseline: ModelFile, target: Path, mix: Mix, imatrix: ModelFile | None, threads: int
) -> None:
    importance = read_imatrix(imatrix).importance if imatrix else {}
    weights = (tensor.name for tensor in describe(baseline).tensors)
    # llama.cpp would go on without it, and make a plain quant.
    if imatrix and importance.keys().isdisjoint(weights):
        raise ModelError(f"{imatrix.path} is for another model: it has no weight of the baseline.")
    quantize(baseline.path, target, mix, importance, threads)
    baseline.require_unchanged()


def imatrix_datasets(imatrix: ModelFile) -> list[str]:
    return read_imatrix(imatrix).datasets


def imatrix_input(baseline: ModelFile, corpus: Corpus) -> tuple[str, bool]:
    """The text for llama-imatrix, and whether it holds chats, whose special tokens to parse."""
    with text_tools(baseline) as (tokenizer, template):
        text = "\n".join(render(document, template) for document in corpus.documents)
        tokens = tokenizer.encode(text, add_special=True, parse_special=True)
        if len(tokens) < 2 * IMATRIX_CHUNK_TOKENS:
            raise CorpusError(
                f"Too little text for an imatrix: {corpus.files[0]} has {len(tokens):,} tokens, "
                f"and llama-imatrix needs {2 * IMATRIX_CHUNK_TOKENS:,}."
            )
        return text, corpus.has_chats or any(map(tokenizer.ends_generation, set(tokens.tolist())))
