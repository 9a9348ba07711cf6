"""What several subcommands share."""

import argparse
import sys
from pathlib import Path
from typing import TypeAlias

from pytest_quantcheck.common.text import printable
from pytest_quantcheck.inputs.settings_file import Configuration, configure
from pytest_quantcheck.isolation.meter import Display
from pytest_quantcheck.project.project import Project
from pytest_quantcheck.project.runtime import Runtime

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_SETTING_FLAGS = ("baseline", "corpus", "chunks", "cache")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="default: quantcheck.toml")


def add_project_options(parser: argparse.ArgumentParser) -> None:
    """The flags of `pytest --quantcheck` that say what to score, without their prefix."""
    add_config(parser)
    parser.add_argument("--baseline", metavar="PATH", help="in place of the setting")
    parser.add_argument("--corpus", action="append", metavar="GLOB", help="in place of the setting")
    parser.add_argument("--chunks", type=int, metavar="N", help="the first N of each corpus")
    parser.add_argument("--cache", metavar="FOLDER", help="in place of the setting")


def configuration_from(arguments: argparse.Namespace, **settings: object) -> Configuration:
    flags = {name: getattr(arguments, name, None) for name in _SETTING_FLAGS}
    return configure(Path.cwd(), getattr(arguments, "config", None), flags | settings)


def runtime_for(configuration: Configuration) -> Runtime:
    return Runtime(configuration.settings, Display(sys.stderr, moving=sys.stderr.isatty()))


def open_project(arguments: argparse.Namespace, **settings: object) -> Project:
    configuration = configuration_from(arguments, **settings)
    return Project(configuration, runtime_for(configuration))


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))
