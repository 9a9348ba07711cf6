"""Running a model over inputs one by one, and keeping an array for each."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from pytest_quantcheck.common import progress
from pytest_quantcheck.measurements.scoring import Runnable
from pytest_quantcheck.storage.segments import Segments

# Takes the loaded model, the inputs and its own arguments, and yields an array per input.
Job: TypeAlias = Callable[..., Iterator[np.ndarray]]


def map_inputs(
    runnable: Runnable, job: Job, inputs: Mapping[str, Any], results: Segments, *arguments: object
) -> None:
    with runnable.load() as model, results.writer(runnable.file.require_unchanged) as add:
        arrays = job(model, progress.track(list(inputs.values())), *arguments)
        for key, array in zip(inputs, arrays, strict=True):
            add(key, array)
