"""What a deployment of a model takes. Run this in a process that has done nothing else."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import psutil

from pytest_quantcheck.common import progress
from pytest_quantcheck.engine import native
from pytest_quantcheck.measurements.scoring import Runnable

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|rotation|output|compute) buffer size = +([\d.]+) MiB")
_PARTS = {"model": "weights", "KV": "kv_cache", "RS": "kv_cache", "rotation": "kv_cache"}
_PARTS |= {"output": "compute", "compute": "compute"}
_HOST = re.compile(r"CPU|AMX|BLAS|.*_Host")


@dataclass(frozen=True)
class MemoryUse:
    peak: int  # Resident memory, less the interpreter's.
    host: dict[str, int]  # Weights, KV cache and compute buffers.
    gpu: dict[str, int]


def measure_memory(runnable: Runnable, context: int) -> MemoryUse:
    native.start()
    # Without mmap, weights that the CPU repacks are resident once, not twice.
    with (
        _watching_growth() as growth,
        runnable.load(mmap=False) as model,
        model.decoder(context, outputs=1) as decoder,
    ):
        host, gpu = parse_buffers(native.take_log())
        tokens = np.arange(context, dtype=np.int32) % model.tokenizer.size
        batch = runnable.options.batch
        for start in progress.track(range(0, context - 1, batch)):
            decoder.feed(tokens[start : min(start + batch, context - 1)])
        decoder.feed(tokens[-1:])  # Generation uses other kernels than a prompt.
        peak = growth()
    runnable.file.require_unchanged()
    # llama.cpp reserves compute buffers for the worst case, and only the pages it uses count.
    host["compute"] = max(peak - host["weights"] - host["kv_cache"], 0)
    return MemoryUse(peak, host, gpu)


def parse_buffers(log: str) -> tuple[dict[str, int], dict[str, int]]:
    """Bytes by part, on the host and on GPUs. llama.cpp has no C function that gives them."""
    host, gpu = (dict.fromkeys(_PARTS.values(), 0) for _ in range(2))
    for device, kind, mebibytes in _BUFFER.findall(log):
        (host if _HOST.match(device) else gpu)[_PARTS[kind]] += round(float(mebibytes) * 2**20)
    return host, gpu


@contextmanager
def _watching_growth() -> Iterator[Callable[[], int]]:
    # Sampled, since the system's own peak can be inherited from the parent process.
    process, done = psutil.Process(), threading.Event()
    start = highest = process.memory_info().rss

    def growth() -> int:
        nonlocal highest
        highest = max(highest, process.memory_info().rss)
        return int(highest - start)

    def watch() -> None:
        while not done.wait(0.005):
            growth()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield growth
    finally:
        done.set()
        watcher.join()
