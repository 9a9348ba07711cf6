"""Recall by length, for a spreadsheet."""

import csv
import io

from pytest_quantcheck.common.record import Report
from pytest_quantcheck.common.text import printable

_COLUMNS = ("quant", "kv_cache", "words", "context", "tokens", "recall", "baseline_recall")


def render_recall_csv(report: Report) -> str:
    """A row per quant, set of settings and length."""
    text = io.StringIO()
    writer = csv.DictWriter(text, [*_COLUMNS, "recall_drop", "configured"], lineterminator="\n")
    writer.writeheader()
    writer.writerows(
        point
        | {
            "quant": _cell(quant.name),
            "kv_cache": _cell(measured.settings["kv_cache"]),
            "recall_drop": point["baseline_recall"] - point["recall"],
            "configured": str(measured.configured).lower(),
        }
        for quant in report.quants
        for measured in quant.measurements
        if measured.kind == "recall"
        for point in measured.details["curve"]
    )
    return text.getvalue()


def _cell(text: str) -> str:
    """A spreadsheet would run text that starts as a formula does."""
    return "'" * text.lstrip().startswith(("=", "+", "-", "@")) + printable(text)
