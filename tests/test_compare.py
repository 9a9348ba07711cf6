"""Two quants on the same tokens: `quantcheck compare`, `assert_no_worse` and their intervals."""

import shutil

import numpy as np
import pytest
from scipy import stats

from pytest_quantcheck import CheckFailed, Comparison, Project
from pytest_quantcheck.checks.no_worse import assert_no_worse
from pytest_quantcheck.common.errors import CorpusError, SettingsError
from pytest_quantcheck.common.metrics import metric
from pytest_quantcheck.measurements.divergence import SCORES
from pytest_quantcheck.measurements.paired import paired_differences

NAMES = ["kld_mean", "kld_median", "kld_p99", "top1", "kld_score"]


def simulated(rng, units, factor=1.0):
    """Two quants on text whose chunks differ in difficulty, and in how they suit each quant."""
    difficulty = rng.normal(0, 0.5, (units, 1)) + rng.normal(0, 0.7, (units, 255))
    sides = np.zeros((2, units * 255), SCORES)
    for side, scale in zip(sides, (factor, 1), strict=True):
        own = rng.normal(0, 0.1, (units, 1)) + rng.normal(0, 0.5, (units, 255))
        side["kld"] = scale * 0.05 * np.exp(difficulty + own).ravel()
        side["top"] = rng.random(len(side)) < side["kld"]
    return *sides, np.repeat(np.arange(units), 255)


@pytest.mark.parametrize("units", [4, 16])
def test_equal_quants_are_told_apart_about_once_in_twenty(units):
    rng, trials = np.random.default_rng(units), 100
    found = [
        paired_differences(*simulated(rng, units), list(map(metric, NAMES))) for _ in range(trials)
    ]

    for name in NAMES:
        covered = sum(each[name].interval[0] <= 0 <= each[name].interval[1] for each in found)
        assert covered >= 0.89 * trials, name


def test_a_real_difference_shows_and_the_mean_has_students_paired_interval():
    first, second, units = simulated(np.random.default_rng(0), 32, factor=1.3)

    found = paired_differences(first, second, units, list(map(metric, NAMES)))

    by_chunk = (side["kld"].reshape(32, -1).mean(axis=1, dtype=float) for side in (first, second))
    assert found["kld_mean"].interval == pytest.approx(
        stats.ttest_rel(*by_chunk).confidence_interval()
    )
    assert found["kld_p99"].value == pytest.approx(
        np.percentile(first["kld"], 99) - np.percentile(second["kld"], 99), rel=1e-4
    )
    assert all(found[name].interval[0] > 0 for name in NAMES if name != "top1")
    assert found["top1"].interval[1] < 0


def test_an_infinite_kld_is_worse():
    first, second, units = simulated(np.random.default_rng(0), 4)
    first["kld"][3] = np.inf

    found = paired_differences(first, second, units, list(map(metric, NAMES)))

    assert found["kld_mean"].interval == (np.inf, np.inf)


def test_the_command_answers_for_each_corpus(repo):
    repo.write("docs.json", '["One short document", "and another one", "and a third"]')
    shutil.copy(repo.path / "tiny-Q4_0.gguf", repo.path / "old.bin")
    corpora = ("--corpus", "builtin-1", "--corpus", "docs.json", "--chunks", 4)

    run = repo.command("compare", "q8_0", "Q4_0", *corpora)

    run.expect(0, "Q8_0 is better than Q4_0 on builtin-1", "builtin-1, 1,020 tokens", "docs, ")
    for title in ("mean KLD", "median KLD", "p99 KLD", "same top token", "KLD score"):
        assert next(line for line in run.result.outlines if title in line).endswith("better")
    repo.command("compare", "Q4_0", "Q8_0", *corpora).expect(0, "Q4_0 is worse than Q8_0")
    repo.command("compare", "Q4_0", "old.bin", *corpora).expect(
        0, "Cannot tell Q4_0 from old.bin on builtin-1, docs."
    )
    repo.command("compare", "Q4_0", "Q8_1").expect(4, "Did you mean 'Q8_0'")


def test_assert_no_worse_in_a_test(repo):
    repo.tests("""
        from pytest_quantcheck.checks.no_worse import assert_no_worse

        def test_against(comparison):
            assert_no_worse(comparison, than="Q8_0", metrics=["kld_mean", "top1"])
    """)

    run = repo.run("test_models.py")

    run.expect(1, "Q4_0 on builtin-1 is worse than Q8_0: mean KLD is", "95% interval", "p99 KLD")
    assert run.outcomes == {"Q4_0": "failed", "Q8_0": "passed"}
    mean, top1 = run.quant("Q4_0")["checks"]
    assert mean["value"] > mean["limit"] > run.quant("Q8_0")["metrics"]["kld_mean"]
    assert top1["value"] < top1["limit"] < run.quant("Q8_0")["metrics"]["top1"]


def test_assert_no_worse_with_two_comparisons(repo):
    with Project.open(repo.path, chunks=4) as project:
        data = project.corpora["builtin-1"]
        coarse, fine = (Comparison(quant, data) for quant in project.quants.values())
        contrast = assert_no_worse(fine, coarse)
        mean = contrast.differences["kld_mean"]
        excess = -mean.interval[1] / mean.value

        assert contrast.answer == "better"
        assert mean.difference == fine.metrics["kld_mean"] - coarse.metrics["kld_mean"]
        assert assert_no_worse(coarse, fine.quant, tolerance=1.01 * excess).answer == "worse"
        with pytest.raises(CheckFailed, match="beyond the tolerance"):
            assert_no_worse(coarse, fine, tolerance=0.99 * excess)
        with pytest.raises(ValueError, match="not on the same tokens"):
            assert_no_worse(fine, Comparison(coarse.quant, data, [0, 1]))
        with pytest.raises(CorpusError, match="gives no interval"):
            assert_no_worse(*(Comparison(side.quant, data, [0]) for side in (coarse, fine)))
        with pytest.raises(ValueError, match="kld_max has no paired interval"):
            assert_no_worse(fine, coarse, metrics="kld_max")
        with pytest.raises(TypeError, match="could not fail"):
            assert_no_worse(fine, coarse, metrics=[])
        with pytest.raises(SettingsError, match="no quant 'Q5_0'"):
            assert_no_worse(fine, "Q5_0")
