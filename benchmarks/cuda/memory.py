"""Random bytes in tensors, whole or as scattered pages. Only torch fills and checks them."""

import random

import torch

from benchmarks.cuda.rows import PAGE
from benchmarks.model import BenchmarkError

# 16 tokens of 8 heads, as an inference engine keeps them.
_PAGE_SHAPE, _PAGE_TYPE = (16, 8, 128), torch.float16


class Memory:
    """`size` bytes as `parts`: one tensor, or a random half of the pages of `count` tensors."""

    def __init__(
        self, size: int, device: str, *, paged: bool = False, count: int = 1, pinned: bool = False
    ) -> None:
        words = (2 * size if paged else size) // count // 8
        pinned = pinned and torch.cuda.is_initialized()
        self.tensors = [
            torch.empty(words, dtype=torch.int64, device=device, pin_memory=pinned)
            for _ in range(count)
        ]
        for tensor in self.tensors:
            tensor.random_(-(1 << 63), None)
        self.parts = self.tensors
        if paged:
            pages = [p for t in self.tensors for p in t.view(_PAGE_TYPE).view(-1, *_PAGE_SHAPE)]
            self.parts = random.sample(pages, size // PAGE)
        self.renew()

    @property
    def addresses(self) -> list[int]:
        return [part.data_ptr() for part in self.parts]

    @property
    def offsets(self) -> list[int]:
        (tensor,) = self.tensors
        return [address - tensor.data_ptr() for address in self.addresses]

    def renew(self) -> None:
        """Change every word, so that what was delivered earlier cannot pass the check."""
        for tensor in self.tensors:
            tensor.add_(random.getrandbits(62) | 1)
        synchronize()

    def checksum(self) -> int:
        """It weighs each word by its place, and is the same on any device."""
        words = torch.cat([part.view(-1).view(torch.int64) for part in self.parts])
        return int(words.mul_(torch.arange(1, 2 * len(words), 2, device=words.device)).sum())


def verify(expected: int, found: int) -> None:
    if expected != found:
        raise BenchmarkError("the target's memory does not hold the expected bytes")


def use(device: str) -> None:
    torch.seed()
    if device != "cpu":
        torch.cuda.init()
        torch.cuda.set_device(device)


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def is_usable() -> bool:
    """After some errors, every later call to CUDA fails."""
    try:
        synchronize()
    except RuntimeError:
        return False
    return True
