"""What we promise about the quants that we publish, beyond the built-in checks."""

import pytest

from pytest_quantcheck import CheckFailed, assert_kld, assert_memory, assert_top_token_agreement


@pytest.mark.quant("Q8_0")
def test_the_largest_is_near_lossless(comparison):
    assert_kld(comparison, mean=0.01, p99=0.05)
    assert_top_token_agreement(comparison, at_least=0.94)


@pytest.mark.quant("Q4_K_M")
def test_the_recommended_one_stays_close(comparison):
    assert_kld(comparison, mean=0.1, p99=0.6)
    assert_top_token_agreement(comparison, at_least=0.82)


@pytest.mark.xfail(strict=True, raises=CheckFailed, reason="too coarse for so small a model")
@pytest.mark.quant("Q2_K")
def test_the_smallest_is_as_close(comparison):
    assert_kld(comparison, mean=0.1)


@pytest.mark.quant("Q4_K_M", context=2048, kv_cache="q8_0")
def test_fits_a_phone(memory):
    assert_memory(memory, peak="200 MiB")


@pytest.mark.quant("Q8_0", "Q4_*")
def test_knows_paris(quantized_model):
    assert "Paris" in quantized_model.generate("The capital of France is", max_tokens=8)
