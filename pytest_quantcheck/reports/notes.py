"""What a reader of the figures must know when the baseline is not a GGUF model."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from pytest_quantcheck.common.errors import QuantcheckError
from pytest_quantcheck.common.record import QuantRecord
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.project.stand_ins.checkpoint import CheckpointBaseline
from pytest_quantcheck.project.stand_ins.export_file import Manifest
from pytest_quantcheck.project.stand_ins.exported import CarriedCorpus, ExportedBaseline

_ROUNDING = 1e-6  # A model is closer than this to its own reference.
_NOISE_MARGIN = 2  # One other choice of kernels only samples the noise.


def notes_on(project: Project, records: Sequence[QuantRecord]) -> Iterator[str]:
    baseline = project.baseline
    if isinstance(baseline, CheckpointBaseline):
        with suppress(QuantcheckError):
            yield (
                f"The reference comes from the checkpoint {baseline.name}, run in 32 bits by "
                f"{baseline.checkpoint.programs}. Tensors are not compared with it one by one."
            )
    if not isinstance(baseline, ExportedBaseline):
        return
    manifest, label = baseline.manifest, baseline.source.label
    yield from manifest.caveats
    for data in project.corpora.values():
        held = baseline.held(data.corpus)
        if project.settings.corpus and isinstance(data.corpus, CarriedCorpus):
            yield f"The corpus {data.name} is absent here, so its tokens come from {label}."
        if held.chunks < held.all_chunks and not data.most_chunks:
            yield (
                f"{label} holds only the first {held.chunks:,} of the "
                f"{held.all_chunks:,} chunks of {data.name}."
            )
    with suppress(QuantcheckError):
        there, here = manifest.origin.backend, project.runtime.backend
        if there not in (here, "unknown"):
            yield (
                f"The reference was computed on {there} and the quants on {here}. Backends round "
                "differently, so KLD includes a little that is not the quant's doing."
            )
        for record in records:
            pinned = record.sha256 == manifest.sha256 or record.name == manifest.name
            if (
                pinned
                and manifest.origin.build_key
                and record.sha256
                and "kld_mean" in record.metrics
            ):
                yield _against_its_pin(project.quants[record.name], record, manifest)


def _against_its_pin(quant: Quant, record: QuantRecord, manifest: Manifest) -> str:
    """For a quant whose baseline is its own earlier self."""
    origin, build = manifest.origin, quant.runtime.build
    file = "is the same" if record.sha256 == manifest.sha256 else "has changed"
    backend, options = build.backend(quant.engine.gpu_layers), quant.engine.affecting_logits()
    before = {"program": origin.program, "backend": origin.backend} | origin.engine
    now = {"program": f"llama.cpp {build.commit}", "backend": backend} | options
    changes = [f"{k} {before.get(k)} -> {v}" for k, v in now.items() if v != before.get(k)]
    if not changes and build.key != origin.build_key:
        changes = ["another build or CPU"]
    engine = f"has changed ({'; '.join(changes)})" if changes else "is the same"
    kld, noise = record.metrics["kld_mean"], origin.kernel_noise
    if kld < _ROUNDING:
        amount = "Its predictions are unchanged."
    elif noise is None:
        amount = f"Its mean KLD is {kld:.2g}."
    elif kld <= _NOISE_MARGIN * noise:
        amount = f"Its mean KLD of {kld:.2g} is kernel noise, which measured {noise:.2g}."
    else:
        amount = (
            f"Its mean KLD of {kld:.2g} is {kld - noise:.2g} above the kernel noise of {noise:.2g}."
        )
    return f"{quant.name} since it was exported: the file {file}, and the engine {engine}. {amount}"
