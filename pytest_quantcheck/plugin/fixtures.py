"""The fixtures. Their imports wait, because pytest loads this module on every run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_quantcheck.api import (
        Baseline,
        CalibrationData,
        Comparison,
        Embeddings,
        Generation,
        Latency,
        Memory,
        Quant,
        Recall,
        ReferenceLogits,
        TrainingLog,
    )

CORPUS_PARAMETER, QUANT_PARAMETER = "_quantcheck_corpus", "_quantcheck_quant"


def _run(request: pytest.FixtureRequest) -> Any:
    run = request.config.pluginmanager.get_plugin("quantcheck-run")
    return run or pytest.skip("needs a model: run pytest with --quantcheck")


def _parameter(request: pytest.FixtureRequest) -> Any:
    _run(request)
    if not hasattr(request, "param"):
        pytest.fail(
            "Ask for quantcheck's fixtures as arguments, so that tests can be made for each."
        )
    return request.param


@pytest.fixture
def _quantcheck_quant(request: pytest.FixtureRequest) -> Any:
    return _parameter(request)


@pytest.fixture
def _quantcheck_corpus(request: pytest.FixtureRequest) -> Any:
    return _parameter(request)


@pytest.fixture
def baseline_model(request: pytest.FixtureRequest) -> Baseline:
    """The model that quants are compared with."""
    baseline: Baseline = _run(request).project.baseline
    _ = baseline.source.header  # A missing or malformed file is an error, before the test starts.
    return baseline


@pytest.fixture
def quantized_model(_quantcheck_quant: Quant) -> Quant:
    """Each quant in turn."""
    _ = _quantcheck_quant.source.header
    return _quantcheck_quant


@pytest.fixture
def calibration_data(_quantcheck_corpus: CalibrationData) -> CalibrationData:
    """Each corpus in turn: its name, text and token chunks."""
    _ = _quantcheck_corpus.chunks
    return _quantcheck_corpus


@pytest.fixture
def reference_logits(calibration_data: CalibrationData) -> ReferenceLogits:
    """The baseline's cached distributions on each corpus."""
    from pytest_quantcheck import api

    return api.ReferenceLogits(calibration_data)


@pytest.fixture
def comparison(quantized_model: Quant, calibration_data: CalibrationData) -> Comparison:
    """Each quant against the baseline, on each corpus."""
    from pytest_quantcheck import api

    quantized_model.require_decoder()
    return api.Comparison(quantized_model, calibration_data)


@pytest.fixture
def recall(quantized_model: Quant) -> Recall:
    """How much of a list of random words each quant can repeat, by the list's length."""
    from pytest_quantcheck import api

    return api.Recall(quantized_model)


@pytest.fixture
def generation(quantized_model: Quant) -> Generation:
    """Each quant's greedy output against the baseline's."""
    from pytest_quantcheck import api

    return api.Generation(quantized_model)


@pytest.fixture
def embeddings(quantized_model: Quant, _quantcheck_corpus: CalibrationData) -> Embeddings:
    """Each quant's vectors against the baseline's, on each corpus."""
    from pytest_quantcheck import api

    return api.Embeddings(quantized_model, _quantcheck_corpus)


@pytest.fixture
def training_log(request: pytest.FixtureRequest) -> TrainingLog:
    """The loss and token accuracy in the file that the `training_log` setting names."""
    project = _run(request).project
    from pytest_quantcheck.project.training import read_training_log

    return read_training_log(project)


@pytest.fixture
def memory(quantized_model: Quant) -> Memory:
    """The memory that each quant takes, at the deployed context."""
    from pytest_quantcheck import api

    return api.Memory(quantized_model)


@pytest.fixture
def latency(quantized_model: Quant, request: pytest.FixtureRequest) -> Latency:
    """The speed of each quant."""
    from pytest_quantcheck import api
    from pytest_quantcheck.plugin.benchmark import submit

    measured = api.Latency(quantized_model)
    submit(request, measured, "prefill", "decode")
    return measured
