"""The closing table."""

import textwrap
from collections.abc import Iterator

from tabulate import tabulate

from pytest_quantcheck.common.record import Report
from pytest_quantcheck.common.text import printable
from pytest_quantcheck.reports.table import caveats, conditions, contents, problems, quant_table

_COLOURS = {"passed": "green", "failed": "red", "error": "red", "not checked": "yellow"}


def terminal_lines(report: Report, width: int) -> Iterator[tuple[str, str | None]]:
    """Each line with its colour, if it has one."""

    def paragraph(text: str, colour: str | None = None) -> Iterator[tuple[str, str | None]]:
        lines = textwrap.wrap(
            printable(text),
            width,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        return ((line, colour) for line in lines)

    table = quant_table(report)
    rows = [
        [printable(row.label if row.outcome else f"  {row.label}"), row.outcome, *row.cells]
        for row in table.rows
    ]
    if rows:
        text = tabulate(
            rows,
            table.headings,
            colalign=["left", "left", *["right"] * len(table.metrics)],
            disable_numparse=True,
            preserve_whitespace=True,
        )
        colours = [None, None, *(_COLOURS.get(row.outcome) for row in table.rows)]
        yield from zip(text.splitlines(), colours, strict=True)
        yield "", None
    if found := problems(report):
        for problem in found:
            yield from paragraph(problem, "yellow" if problem.startswith("Expected") else "red")
        yield "", None
    yield from paragraph(conditions(report))
    for heading, meaning in table.legend:
        yield from paragraph(f"{heading}: {meaning}")
    if held := contents(report):
        yield from paragraph(
            f"Weights by type: {'; '.join(f'{name} is {types}' for name, types in held)}."
        )
    for file, reason in report.other_files.items():
        yield from paragraph(f"{file}: not checked ({reason})")
    for caveat in caveats(report):
        yield from paragraph(caveat)
