"""Running llama.cpp's `llama-imatrix`."""

import re
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from time import monotonic

from pytest_quantcheck.common.errors import EngineError
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.inputs.corpus import Corpus
from pytest_quantcheck.isolation import machine
from pytest_quantcheck.isolation.meter import Meter
from pytest_quantcheck.measurements.quantizing import IMATRIX_CHUNK_TOKENS, imatrix_input
from pytest_quantcheck.project.sources.local import Source

PROGRAM = "llama-imatrix"


def compute_imatrix(baseline: Source, corpus: Corpus, chunks: int | None, target: Path) -> None:
    runtime, doing = baseline.runtime, f"Computing an imatrix from {corpus.name}"
    if not (program := shutil.which(PROGRAM)):
        raise EngineError(
            f"{doing} takes {PROGRAM}, which is not on PATH. It comes with llama.cpp: "
            "`brew install llama.cpp`, `winget install llama.cpp`, `conda install -c conda-forge "
            "llama.cpp`, or https://github.com/ggml-org/llama.cpp/releases. "
            "Or set `imatrix` to a matrix that was computed elsewhere."
        )
    text, has_chats = runtime.run(imatrix_input, baseline.file, corpus, doing=doing)
    engine = runtime.settings.engine.overridden_by(runtime.settings.baseline_engine)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        source, made = Path(scratch, "imatrix.txt"), Path(scratch, "imatrix.gguf")
        source.write_bytes(f"{text}\n".encode())
        command = [program, "-m", str(baseline.file.path), "-f", str(source), "-o", str(made)]
        command += ["--no-escape"]
        command += ["-c", str(IMATRIX_CHUNK_TOKENS), "-t", str(engine.threads or runtime.threads)]
        command += ["-ngl", str(engine.gpu_layers)] if engine.gpu_layers >= 0 else []
        command += ["--chunks", str(chunks)] if chunks else []
        command += ["--parse-special"] if has_chats else []
        log = Path(scratch, "log")
        seat = machine.seat(runtime.crew.index % runtime.seats)
        with seat, machine.working(), Meter(runtime.display, doing) as meter:
            fault = _run(command, log, meter, runtime.settings.stall_timeout)
        if fault or not made.exists():
            lines = log.read_bytes().decode(errors="replace").strip().splitlines()[-8:]
            words = "".join(f"\n    {printable(line[:300])}" for line in lines)
            raise EngineError(f"{doing}: {program} {fault or 'wrote no matrix'}.{words}")
        baseline.file.require_unchanged()
        made.replace(target)


def _run(command: list[str], log: Path, meter: Meter, patience: float) -> str | None:
    """What went wrong, if anything did."""
    with log.open("wb") as stream:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream
            )
        except OSError as cause:
            return f"cannot be started: {cause.strerror}"
    said, deadline = b"", monotonic() + patience
    try:
        while monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                return f"ended with status {status}" if (status := process.wait(0.5)) else None
            if log.stat().st_size > len(said):
                said, deadline = log.read_bytes(), monotonic() + patience
            total = re.search(rb"computing over ([1-9]\d*) chunks", said)
            meter.update(len(re.findall(rb"\[\d+\]", said)) / int(total[1]) if total else None)
        return f"made no progress in {patience:g} s. On a slow machine, raise stall_timeout"
    finally:
        process.kill()
        process.wait()
