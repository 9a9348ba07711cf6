"""What Hugging Face's Trainer recorded in trainer_state.json."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pytest_quantcheck.common.errors import SettingsError, StorageError
from pytest_quantcheck.common.record import Record
from pytest_quantcheck.common.text import counted, quoted, suggestion

_KEYS = {"loss": "loss", "token_accuracy": "mean_token_accuracy"}
_LAST_ROWS = 10
_LAST_SHARE = 0.25  # Of a short log, whose early rows are far from where it ended.

Row = dict[str, Any]


class _TrainerState(Record):
    log_history: list[Row]
    best_global_step: int | None = None
    best_model_checkpoint: str | None = None

    @property
    def best_step(self) -> int | None:
        """Older releases of the Trainer give only the checkpoint's folder."""
        suffix = (self.best_model_checkpoint or "").rstrip("/").rpartition("-")[2]
        return self.best_global_step or (int(suffix) if suffix.isdecimal() else None)


@dataclass(frozen=True)
class TrainingLog:
    path: Path
    metrics: dict[str, float]  # `loss`, and `token_accuracy` if it was logged.
    origins: dict[str, str]  # Where in the log each comes from, in words.

    @property
    def loss(self) -> float:
        return self.metrics["loss"]

    @property
    def token_accuracy(self) -> float | None:
        return self.metrics.get("token_accuracy")

    @classmethod
    def read(
        cls, path: str | Path, step: int | Literal["best"] | None = None, dataset: str | None = None
    ) -> "TrainingLog":
        """The last evaluation, else the mean of the last steps, at or before `step`."""
        path = Path(path)
        try:
            state = _TrainerState.read(path, "Trainer state")
        except StorageError as error:
            raise SettingsError(f"training_log: {error}") from None
        last = state.best_step if step == "best" else step
        if step and not last:
            raise SettingsError(f"training_log: {path} names no best checkpoint.")
        rows = [
            row
            for row in state.log_history
            # The closing summary averages the whole run.
            if row.keys().isdisjoint({"train_loss", "train_runtime"})
            and (not last or _number(row, "step", path) <= last)
        ]
        prefix = _evaluation_prefix(rows, dataset, path)
        found = {
            name: value for name, key in _KEYS.items() if (value := _final(rows, prefix, key, path))
        }
        if "loss" not in found:
            raise SettingsError(
                f"training_log: {path} has no eval_loss and no step's loss"
                + (f" up to step {last:,}." if last else ".")
                + " The closing train_loss is an average over the whole run, and cannot stand in."
            )
        metrics, origins = ({name: pair[i] for name, pair in found.items()} for i in (0, 1))
        return cls(path, metrics, origins)


def _evaluation_prefix(rows: Sequence[Row], dataset: str | None, path: Path) -> str:
    """With several evaluation sets, the Trainer puts each one's name in its keys."""
    keys = {key for row in rows for key in row if key.startswith("eval_") and key.endswith("_loss")}
    names = sorted(key[len("eval_") : -len("_loss")] for key in keys - {"eval_loss"})
    if dataset:
        if dataset not in names:
            hint = suggestion(dataset, names) if names else "Leave `dataset` out."
            raise SettingsError(f"training_log: {path} has no dataset {dataset!r}. {hint}")
        return f"eval_{dataset}_"
    if "eval_loss" in keys or not names:
        return "eval_"
    if len(names) > 1:
        raise SettingsError(
            f"training_log: {path} has several evaluation sets. "
            f"Set `dataset` under [training_log] to one of: {', '.join(names)}."
        )
    return f"eval_{names[0]}_"


def _final(rows: Sequence[Row], prefix: str, key: str, path: Path) -> tuple[Any, Any] | None:
    if evaluations := [row for row in rows if prefix + key in row]:
        row = evaluations[-1]
        at = f" at step {quoted(row['step'])}" if "step" in row else ""
        return _number(row, prefix + key, path), f"{prefix}{key}{at}"
    if steps := [row for row in rows if key in row]:
        count = min(_LAST_ROWS, math.ceil(_LAST_SHARE * len(steps)))
        mean = fmean(_number(row, key, path) for row in steps[-count:])
        return mean, f"the mean {key} of its last {counted(count, 'logged step')}"
    return None


def _number(row: Row, key: str, path: Path) -> float:
    value, highest = row.get(key), 1 if key.endswith("accuracy") else 1e18
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= highest:
        raise SettingsError(f"training_log: {path} has {key} = {quoted(value)} in {quoted(row)}.")
    return float(value)
