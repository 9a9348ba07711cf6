"""How far a healthy quant's figures move when only the kernels change.

python benchmarks/kernel_noise.py MODELS_FOLDER [OTHER_BUILD_LIBRARY_FOLDER...]

Snapshot tolerances rest on this.
"""

import argparse
import os
from unittest.mock import patch

from tabulate import tabulate

from pytest_quantcheck import Comparison, Project

RELATIVE = ("kld_mean", "kld_median", "kld_p99", "kld_max", "perplexity_ratio")


def measure(models: str, chunks: int, engine: dict, variables: dict) -> dict[str, dict[str, float]]:
    with (
        patch.dict(os.environ, variables),
        Project.open(models, chunks=chunks, engine=engine, baseline_engine=engine) as project,
    ):
        (data,) = project.corpora.values()
        return {name: Comparison(quant, data).metrics for name, quant in project.quants.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models")
    parser.add_argument("builds", nargs="*")
    parser.add_argument("--chunks", type=int, default=16)
    arguments = parser.parse_args()
    variants = {"no flash attention": ({"flash_attention": False}, {})}
    variants |= {build: ({}, {"LLAMA_CPP_LIB_PATH": build}) for build in arguments.builds}
    usual, rows = measure(arguments.models, arguments.chunks, {}, {}), []
    for label, variant in variants.items():
        for quant, moved in measure(arguments.models, arguments.chunks, *variant).items():
            changes = (f"{moved[name] / usual[quant][name] - 1:+.1%}" for name in RELATIVE)
            rows.append(
                [label, quant, *changes, f"{100 * (moved['top1'] - usual[quant]['top1']):+.2f}"]
            )
    print(tabulate(rows, ["Kernels", "Quant", *RELATIVE, "top1, points"], disable_numparse=True))


if __name__ == "__main__":
    main()
