"""pytest-xdist, and sharing a machine."""

import threading

import h5py
import pytest
from model_repo import TEXT

from pytest_quantcheck.inputs.settings import Settings
from pytest_quantcheck.isolation import machine
from pytest_quantcheck.project.runtime import Crew, Runtime


def stored_keys(repo, kind):
    keys = []
    for path in repo.cached(kind):
        with h5py.File(path) as file:
            keys += [(path.parent, key) for key in file["index"]["key"]]
    return keys


def test_workers_compute_everything_once_and_report_as_one_process_does(repo):
    repo.write("other.txt", TEXT[9000:16000])
    repo.settings('corpus = ["builtin-1", "other.txt"]\n[limits."Q4_0"]\nkld_mean = 1e-9')
    repo.tests("def test_again(comparison): assert_kld(comparison, max=100)")

    parallel = repo.run("-n3", chunks=6).expect(1)

    references, comparisons = stored_keys(repo, "reference"), stored_keys(repo, "comparison")
    assert len(references) == len(set(references)) == 12
    assert len(comparisons) == len(set(comparisons)) == 24
    assert parallel.outcomes == {"Q4_0": "failed", "Q8_0": "passed"}
    assert parallel.report == repo.run(chunks=6).expect(1).report


@pytest.mark.parametrize(
    ("model_bytes", "seats", "threads"), [(0, 4, 4), (15 << 30, 2, 8), (100 << 30, 1, 16)]
)
def test_workers_divide_the_threads_and_keep_within_memory(
    monkeypatch, model_bytes, seats, threads
):
    memory = machine.psutil.virtual_memory()._replace(available=40 << 30)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(machine, "available_cpus", lambda: 16)
    runtime = Runtime(Settings(engine={"gpu_layers": 0}), crew=Crew(index=3, count=4))
    runtime.largest_model = model_bytes

    assert (runtime.seats, runtime.threads) == (seats, threads)
    runtime.close()


def test_a_timing_waits_for_other_work_to_end():
    events, timing_started = [], threading.Event()

    def time_something():
        with machine.working(alone=True):
            events.append("timing")
            timing_started.set()

    timer = threading.Thread(target=time_something)
    with machine.working(), machine.working():
        timer.start()
        timing_started.wait(0.3)
        events.append("work ends")
    timer.join()

    assert events == ["work ends", "timing"]
