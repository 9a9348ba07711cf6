"""What all the models of a project share: the cache, a child process and the machine."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
import psutil

from pytest_quantcheck.common.errors import DamagedCacheError
from pytest_quantcheck.engine.build import Build, describe_build
from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.isolation import machine
from pytest_quantcheck.isolation.meter import Display, Meter
from pytest_quantcheck.isolation.worker import Worker
from pytest_quantcheck.project.journal import Journal
from pytest_quantcheck.storage.cache import Cache
from pytest_quantcheck.storage.segments import Segments

T = TypeVar("T")

_BEYOND_WEIGHTS = 1 << 30  # A generous allowance for the KV cache, logits and Python.


@dataclass(frozen=True)
class Crew:
    """This process's place among the parallel workers of one run."""

    index: int = 0
    count: int = 1


class Runtime:
    def __init__(
        self,
        settings: Settings,
        display: Display | None = None,
        crew: Crew | None = None,
        *,
        writes: bool = True,
    ) -> None:
        self.settings, self.display, self.crew = settings, display, crew or Crew()
        self.cache = Cache.of(settings, remembers=writes)
        self.journal: Journal | None = None
        self.largest_model = 0
        self._free_memory = psutil.virtual_memory().available
        self._worker = Worker(settings.stall_timeout)
        self.on_close = ExitStack()
        self.on_close.enter_context(self.cache.in_use(pruning=self.crew.count == 1))

    def close(self) -> None:
        self._worker.close()
        self.on_close.close()

    @cached_property
    def build(self) -> Build:
        return self.run(describe_build, doing="Starting llama.cpp")

    @property
    def backend(self) -> str:
        return self.build.backend(self.settings.engine.gpu_layers)

    @cached_property
    def seats(self) -> int:
        """How many workers may run a model at once."""
        if self.crew.count == 1:
            return 1
        on_gpu = self.build.gpu and self.settings.engine.gpu_layers
        memory = self.build.gpu_memory if on_gpu else self._free_memory
        fitting = int(memory // (self.largest_model + _BEYOND_WEIGHTS))
        return max(1, min(self.crew.count, machine.available_cpus(), fitting))

    @property
    def threads(self) -> int:
        return machine.available_cpus() // self.seats

    def run(
        self, job: Callable[..., T], *arguments: object, doing: str, worker: Worker | None = None
    ) -> T:
        """Call `job` in a child process: the shared one, unless another is given."""
        with machine.working():
            return self.call(job, *arguments, doing=doing, worker=worker)

    def run_model(self, job: Callable[..., T], *arguments: object, doing: str) -> T:
        """Run a job that loads a model, once there is room for it."""
        crowded = self.seats < self.crew.count
        with machine.seat(self.crew.index % self.seats) if crowded else nullcontext():
            return self.run(job, *arguments, doing=doing)

    def run_alone(self, job: Callable[..., T], *arguments: object, doing: str) -> T:
        """Run a job in a fresh process, while no other work of ours runs on this machine."""
        with machine.working(alone=True), closing(Worker(self.settings.stall_timeout)) as worker:
            return self.call(job, *arguments, doing=doing, worker=worker)

    def call(
        self, job: Callable[..., T], *arguments: object, doing: str, worker: Worker | None = None
    ) -> T:
        """As `run`, for a caller that holds the machine's lock already."""
        with Meter(self.display, doing) as meter:
            return (worker or self._worker).call(job, arguments, doing, meter.update)

    def gather(
        self,
        segments: Segments,
        keys: Sequence[str],
        fill: Callable[[set[str]], None],
        part: str = "all",
    ) -> list[np.ndarray]:
        """The arrays under `keys`. `fill` is given those that are absent, and writes them."""

        def absent() -> set[str]:
            segments.refresh()
            return {key for key in keys if key not in segments}

        def attempt() -> list[np.ndarray]:
            if absent():
                with self.cache.filling(segments.folder, part):
                    if missing := absent():
                        fill(missing)
                segments.refresh()
            return [segments[key] for key in keys]

        return repairing(attempt)


def repairing(attempt: Callable[[], T]) -> T:
    """Try again when the cache proves damaged: once for a result, and once for its reference."""
    for _ in range(2):
        with suppress(DamagedCacheError):
            return attempt()
    return attempt()
