"""Budgets for memory and speed. No test here depends on how fast the machine is."""

import json

import pytest
import tiny_models

from pytest_quantcheck import Memory, Project
from pytest_quantcheck.measurements.memory import parse_buffers

QUICK = "latency = { prompt_tokens = 32, decode_tokens = 8, rounds = 3 }\n"
KV_BYTES_PER_TOKEN = 2 * tiny_models.LAYERS * tiny_models.WIDTH * 2  # Keys and values, in F16.


def memory_of(repo, **engine):
    with Project.open(repo.path, engine={"batch": 64, **engine}) as project:
        memory = Memory(project.quants["Q4_0"])
        return memory.peak, memory.parts


def test_memory_grows_with_the_context_by_its_kv_cache(repo):
    heads = tiny_models.llama().metadata
    shared = heads["llama.attention.head_count"] // heads["llama.attention.head_count_kv"]

    (small, parts), (large, large_parts) = (memory_of(repo, context=n) for n in (1024, 8192))

    assert parts["weights"] == pytest.approx((repo.path / "tiny-Q4_0.gguf").stat().st_size, rel=0.1)
    assert parts["kv_cache"] == 1024 * KV_BYTES_PER_TOKEN // shared
    assert (
        sum(parts.values()) == small < 20 << 20
    )  # The interpreter alone takes several times that.
    assert large - small == pytest.approx(large_parts["kv_cache"] - parts["kv_cache"], rel=0.35)


def test_gpu_buffers_are_told_from_the_hosts():
    host, gpu = parse_buffers(
        "load_tensors:        CUDA0 model buffer size =   100.00 MiB\n"
        "load_tensors:    CUDA_Host model buffer size =     8.00 MiB\n"
        "load_tensors:   CPU_REPACK model buffer size =     2.00 MiB\n"
        "llama_kv_cache:       MTL0 KV buffer size =    50.00 MiB\n"
        "sched_reserve:       CUDA1 compute buffer size =     4.00 MiB\n"
    )

    assert gpu == {"weights": 100 << 20, "kv_cache": 50 << 20, "compute": 4 << 20}
    assert host == {"weights": 10 << 20, "kv_cache": 0, "compute": 0}


def test_memory_limits_show_the_parts_and_measure_only_where_asked(repo):
    repo.settings('engine.context = 256\n[limits."Q4_0"]\npeak_memory = "1 MiB"')
    repo.tests("""
        @pytest.mark.quant("Q4_0", context=512, kv_cache="q8_0")
        def test_fits(memory):
            assert_memory(memory, peak="1 GB", gpu="1 GB")
    """)

    run = repo.run().expect(1, "over the limit of 1 MiB", "at a context of 256 tokens: weights")

    run.result.assert_outcomes(passed=6, failed=1)
    assert [m["kind"] for m in run.quant("Q8_0")["measurements"]] == ["comparison"]


def test_timings_reach_pytest_benchmark(repo):
    repo.settings(QUICK + '[limits."Q8_0"]\nprefill_rate = 1\ndecode_speedup = 0.0001')
    repo.tests("""
        @pytest.mark.quant("Q4_0", depth=16, rounds=2)
        def test_speed(latency):
            assert_latency(latency, time_to_first_token="10 min", token_latency_p95=600)
    """)

    run = repo.run("--benchmark-only", "--benchmark-json=b.json", "--benchmark-save=one").expect(0)

    run.result.assert_outcomes(passed=3, skipped=5)
    saved = {b["name"]: b for b in json.loads((repo.path / "b.json").read_text())["benchmarks"]}
    assert list(saved) == ["test_prefill[Q8_0]", "test_decode[Q8_0]", "test_speed[Q4_0]"]
    prefill = next(c for c in run.quant("Q8_0")["checks"] if c["metric"] == "prefill_rate")
    assert 32 / saved["test_prefill[Q8_0]"]["stats"]["median"] == pytest.approx(prefill["value"])
    assert saved["test_speed[Q4_0]"]["stats"]["rounds"] == 2
    assert saved["test_decode[Q8_0]"]["extra_info"]["decode_speedup"] > 0
    repo.run("--benchmark-only", "--benchmark-compare").expect(0, "test_decode[Q8_0] (0001_one)")


@pytest.mark.parametrize("flag", ["-n2", "--benchmark-disable", "--benchmark-skip"])
def test_a_budget_is_judged_where_pytest_benchmark_measures_nothing(repo, flag):
    repo.settings(QUICK + '[limits."Q8_0"]\ndecode_rate = 1e9')
    tests = "def test_speed(latency): assert_latency(latency, prefill_speedup=1e6)"
    repo.tests(f'@pytest.mark.quant("Q4_0")\n{tests}')

    run = repo.run(flag, "-k", "decode or speed").expect(1, "F32 prefill, tokens/s")

    run.result.assert_outcomes(failed=2)
    assert run.outcomes == {"Q4_0": "failed", "Q8_0": "failed"}
