"""Writing a reference that travels: from the baseline, or from a file of llama-perplexity's."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.common.errors import CorpusError, ModelError, SettingsError, StorageError
from pytest_quantcheck.common.files import refuse_to_overwrite_model
from pytest_quantcheck.inputs.chunks import Chunk, distinct
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.measurements.scoring import compare_with_reference
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.discovery import type_of
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.runtime import repairing
from pytest_quantcheck.project.stand_ins.export_file import (
    HeldCorpus,
    Manifest,
    Origin,
    holds_export,
    write_export,
)
from pytest_quantcheck.storage.kld_file import KldFile
from pytest_quantcheck.storage.reference import Reference, block_keys

_NOISE_CHUNKS = 8


def export_reference(project: Project, path: Path) -> Manifest:
    baseline, runtime = _model_of(project), project.runtime
    _require_free(project, path)
    corpora, build = list(project.corpora.values()), runtime.build

    def attempt() -> Manifest:
        for data in corpora:
            reference = baseline.complete_reference(data.task)
        origin = Origin(
            f"llama.cpp {build.commit}",
            build.backend(baseline.engine.gpu_layers),
            build.key,
            baseline.engine.affecting_logits(),
            _kernel_noise(baseline, corpora[0], reference),
        )
        held = [
            HeldCorpus(
                data.name,
                data.corpus.key,
                len(data.chunks),
                len(baseline.chunks(data.corpus, data.chunk_tokens)),
            )
            for data in corpora
        ]
        manifest = _manifest(baseline, origin, project.settings.chunk_tokens, held)
        chunks = [chunk for data in corpora for chunk in data.chunks]
        runtime.run(_copy, path, manifest, chunks, reference, doing=f"Writing {path.name}")
        return manifest

    return repairing(attempt)


def _copy(path: Path, manifest: Manifest, chunks: Sequence[Chunk], reference: Reference) -> None:
    blocks = (
        block
        for chunk in progress.track(distinct(chunks))
        for block in zip(block_keys(chunk), reference.blocks(chunk), strict=True)
    )
    write_export(path, manifest, chunks, blocks)


def _kernel_noise(baseline: Baseline, data: CalibrationData, reference: Reference) -> float | None:
    """How far a quant is from itself when llama.cpp takes other kernels, as on another machine."""
    if (nominal_bits(type_of(baseline.source) or "") or 16) >= 16:
        return None
    runtime, usual = baseline.runtime, baseline.runnable()
    other: dict[str, object] = {"batch": 31}  # Small and odd, which the tiled kernels avoid.
    if usual.options.kv_cache == "f16":  # A quantized one needs flash attention.
        other["flash_attention"] = usual.options.flash_attention is False
    runnable = replace(usual, options=usual.options.model_copy(update=other))
    task = data.task.only(distinct(data.chunks[:_NOISE_CHUNKS]))
    results = runtime.cache.segments("noise", reference.key, other, model=baseline.source.label)

    def fill(_: set[str]) -> None:
        doing = f"Measuring the kernel noise of {baseline.name}"
        runtime.run_model(compare_with_reference, runnable, task, reference, results, doing=doing)

    scores = runtime.gather(results, [chunk.key for chunk in task.chunks], fill)
    return float(np.concatenate(scores)["kld"].mean(dtype=np.float64))


def import_reference(project: Project, source: Path, path: Path) -> Manifest:
    """The file has only tokens and probabilities. The project's baseline gives the rest."""
    baseline, file = _model_of(project), KldFile.open(source)
    _require_free(project, path)
    model = baseline.source
    if file.vocabulary != model.header.vocabulary_size:
        raise ModelError(
            f"{source} has a vocabulary of {file.vocabulary:,} tokens and {model.label} one of "
            f"{model.header.vocabulary_size:,}, so it comes from another model."
        )
    used = model.vocabulary.in_effect
    bos = used["tokenizer.ggml.bos_token_id"] if used["tokenizer.ggml.add_bos_token"] else None
    chunks = file.chunks(project.settings.chunks, bos)
    held = HeldCorpus(source.stem, None, len(chunks), file.count)
    for data in project.corpora.values():
        with suppress(CorpusError):
            own = baseline.chunks(data.corpus, file.window)
            if [c.key for c in own[: len(chunks)]] == [c.key for c in chunks]:
                held = HeldCorpus(data.name, data.corpus.key, len(chunks), len(own))
    # The file does not name its model, so a snapshot must not take it for the one given here.
    identity = project.runtime.run(file.fingerprint, len(chunks), doing=f"Reading {source.name}")
    manifest = replace(
        _manifest(baseline, Origin("llama-perplexity", "unknown"), file.window, [held]),
        name=source.stem,
        sha256=hashlib.sha256(f"{identity}{model.sha256}".encode()).hexdigest(),
        precision="sketch",
        caveats=[
            f"The reference was imported from {source.name}, in which llama-perplexity dropped "
            "every token over 16 nats below the likeliest. KLD does not see changes among those, "
            "and the baseline's perplexity reads a little low.",
            f"{source.name} does not say which model or backend made it. The tokenizer, "
            f"metadata and tensors to check against are those of {model.label}.",
        ],
    )
    project.runtime.run(_convert, path, manifest, chunks, file, doing=f"Importing {source.name}")
    return manifest


def _convert(path: Path, manifest: Manifest, chunks: Sequence[Chunk], file: KldFile) -> None:
    def blocks() -> Iterator[tuple[str, np.ndarray]]:
        for chunk in progress.track(distinct(chunks)):
            yield from zip(block_keys(chunk), file.sketches(chunk), strict=True)

    write_export(path, manifest, chunks, blocks())


def _model_of(project: Project) -> Baseline:
    if project.baseline.stands_in:
        raise SettingsError(
            f"The baseline {project.baseline.source.label} is not a GGUF model. "
            "Name one with --baseline."
        )
    return project.baseline


def _require_free(project: Project, path: Path) -> None:
    refuse_to_overwrite_model(path)
    if path.exists() and not (
        path.is_file() and project.runtime.run(holds_export, path, doing=f"Reading {path.name}")
    ):
        raise StorageError(f"Refusing to write over {path}, which is not an exported reference.")


def _manifest(
    baseline: Baseline, origin: Origin, window: int, corpora: list[HeldCorpus]
) -> Manifest:
    source = baseline.source
    return Manifest(
        name=baseline.name,
        file=source.label,
        sha256=source.sha256,
        size=source.size,
        origin=origin,
        precision=baseline.precision,
        chunk_tokens=window,
        corpora=corpora,
        caveats=[],
        header=source.header,
        vocabulary=source.vocabulary,
        tensors=dict(source.weights.summaries),
    )
