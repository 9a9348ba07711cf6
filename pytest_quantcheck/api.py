"""The public names, which `pytest_quantcheck` itself gives on first use."""

from pytest_quantcheck.checks.assertions import (
    assert_embeddings,
    assert_generation,
    assert_kld,
    assert_latency,
    assert_limits,
    assert_memory,
    assert_perplexity,
    assert_recall,
    assert_size,
    assert_top_token_agreement,
)
from pytest_quantcheck.checks.no_worse import assert_no_worse
from pytest_quantcheck.checks.soundness import assert_integrity
from pytest_quantcheck.checks.training import assert_training_log
from pytest_quantcheck.common.errors import CheckFailed, QuantcheckError
from pytest_quantcheck.inputs.training_log import TrainingLog
from pytest_quantcheck.project.baseline import Baseline
from pytest_quantcheck.project.calibration import CalibrationData
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.quant import Quant
from pytest_quantcheck.results.comparison import Comparison
from pytest_quantcheck.results.contrast import Contrast
from pytest_quantcheck.results.embeddings import Embeddings
from pytest_quantcheck.results.generation import Generation
from pytest_quantcheck.results.latency import Latency
from pytest_quantcheck.results.memory import Memory
from pytest_quantcheck.results.recall import Recall
from pytest_quantcheck.results.reference_logits import ReferenceLogits

__all__ = [
    "Baseline",
    "CalibrationData",
    "CheckFailed",
    "Comparison",
    "Contrast",
    "Embeddings",
    "Generation",
    "Latency",
    "Memory",
    "Project",
    "Quant",
    "QuantcheckError",
    "Recall",
    "ReferenceLogits",
    "TrainingLog",
    "assert_embeddings",
    "assert_generation",
    "assert_integrity",
    "assert_kld",
    "assert_latency",
    "assert_limits",
    "assert_memory",
    "assert_no_worse",
    "assert_perplexity",
    "assert_recall",
    "assert_size",
    "assert_top_token_agreement",
    "assert_training_log",
]
