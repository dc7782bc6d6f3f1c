"""What each atomic computes, in plain Python."""

import operator

WIDTHS = (1, 2, 4, 8, 16, 32, 64)
UNSIGNED = {
    "add": operator.add,
    "sub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "clear": lambda old, value: old & ~value,
    "swap": lambda old, value: value,
    "umax": max,
    "umin": min,
}
SIGNED = {"max": max, "min": min}
