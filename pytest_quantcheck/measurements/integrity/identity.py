"""Whether a file is the quant that its name says, and its shards belong together."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from pytest_quantcheck.engine.header import Header
from pytest_quantcheck.inputs.model_file import ModelFile, bits_per_weight, file_type
from pytest_quantcheck.inputs.naming import nominal_bits
from pytest_quantcheck.measurements.integrity.finding import Finding

_LAYER_MATRIX = re.compile(r"blk\.(\d+)\.(.+)")
_FEWEST_SIGNS = 3
_ADVICE = "Download all shards again from one source."


def layout(header: Header) -> list[tuple[str, str, tuple[int, ...]]]:
    return sorted((tensor.name, tensor.type, tensor.shape) for tensor in header.tensors)


def misleading_name(named_type: str | None, header: Header) -> Iterator[Finding]:
    """Publishers mix types freely, so both the header and the weights must belie the name."""
    stated, bits = file_type(header), bits_per_weight(header)
    promised, held = nominal_bits(named_type or ""), nominal_bits(stated or "")
    if not (promised and held) or promised == held:
        return
    stored = {nominal_bits(tensor.type) for tensor in header.tensors if len(tensor.shape) > 1}
    if held < promised > bits or promised not in stored:
        yield Finding(
            "file_name",
            f"The name says {named_type}, but the file is {stated}, at {bits:.2f} bits per weight. "
            "Rename it, or quantize again.",
        )


def shards_of_another_quant(file: ModelFile, header: Header) -> Iterator[Finding]:
    """Such a shard loads, but stores most kinds of matrix in other types than the rest do."""
    types = _types_by_shard(header)
    for shard, own in types.items():
        others: dict[str, set[str]] = defaultdict(set)
        for roles in (roles for other, roles in types.items() if other != shard):
            for role in roles.keys() & own.keys():
                others[role] |= roles[role]
        apart = [role for role in others if not own[role] & others[role]]
        if len(apart) >= _FEWEST_SIGNS and len(apart) > 2 / 3 * len(others):
            mine, theirs = (sorted({t for r in apart for t in side[r]}) for side in (own, others))
            other = next(number for number in types if number != shard)
            yield Finding(
                "split",
                f"{file.shards[shard].name} holds {', '.join(mine)} where "
                f"{file.shards[other].name} holds {', '.join(theirs)}: "
                f"one is a foreign shard, from another quant. {_ADVICE}",
            )
            return


def _types_by_shard(header: Header) -> dict[int, dict[str, set[str]]]:
    """The types of each kind of matrix. Draft layers are often quantized in their own way."""
    matrices = [(t, found) for t in header.tensors if (found := _LAYER_MATRIX.match(t.name))]
    drafts = {found[1] for _, found in matrices if found[2].startswith("nextn.")}
    types: dict[int, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for tensor, found in matrices:
        if tensor.type != "F32" and found[1] not in drafts:
            types[tensor.shard][found[2]].add(tensor.type)
    return types


def shards_of_another_model(
    file: ModelFile, header: Header, faulty: Collection[str]
) -> Iterator[Finding]:
    """Where most of one shard's matrices are faulty and the model's are not, the shard is."""
    verdicts = defaultdict(list)
    for tensor in header.tensors:
        if len(tensor.shape) > 1:
            verdicts[tensor.shard].append(tensor.name in faulty)
    bad = [shard for shard, found in verdicts.items() if sum(found) > len(found) / 2 >= 1]
    for shard in bad if len(bad) < len(verdicts) else ():
        yield Finding(
            "split",
            f"Most tensors in {file.shards[shard].name} differ from the baseline's: "
            f"it is damaged, or a foreign shard from another model. {_ADVICE}",
        )
