"""Checks that a quantized GGUF model is still the model you meant to ship.

PYTEST_DONT_REWRITE
"""

from importlib import import_module
from typing import TYPE_CHECKING

# pytest imports this package on every run, so the real imports wait until a name is used.
if TYPE_CHECKING:
    from pytest_quantcheck.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        is_public = name.startswith("assert_") or name[0].isupper() or name == "__all__"
        if is_public and hasattr(api := import_module("pytest_quantcheck.api"), name):
            return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
