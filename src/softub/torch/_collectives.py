"""torch's collectives in terms of a Group's.

Each function checks its arguments, and returns the task that does the work.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from softub.collectives import Group, Mismatch, Pending
from softub.torch._tensors import changing, fill, flat, is_plain

Task: TypeAlias = Callable[[Group], Any]

_MAX_DESCRIPTION = 248


class Call:
    """A task that is one call of the group's, on the tensors' own memory."""

    __slots__ = "arguments", "keywords", "name"

    def __init__(self, name: str, *arguments: Any, **keywords: Any) -> None:
        self.name, self.arguments, self.keywords = name, arguments, keywords

    def __call__(self, group: Group) -> None:
        getattr(group, self.name)(*self.arguments, **self.keywords)

    def start(self, group: Group) -> Pending:
        return group._start(self.name, *self.arguments, **self.keywords)


class Reduction(NamedTuple):
    op: Any
    factor: Any = None

    @classmethod
    def of(cls, op: Any) -> "Reduction":
        kind = op.op if type(op) is ReduceOp else op
        if how := _REDUCTIONS.get(int(kind)):
            return how
        if kind == ReduceOp.PREMUL_SUM and type(op) is ReduceOp:
            return cls("sum", op.__getstate__()[1])
        raise ValueError(f"{kind} is not a reduction")

    def numbers(self, elements: Tensor) -> Tensor:
        if not elements.is_complex():
            return elements
        if self.op not in ("sum", "average"):
            raise ValueError(f"complex numbers can be summed or averaged, and have no {self.op}")
        return torch.view_as_real(elements).view(-1)

    def fits(self, tensor: Tensor) -> bool:
        """Whether the group can reduce it as it is."""
        return self.factor is None and is_plain(tensor) and not tensor.is_complex()

    def scaled(self, elements: Tensor) -> Tensor:
        """Products of 16-bit floats are left in 32 bits, where they neither vanish nor overflow."""
        if self.factor is None:
            return elements
        if elements.is_floating_point() or elements.is_complex():
            elements = elements.to(torch.promote_types(elements.dtype, torch.float32))
        return (elements * self.factor).to(elements.dtype)


_REDUCTIONS = {
    int(ReduceOp.SUM): Reduction("sum"),
    int(ReduceOp.AVG): Reduction("average"),
    int(ReduceOp.PRODUCT): Reduction("product"),
    int(ReduceOp.MIN): Reduction("min"),
    int(ReduceOp.MAX): Reduction("max"),
    int(ReduceOp.BAND): Reduction("and"),
    int(ReduceOp.BOR): Reduction("or"),
    int(ReduceOp.BXOR): Reduction("xor"),
}
_PAIRWISE = {
    "sum": torch.add,
    "average": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


def all_reduce(tensor: Tensor, how: Reduction) -> Task:
    if tensor.is_sparse:
        return all_reduce_sparse([tensor], how)
    if how.fits(tensor):
        return Call("all_reduce", tensor, how.op)

    def task(group: Group) -> None:
        elements = how.scaled(flat(tensor))
        group.all_reduce(how.numbers(elements), how.op)
        if how.factor is not None or not is_plain(tensor):
            fill(tensor, elements)

    return task


def all_reduce_many(tensors: list[Tensor], how: Reduction) -> Task:
    """Each ends as the reduction of all of them, from all ranks."""
    if len(tensors) == 1:
        return all_reduce(tensors[0], how)
    _check_alike("all_reduce", tensors)
    if tensors[0].is_sparse:
        return all_reduce_sparse(tensors, how)

    def task(group: Group) -> None:
        all_reduce(joined := _joined(tensors), how)(group)
        total = functools.reduce(_PAIRWISE[how.op], joined.view(len(tensors), -1))
        for tensor in tensors:
            fill(tensor, total)

    return task


def all_reduce_sparse(tensors: list[Tensor], how: Reduction) -> Task:
    """Every rank gets every rank's entries, and adds them in the order of the ranks."""
    if how.op != "sum" or how.factor is not None:
        raise ValueError("all_reduce: sparse tensors can only be summed; use ReduceOp.SUM")

    def task(group: Group) -> None:
        mine = functools.reduce(
            torch.add, [each.detach().coalesce() for each in tensors]
        ).coalesce()
        dimensions, shape = mine.sparse_dim(), mine.shape
        what = f"{mine.dtype}, {list(shape)} with {dimensions} sparse dimensions"
        counts = _count_entries(group, what, mine._nnz())
        indices = _gather_rows(group, mine.indices().T, counts)
        values = _gather_rows(group, mine.values(), counts)
        parts = [
            torch.sparse_coo_tensor(at.T, part, shape, is_coalesced=True, check_invariants=True)
            for at, part in zip(indices, values, strict=True)
        ]
        total = functools.reduce(torch.add, parts).coalesce()
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(total)

    return task


def _count_entries(group: Group, what: str, count: int) -> list[int]:
    """How many each rank's sparse tensor has. They must agree on `what` it is."""
    mine = np.array([(count, what.encode())], [("count", "<i8"), ("what", f"S{_MAX_DESCRIPTION}")])
    everyone = np.empty(group.size, mine.dtype)
    group.all_gather(everyone.view(np.uint8), mine.view(np.uint8))
    for rank, theirs in enumerate(kinds := everyone["what"]):
        if theirs != kinds[0]:
            raise Mismatch(
                f"rank 0 called all_reduce({kinds[0].decode()}), and rank {rank} called "
                f"all_reduce({theirs.decode()}); make them the same"
            )
    return list(map(int, everyone["count"]))


def _gather_rows(group: Group, rows: Tensor, counts: list[int]) -> list[Tensor]:
    parts = [rows.new_empty([count, *rows.shape[1:]]) for count in counts]
    all_to_all(parts, [rows] * group.size, group.size)(group)
    return parts


def all_reduce_coalesced(tensors: list[Tensor], how: Reduction) -> Task:
    def task(group: Group) -> None:
        by_dtype = defaultdict(list)
        for tensor in tensors:
            by_dtype[tensor.dtype].append(tensor)
        for alike in by_dtype.values():
            if len(alike) == 1:
                all_reduce(alike[0], how)(group)
            else:
                all_reduce(joined := _joined(alike), how)(group)
                _scatter_into(alike, joined)

    return task


def reduce(tensor: Tensor, root: int, how: Reduction, rank: int) -> Task:
    if how.fits(tensor):
        return Call("reduce", tensor, root, how.op)

    def task(group: Group) -> None:
        elements = how.scaled(flat(tensor))
        group.reduce(how.numbers(elements), root, how.op)
        if rank == root and not (how.factor is None and is_plain(tensor)):
            fill(tensor, elements)

    return task


def broadcast(tensor: Tensor, root: int, rank: int) -> Task:
    if is_plain(tensor):
        return Call("broadcast", tensor, root)

    def task(group: Group) -> None:
        if rank == root:
            group.broadcast(flat(tensor), root)
        else:
            with changing(tensor) as elements:
                group.broadcast(elements, root)

    return task


def broadcast_many(tensors: list[Tensor], root: int, index: int, rank: int) -> Task:
    """Each ends as the root's at `index`."""
    if not 0 <= index < len(tensors):
        raise ValueError(f"broadcast: it was given {len(tensors)} tensors, and none is {index}")
    first = broadcast(source := tensors[index], root, rank)
    if len(tensors) == 1:
        return first
    _check_alike("broadcast", tensors)

    def task(group: Group) -> None:
        first(group)
        for tensor in tensors:
            fill(tensor, flat(source))

    return task


def all_gather_single(output: Tensor, input: Tensor, size: int) -> Task:
    _check_multiple("all_gather", output, input, size)
    if is_plain(output) and is_plain(input):
        return Call("all_gather", output, input)

    def task(group: Group) -> None:
        with changing(output) as elements:
            group.all_gather(elements, flat(input))

    return task


def all_gather(outputs: list[Tensor], input: Tensor, rank: int, size: int) -> Task:
    _check_list("all_gather", outputs, size, input, [rank])
    if any(each.numel() != input.numel() for each in outputs):
        return all_to_all(outputs, [input] * size, size)

    def task(group: Group) -> None:
        joined = _empty_for(outputs)
        group.all_gather(joined, flat(input))
        _scatter_into(outputs, joined)

    return task


def all_gather_many(
    outputs: list[list[Tensor]], inputs: list[Tensor], rank: int, size: int
) -> Task:
    """Each list gets all of rank 0's inputs, then all of rank 1's, and so on."""
    if len(outputs) != len(inputs):
        raise ValueError(f"all_gather: {len(inputs)} inputs need as many lists, got {len(outputs)}")
    if len(inputs) == 1:
        return all_gather(list(outputs[0]), inputs[0], rank, size)
    _check_alike("all_gather", inputs)
    for parts in outputs:
        _check_list("all_gather", parts, size * len(inputs), inputs[0], range(size * len(inputs)))

    def task(group: Group) -> None:
        group.all_gather(joined := _empty_for(outputs[0]), _joined(inputs))
        for parts in outputs:
            _scatter_into(parts, joined)

    return task


def gather(outputs: list[Tensor] | None, input: Tensor, root: int, size: int) -> Task:
    if outputs is not None:
        _check_list("gather", outputs, size, input, range(size))

    def task(group: Group) -> None:
        if outputs is None:
            group.gather(None, flat(input), root)
        else:
            joined = _empty_for(outputs)
            group.gather(joined, flat(input), root)
            _scatter_into(outputs, joined)

    return task


def scatter(output: Tensor, inputs: list[Tensor] | None, root: int, size: int) -> Task:
    if inputs is not None:
        _check_list("scatter", inputs, size, output, range(size))

    def task(group: Group) -> None:
        with changing(output) as elements:
            group.scatter(elements, None if inputs is None else _joined(inputs), root)

    return task


def reduce_scatter_single(output: Tensor, input: Tensor, how: Reduction, size: int) -> Task:
    _check_multiple("reduce_scatter", input, output, size)
    if how.fits(input) and is_plain(output):
        return Call("reduce_scatter", output, input, how.op)

    def task(group: Group) -> None:
        parts = how.scaled(flat(input))
        in_place = is_plain(output) and parts.dtype == output.dtype
        mine = flat(output) if in_place else parts.new_empty(output.numel())
        group.reduce_scatter(how.numbers(mine), how.numbers(parts), how.op)
        if not in_place:
            fill(output, mine)

    return task


def reduce_scatter(
    output: Tensor, inputs: list[Tensor], how: Reduction, rank: int, size: int
) -> Task:
    _check_list("reduce_scatter", inputs, size, output, [rank])

    def task(group: Group) -> None:
        joined = _joined(inputs)
        lengths = [each.numel() for each in inputs]
        if len(set(lengths)) == 1:
            reduce_scatter_single(output, joined, how, size)(group)
        else:
            all_reduce(joined, how)(group)
            fill(output, joined.split(lengths)[rank])

    return task


def all_to_all_single(
    output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], size: int
) -> Task:
    _check_dtypes("all_to_all", [output], input)
    taken = _splits("output", output, output_rows, size)
    given = _splits("input", input, input_rows, size)
    # Two tensors with one storage may overlap, and the group cannot work in place.
    shared = torch._C._is_alias_of(output, input)
    if not shared and output.dim() and input.dim() and is_plain(output) and is_plain(input):
        splits = {"out_splits": output_rows or None, "data_splits": input_rows or None}
        return Call("all_to_all", output, input, **splits)

    def task(group: Group) -> None:
        data = flat(input).clone() if shared else flat(input)
        with changing(output) as elements:
            group.all_to_all(elements, data, out_splits=taken, data_splits=given)

    return task


def all_to_all(outputs: list[Tensor], inputs: list[Tensor], size: int) -> Task:
    _check_list("all_to_all", outputs, size, inputs[0] if inputs else None, [])
    _check_list("all_to_all", inputs, size, outputs[0], [])
    taken, given = [each.numel() for each in outputs], [each.numel() for each in inputs]

    def task(group: Group) -> None:
        joined = _empty_for(outputs)
        group.all_to_all(joined, _joined(inputs), out_splits=taken, data_splits=given)
        _scatter_into(outputs, joined)

    return task


def with_timeout(task: Task, seconds: float) -> Task:
    def limited(group: Group) -> None:
        usual, group.timeout = group.timeout, seconds
        try:
            task(group)
        finally:
            group.timeout = usual

    return limited


def in_sequence(tasks: list[Task]) -> Task:
    return tasks[0] if len(tasks) == 1 else lambda group: [task(group) for task in tasks]


def _joined(tensors: list[Tensor]) -> Tensor:
    # With `out`, the caller's autocast leaves it alone.
    return torch.cat([flat(each) for each in tensors], out=_empty_for(tensors))


def _empty_for(tensors: list[Tensor]) -> Tensor:
    length = sum(each.numel() for each in tensors)
    return torch.empty(length, dtype=tensors[0].dtype, device="cpu")


def _scatter_into(tensors: list[Tensor], joined: Tensor) -> None:
    for tensor, part in zip(tensors, joined.split([each.numel() for each in tensors]), strict=True):
        fill(tensor, part)


def _splits(which: str, tensor: Tensor, rows: list[int], size: int) -> list[int]:
    """In elements. torch counts rows, and gives no counts if they are equal."""
    height = tensor.size(0) if tensor.dim() else 1
    if not rows and height % size:
        raise ValueError(
            f"all_to_all: the {which}'s {height:,} rows do not divide among {size} ranks; give "
            f"{which}_split_sizes"
        )
    rows = rows or [height // size] * size
    if len(rows) != size or sum(rows) != height or min(rows) < 0:
        raise ValueError(
            f"all_to_all: {which}_split_sizes must be {size} counts that add up to the {which}'s "
            f"{height:,} rows, got {list(rows)}"
        )
    row = math.prod(tensor.shape[1:])
    return [count * row for count in rows]


def _check_dtypes(action: str, tensors: list[Tensor], model: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != model.dtype:
            raise TypeError(f"{action}: it was given both {model.dtype} and {tensor.dtype}")


def _check_alike(action: str, tensors: list[Tensor]) -> None:
    if len({(each.dtype, each.layout, each.shape) for each in tensors}) != 1:
        raise ValueError(f"{action}: give one or more tensors, all of one type, layout and shape")


def _check_multiple(action: str, whole: Tensor, part: Tensor, size: int) -> None:
    _check_dtypes(action, [whole], part)
    if whole.numel() != size * part.numel():
        raise ValueError(
            f"{action}: {size} ranks with {part.numel():,} elements each make "
            f"{size * part.numel():,}, and the whole has {whole.numel():,}"
        )


def _check_list(
    action: str, tensors: list[Tensor], size: int, model: Tensor, equal: range | list[int]
) -> None:
    """There is one for each rank, of the model's dtype, and those in `equal` are of its size."""
    if len(tensors) != size:
        raise ValueError(
            f"{action}: expected a tensor for each of {size} ranks, got {len(tensors)}"
        )
    _check_dtypes(action, tensors, model)
    for rank in equal:
        if tensors[rank].numel() != model.numel():
            raise ValueError(
                f"{action}: the list's tensor for rank {rank} has {tensors[rank].numel():,} "
                f"elements, and must have {model.numel():,}"
            )
