"""From a corpus to chunks."""

import numpy as np

from pytest_quantcheck.common.errors import CorpusError
from pytest_quantcheck.engine.model import LoadedModel
from pytest_quantcheck.engine.options import EngineOptions
from pytest_quantcheck.engine.tokenizer import Tokenizer
from pytest_quantcheck.inputs.chunks import Chunk, pack
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.inputs.model_file import ModelFile


def tokenize_corpus(file: ModelFile, corpus: Corpus, chunk_tokens: int) -> np.ndarray:
    with LoadedModel(file.path, EngineOptions(), vocab_only=True) as model:
        file.require_unchanged()
        return pack(chunk_corpus(model.tokenizer, corpus, chunk_tokens))


def chunk_corpus(tokenizer: Tokenizer, corpus: Corpus, chunk_tokens: int) -> list[Chunk]:
    """llama-perplexity's protocol: equal chunks, each scored over its second half."""
    tokens = tokenizer.encode(corpus.text, add_special=True, parse_special=False)
    count = len(tokens) // chunk_tokens
    if count < 2:
        raise CorpusError(
            f"Too little text: the corpus {corpus.name} ({corpus.files[0]}) has {len(tokens):,} "
            f"tokens, and two chunks take {2 * chunk_tokens:,}. Add text, or lower chunk_tokens."
        )
    windows = tokens[: count * chunk_tokens].reshape(count, chunk_tokens)
    if tokenizer.adds_bos:
        windows[:, 0] = tokenizer.bos
    scored = np.zeros(chunk_tokens, bool)
    scored[chunk_tokens // 2 : -1] = True
    return [Chunk(window, scored, document) for document, window in enumerate(windows)]
