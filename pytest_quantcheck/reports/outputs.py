"""Writing the record to files, in each format."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from pytest_quantcheck.common.errors import StorageError
from pytest_quantcheck.common.files import refuse_to_overwrite_model, write_text
from pytest_quantcheck.common.record import Report
from pytest_quantcheck.reports.html import render_html
from pytest_quantcheck.reports.markdown import HEADING, render_markdown

RENDERERS: dict[str, Callable[[Report], str]] = {
    "json": lambda report: report.model_dump_json(indent=1) + "\n",
    "markdown": render_markdown,
    "html": render_html,
}


def require_writable(path: Path) -> None:
    """Refuse a model, and a model card that someone wrote by hand."""
    refuse_to_overwrite_model(path)
    if path.name.lower() == "readme.md" and path.is_file():
        with path.open("rb") as card:
            if card.readline(100).strip() not in (b"", HEADING.encode()):
                raise StorageError(
                    f"Refusing to write over {path}. Write the report to a file of its own, "
                    "and paste it in."
                )


def write_reports(report: Report, paths: Mapping[str, Path]) -> None:
    for form, path in paths.items():
        write_text(path, RENDERERS[form](report))


def append_step_summary(report: Report) -> None:
    """GitHub Actions shows this file on the run's page."""
    if name := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(name).open("a", encoding="utf-8") as summary:
                summary.write(f"\n{render_markdown(report)}")
        except OSError as cause:
            raise StorageError(f"{name} cannot be written: {cause.strerror}.") from None
