"""`python -m pytest_quantcheck` is the `quantcheck` command."""

from pytest_quantcheck.cli import main

raise SystemExit(main())
