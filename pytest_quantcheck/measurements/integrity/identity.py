"""Whether a file is the quant that its name says."""

import re
from collections import defaultdict
from collections.abc import Iterator

from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.model_file import ModelFile, bits_per_weight, file_type
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.measurements.integrity.finding import Finding

_LAYER_MATRIX = re.compile(r"blk\.\d+\.(.+)")
_FEWEST_ROLES = 3


def layout(header: Header) -> list[tuple[str, str, tuple[int, ...]]]:
    return sorted((tensor.name, tensor.type, tensor.shape) for tensor in header.tensors)


def overstated_name(named_type: str | None, header: Header) -> Iterator[Finding]:
    """Publishers mix types freely, so both the header and the weights must belie the name."""
    stated = file_type(header)
    promised, held = nominal_bits(named_type or ""), nominal_bits(stated or "")
    if promised and held and held < promised and bits_per_weight(header) < promised:
        yield Finding(
            "file_name",
            f"The name says {named_type}, but the file is a {stated} "
            f"of {bits_per_weight(header):.2f} bits per weight.",
        )


def foreign_shards(file: ModelFile, header: Header) -> Iterator[Finding]:
    """A shard of another quant of the same model loads, but stores every matrix in other types."""
    types: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for tensor in header.tensors:
        if (match := _LAYER_MATRIX.match(tensor.name)) and tensor.type != "F32":
            types[tensor.shard][match[1]].add(tensor.type)
    for shard, own in types.items():
        others: dict[str, set[str]] = defaultdict(set)
        for roles in (roles for other, roles in types.items() if other != shard):
            for role in roles.keys() & own.keys():
                others[role] |= roles[role]
        if len(others) >= _FEWEST_ROLES and not any(own[role] & others[role] for role in others):
            mine, theirs = (", ".join(sorted(set().union(*t.values()))) for t in (own, others))
            yield Finding(
                "split",
                f"{file.shards[shard].name} holds {mine} where the other shards hold {theirs}: "
                "one is a foreign shard, from another quant. Download them all again.",
            )
