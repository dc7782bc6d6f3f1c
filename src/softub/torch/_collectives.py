"""torch's collectives in terms of a Group's.

Each function checks its arguments, and returns the task that does the work.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from softub.collectives import Group
from softub.torch._tensors import changing, fill, flat, is_plain

Task: TypeAlias = Callable[[Group], Any]


class Reduction(NamedTuple):
    op: Any
    factor: Any = None

    @classmethod
    def of(cls, op: Any) -> "Reduction":
        kind = op.op if type(op) is ReduceOp else op
        if how := _REDUCTIONS.get(kind):
            return how
        if kind == ReduceOp.PREMUL_SUM and type(op) is ReduceOp:
            return cls("sum", op.factor)
        raise ValueError(f"{kind} is not a reduction")

    def numbers(self, elements: Tensor) -> Tensor:
        if not elements.is_complex():
            return elements
        if self.op not in ("sum", "average"):
            raise ValueError(f"complex numbers can be summed or averaged, and have no {self.op}")
        return torch.view_as_real(elements).view(-1)

    def scaled(self, elements: Tensor) -> Tensor:
        """Products of 16-bit floats are left in 32 bits, where they neither vanish nor overflow."""
        if self.factor is None:
            return elements
        if elements.is_floating_point() or elements.is_complex():
            elements = elements.to(torch.promote_types(elements.dtype, torch.float32))
        return (elements * self.factor).to(elements.dtype)


_REDUCTIONS = {
    ReduceOp.SUM: Reduction("sum"),
    ReduceOp.AVG: Reduction("average"),
    ReduceOp.PRODUCT: Reduction("product"),
    ReduceOp.MIN: Reduction("min"),
    ReduceOp.MAX: Reduction("max"),
    ReduceOp.BAND: Reduction("and"),
    ReduceOp.BOR: Reduction("or"),
    ReduceOp.BXOR: Reduction("xor"),
}


def all_reduce(tensor: Tensor, how: Reduction) -> Task:
    def task(group: Group) -> None:
        if how.factor is None and is_plain(tensor):
            group.all_reduce(how.numbers(tensor), how.op)
        else:
            elements = how.scaled(flat(tensor))
            group.all_reduce(how.numbers(elements), how.op)
            fill(tensor, elements)

    return task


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
    def task(group: Group) -> None:
        elements = how.scaled(flat(tensor))
        group.reduce(how.numbers(elements), root, how.op)
        if rank == root and not (how.factor is None and is_plain(tensor)):
            fill(tensor, elements)

    return task


def broadcast(tensor: Tensor, root: int, rank: int) -> Task:
    def task(group: Group) -> None:
        if rank == root:
            group.broadcast(flat(tensor), root)
        else:
            with changing(tensor) as elements:
                group.broadcast(elements, root)

    return task


def all_gather_single(output: Tensor, input: Tensor, size: int) -> Task:
    _check_multiple("all_gather", output, input, size)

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

    def task(group: Group) -> None:
        with changing(output) as elements:
            group.all_to_all(elements, flat(input), out_splits=taken, data_splits=given)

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
    return lambda group: [task(group) for task in tasks]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([flat(each) for each in tensors])


def _empty_for(tensors: list[Tensor]) -> Tensor:
    length = sum(each.numel() for each in tensors)
    return torch.empty(length, dtype=tensors[0].dtype, device="cpu")


def _scatter_into(tensors: list[Tensor], joined: Tensor) -> None:
    for tensor, part in zip(tensors, joined.split([each.numel() for each in tensors]), strict=True):
        fill(tensor, part)


def _splits(which: str, tensor: Tensor, rows: list[int], size: int) -> list[int]:
    """In elements. torch counts rows, and gives no counts if they are equal."""
    height = len(tensor) if tensor.dim() else 1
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
    return [count * math.prod(tensor.shape[1:]) for count in rows]


def _check_dtypes(action: str, tensors: list[Tensor], model: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != model.dtype:
            raise TypeError(f"{action}: it was given both {model.dtype} and {tensor.dtype}")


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
