"""Running llama.cpp's own tools, and reading their figures."""

import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Timed:
    seconds: float
    output: str
    status: int

    def figure(self, label: str) -> float:
        return float(re.search(rf"{label}\s*:\s*(-?[\d.]+)", self.output)[1])


def timed(*command: object, cwd: Path | None = None, allowed: tuple[int, ...] = (0,)) -> Timed:
    start = time.perf_counter()
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, check=False)
    output = (done.stdout + done.stderr).decode(errors="replace")
    if done.returncode not in allowed:
        raise SystemExit(f"{command[0]} exited with {done.returncode}:\n{output[-3000:]}")
    return Timed(time.perf_counter() - start, output, done.returncode)


@dataclass(frozen=True)
class Peer:
    folder: Path

    def reference(self, model: Path, text: Path, logits: Path, chunks: int | None) -> Timed:
        return timed(
            self.folder / "llama-perplexity",
            *("-m", model, "-f", text, "--kl-divergence-base", logits, "--chunks", chunks or -1),
        )

    def compare(self, model: Path, logits: Path) -> Timed:
        return timed(
            self.folder / "llama-perplexity",
            *("-m", model, "--kl-divergence-base", logits, "--kl-divergence"),
        )
