"""The text of the copy kernel, run by an interpreter for the few instructions that it has."""

import itertools
import operator
import random
import re
import struct

import pytest
from support import manual

TEXT = (manual.ROOT / "native/accelerator/cuda_kernel.hpp").read_text()
BODY = TEXT[TEXT.index("{", TEXT.index(".entry")) + 1 : TEXT.rindex('}\n)"')]
LINES = [line.strip() for line in BODY.splitlines() if line.strip()[:1] not in ("", ".")]
CAPACITY = 200
ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "and": operator.and_,
    "or": operator.or_,
    "selp": lambda a, b, choice: a if choice else b,
}


def run_thread(registers, parameter, memory, stored):
    def value(text):
        return sum(int(registers.get(each, each)) for each in text.strip("[]").split(" + "))

    step = 0
    while True:
        line, step = LINES[step], step + 1
        if line.endswith(":"):
            continue
        guard, name, rest = re.fullmatch(r"(?:@(\S+) )?([\w.]+) ?(.*);", line).groups()
        if guard and not registers[guard]:
            continue
        (op, *kinds), operands = name.split("."), re.findall(r"\{.*?\}|\[.*?\]|[^, ]+", rest)
        if op == "ret":
            return
        if op == "bra":
            step = LINES.index(f"{rest}:")
        elif op == "setp":
            registers[operands[0]] = getattr(operator, kinds[0])(*map(value, operands[1:]))
        elif op in ("ld", "st"):
            names, at = operands if op == "ld" else operands[::-1]
            names, at = names.strip("{}").split(", "), value(at)
            layout = struct.Struct(
                f"<{len(names)}" + {"u8": "B", "u32": "I", "u64": "Q"}[kinds[-1]]
            )
            assert at % layout.size == 0, "a GPU faults on a misaligned access"
            if op == "ld":
                space = parameter if kinds[0] == "param" else memory
                registers.update(zip(names, layout.unpack_from(space, at), strict=True))
            else:
                layout.pack_into(memory, at, *map(value, names))
                stored += range(at, at + layout.size)
        else:
            bits = 64 if "wide" in kinds or kinds[0].endswith("64") else 32
            registers[operands[0]] = ARITHMETIC[op](*map(value, operands[1:])) % (1 << bits)


@pytest.mark.parametrize(("blocks", "threads"), [(1, 1), (1, 4), (3, 2)])
def test_each_byte_of_each_copy_is_stored_once(blocks, threads):
    chance, slot = random.Random(1), 256
    memory = bytearray(chance.randbytes(2 * CAPACITY * slot))
    ends = [n * slot + chance.choice([0, 0, 16, 1, 8]) for n in range(2 * CAPACITY)]
    sizes = [chance.choice([1, 15, 16, 17, 96, 200]) for _ in range(CAPACITY)]
    parameter = struct.pack(f"<{2 * CAPACITY}Q{CAPACITY}I", *ends, *sizes)
    expected, wanted, stored = bytearray(memory), [], []
    for to, source, size in zip(ends[:CAPACITY], ends[CAPACITY:], sizes, strict=True):
        expected[to : to + size] = memory[source : source + size]
        wanted += range(to, to + size)

    for x, y, thread in itertools.product(range(CAPACITY), range(blocks), range(threads)):
        place = {"%ctaid.x": x, "%ctaid.y": y, "%tid.x": thread}
        grid = {"%nctaid.y": blocks, "%ntid.x": threads, "list": 0}
        run_thread(place | grid, parameter, memory, stored)

    assert memory == expected
    assert sorted(stored) == wanted
