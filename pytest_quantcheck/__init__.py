"""Checks that a quantized GGUF model is still the model you meant to ship.

PYTEST_DONT_REWRITE
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from pytest_quantcheck.common.errors import CheckFailed, QuantcheckError  # noqa: F401

# Every pytest run imports this package, and collects test files that import its assertions.
# So numpy and llama.cpp wait until an assertion is called, or a class is named.
if TYPE_CHECKING:
    from pytest_quantcheck.api import *  # noqa: F403
else:
    _API = "pytest_quantcheck.api"

    def __getattr__(name: str) -> object:
        def deferred(*arguments: object, **keywords: object) -> object:
            __tracebackhide__ = True
            return getattr(import_module(_API), name)(*arguments, **keywords)

        if name.startswith("assert_") and _API not in sys.modules:
            return deferred
        is_public = name.startswith("assert_") or name[0].isupper() or name == "__all__"
        if is_public and hasattr(import_module(_API), name):
            return getattr(sys.modules[_API], name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
