"""`quantcheck corpus`, which is not built yet."""

from pytest_quantcheck.cli.options import Commands


def register(_: Commands) -> None:
    pass
