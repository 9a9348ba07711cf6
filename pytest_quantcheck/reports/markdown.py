"""A report to paste in a model card or a pull request."""

from pytest_quantcheck.common.record import Report


def render_markdown(report: Report) -> str:
    raise NotImplementedError
