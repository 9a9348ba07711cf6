"""Running a Hugging Face checkpoint through transformers."""

import inspect
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import ModelError
from pytest_quantcheck.inputs.checkpoint_file import CONFIG, CheckpointFile
from pytest_quantcheck.inputs.chunks import Chunk, pack
from pytest_quantcheck.inputs.corpus import Corpus, find_corpora
from pytest_quantcheck.inputs.model_file import ModelFile
from pytest_quantcheck.measurements.chat_template import ChatTemplate
from pytest_quantcheck.measurements.chunking import chunk_corpus
from pytest_quantcheck.measurements.integrity.tokenizer import PROBES, Vocabulary
from pytest_quantcheck.measurements.scoring import Logits, Runnable
from pytest_quantcheck.storage.reference import in_blocks

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells visible bytes as themselves, and numbers the others from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
_UNHIDE = {256 + place: byte for place, byte in enumerate(_HIDDEN)}


def _load(loader: str, file: ModelFile, **options: object) -> Any:
    assert isinstance(file, CheckpointFile)
    file.require_unchanged()
    try:
        return getattr(import_module("transformers"), loader).from_pretrained(
            file.path, trust_remote_code=file.trusted, local_files_only=True, **options
        )
    except Exception as cause:  # Each architecture has its own ways to refuse.
        if "trust_remote_code" in str(cause):
            raise ModelError(
                f"{file.path} needs code of its own to run. "
                "If you have read that code and trust it, set trust_remote_code = true."
            ) from None
        detail = " ".join(str(cause).split())[:600]
        raise ModelError(f"transformers cannot load {file.path}: {detail}") from None


class CheckpointTokenizer:
    def __init__(self, file: ModelFile) -> None:
        assert isinstance(file, CheckpointFile)
        # AutoTokenizer puts its class's rules in place of the file's, which trained the model.
        loader = "PreTrainedTokenizerFast" if file.named("tokenizer.json") else "AutoTokenizer"
        self.inner = inner = _load(loader, file)
        self.bos, self.eos = (
            -1 if token is None else int(token)
            for token in (inner.bos_token_id, inner.eos_token_id)
        )
        bare, whole = (inner.encode("a", add_special_tokens=add) for add in (False, True))
        if not bare:
            raise ModelError(f"{file.path} has no tokenizer, so it cannot read text.")
        self.adds_bos = len(whole) > len(bare) and whole[0] == self.bos
        stated = (file.table(n).get("eos_token_id") for n in (CONFIG, "generation_config.json"))
        self.ends = {self.eos, *(t for ids in stated if ids is not None for t in np.ravel(ids))}

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> np.ndarray:
        tokens = self.inner.encode(
            text, add_special_tokens=add_special, split_special_tokens=not parse_special
        )
        return np.array(tokens, np.int32)

    def ends_generation(self, token: int) -> bool:
        return token in self.ends

    def encode_each(self, texts: Sequence[str]) -> dict[str, list[int]]:
        return {t: self.encode(t, add_special=True, parse_special=True).tolist() for t in texts}

    def template(self) -> ChatTemplate | None:
        inner, written = self.inner, self.inner.chat_template
        variants = written if isinstance(written, dict) else {"default": written}
        if not variants.get("default"):
            return None
        return ChatTemplate(
            variants["default"],
            inner.bos_token or "",
            inner.eos_token or "",
            variants.get("tool_use"),
        )

    def texts(self) -> list[str]:
        """Each token's bytes, as Latin-1."""
        added = self.inner.get_added_vocab()
        tokens = {number: token for token, number in self.inner.get_vocab().items()}
        byte_level = "Ġ" in "".join(self.inner.tokenize("a b"))

        def spelled(token: str) -> str:
            if byte_level and token not in added:
                return token.translate(_UNHIDE).encode("latin-1", "replace").decode("latin-1")
            if byte := _BYTE_TOKEN.fullmatch(token):
                return chr(int(byte[1], 16))
            return token.replace("▁", " ").encode().decode("latin-1")

        return [spelled(tokens.get(number, "")) for number in range(max(tokens) + 1)]


def fair_probes(texts: Sequence[str]) -> list[str]:
    """llama.cpp normalizes no Unicode and treats a leading space its own way, in any GGUF."""
    return [probe for text in texts if (probe := unicodedata.normalize("NFC", text).lstrip())]


def read_vocabulary(file: ModelFile) -> Vocabulary:
    tokenizer = CheckpointTokenizer(file)
    inner = tokenizer.inner
    controls = [number for number, token in inner.added_tokens_decoder.items() if token.special]
    lines = find_corpora(None)[0].text.splitlines(keepends=True)
    in_effect = {
        "add_bos_token": int(tokenizer.adds_bos),
        "bos_token_id": tokenizer.bos,
        "eos_token_id": tokenizer.eos,
    }
    return Vocabulary(
        tokenizer.texts(),
        {f"tokenizer.ggml.{key}": value for key, value in in_effect.items()},
        tokenizer.encode_each(
            fair_probes([*PROBES, *inner.convert_ids_to_tokens(controls), *lines])
        ),
        controls,
    )


def end_tokens(file: ModelFile) -> list[int]:
    return sorted(int(token) for token in CheckpointTokenizer(file).ends if token >= 0)


def tokenize_each(file: ModelFile, texts: Sequence[str]) -> dict[str, list[int]]:
    return CheckpointTokenizer(file).encode_each(texts)


def tokenize_corpus(file: ModelFile, corpus: Corpus, chunk_tokens: int) -> np.ndarray:
    tokenizer = CheckpointTokenizer(file)
    return pack(chunk_corpus(tokenizer, corpus, chunk_tokens, tokenizer.template()))


@dataclass(frozen=True)
class RunnableCheckpoint(Runnable):
    def load(self, **_: bool) -> NoReturn:
        raise ModelError(
            f"{self.file.path} is a checkpoint, which can only be scored on a corpus. "
            "This needs a GGUF model."
        )

    @contextmanager
    def logits(self, window: int) -> Iterator[Logits]:  # noqa: ARG002
        torch = import_module("torch")
        torch.set_num_threads(self.options.threads or 1)
        # In 32 bits, so that the reference has no rounding of its own.
        options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
        model, loading = _load("AutoModelForCausalLM", self.file, **options)
        if missing := sorted(loading["missing_keys"]):  # transformers makes up random ones.
            raise ModelError(f"{self.file.path} lacks weights: {', '.join(missing[:5])}.")
        selects = "logits_to_keep" in inspect.signature(model.forward).parameters

        def blocks(chunk: Chunk) -> Iterator[np.ndarray]:
            tokens, places = (torch.tensor(a).long() for a in (chunk.tokens, chunk.positions))
            with torch.inference_mode():
                wanted = {"logits_to_keep": places} if selects else {}
                logits = model(tokens[None], use_cache=False, **wanted).logits[0]
            progress.report()
            yield from in_blocks((logits if selects else logits[places]).numpy())

        yield blocks
