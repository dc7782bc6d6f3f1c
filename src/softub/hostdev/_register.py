"""A model's registers."""

import inspect
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, overload

from softub._base import public
from softub.hostdev._layout import MAX_SPACE

if TYPE_CHECKING:
    from softub.hostdev._model import Model

_Reader = TypeVar("_Reader", bound=Callable[[Any], int])
_Writer = TypeVar("_Writer", bound=Callable[[Any, int], object])


def check_plain(function: object) -> None:
    """Calling a coroutine or a generator would run none of it, and report no failure."""
    kinds = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise TypeError(
            f"{getattr(function, '__name__', 'work')}() is async or yields, and a model calls only "
            "plain functions; let time pass with sleep() or later()"
        )


@public("softub.hostdev")
class Register:
    """An unsigned number of 1, 2, 4 or 8 bytes, at an offset that is a multiple of its size.

    As an attribute of a model it is the stored value, which the host reads and writes unless
    `on_read` or `on_write` takes over. As an attribute of the class, it names the register to
    `Claim.read` and `Claim.write`.
    """

    def __init__(
        self, offset: int, size: int = 4, *, access: Literal["r", "w", "rw"] = "rw", reset: int = 0
    ) -> None:
        if operator.index(size) not in (1, 2, 4, 8):
            raise ValueError(f"a register has 1, 2, 4 or 8 bytes, got {size}")
        if not 0 <= operator.index(offset) < MAX_SPACE or offset % size:
            raise ValueError(
                f"a register of {size} bytes needs an offset that is a multiple of {size}, from 0 "
                f"to below {MAX_SPACE:#x}; got {offset:#x}"
            )
        if access not in ("r", "w", "rw"):
            raise ValueError(f"access must be 'r', 'w' or 'rw', got {access!r}")
        self._offset, self._size, self._access = offset, size, access
        self._name = ""
        self._reset = self._checked(reset)

    @property
    def offset(self) -> int:
        return self._offset

    @property
    def size(self) -> int:
        return self._size

    @property
    def access(self) -> Literal["r", "w", "rw"]:
        return self._access

    def on_read(self, method: _Reader) -> _Reader:
        """Decorate the method that gives the value for each of the host's reads."""
        self._mark(method, "r")
        return method

    def on_write(self, method: _Writer) -> _Writer:
        """Decorate the method that gets each value that the host writes, which is not stored."""
        self._mark(method, "w")
        return method

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    @overload
    def __get__(self, model: None, owner: type) -> Self: ...
    @overload
    def __get__(self, model: "Model", owner: type) -> int: ...
    def __get__(self, model: "Model | None", owner: type) -> Self | int:
        if model is None:
            return self
        stored: int = vars(model).get(self._name, self._reset)
        return stored

    def __set__(self, model: "Model", value: int) -> None:
        vars(model)[self._name] = self._checked(value)

    def __str__(self) -> str:
        return f"{self._name} ({self.offset:#x})" if self._name else f"register {self.offset:#x}"

    def __repr__(self) -> str:
        return f"<Register {self._name or '?'} of {self.size} bytes at {self.offset:#x}>"

    def _mark(self, method: Any, access: str) -> None:
        check_plain(method)
        if access not in self.access:
            verb = "read" if access == "r" else "written"
            raise ValueError(f"{self} has access {self.access!r}, so it is never {verb}")
        # On the method, so that a subclass can handle an inherited register without changing it.
        method._handles = (*getattr(method, "_handles", ()), (self.offset, access))

    def _checked(self, value: int) -> int:
        if not hasattr(value, "__index__"):
            raise TypeError(f"{self} holds an integer, got {type(value).__name__}")
        if not 0 <= operator.index(value) < 1 << 8 * self.size:
            raise ValueError(f"{self} holds {self.size} bytes, unsigned; {value} does not fit")
        return operator.index(value)


class RegisterFile:
    """A model's registers, as its host sees them. A reset gives them their present values."""

    def __init__(self, model: "Model") -> None:
        self._model = model
        # By name, so that an override is the one that is called.
        self._handlers: dict[tuple[int, str], str] = {}
        members: dict[str, object] = {}
        for owner in reversed(type(model).__mro__):
            members |= vars(owner)
            for name, member in vars(owner).items():
                self._handlers |= dict.fromkeys(getattr(member, "_handles", ()), name)

        self.size = 0
        self._by_offset: dict[int, Register] = {}
        before = None
        registers = (each for each in members.values() if isinstance(each, Register))
        for register in sorted(registers, key=lambda each: each.offset):
            if register.offset < self.size:
                raise ValueError(f"{type(model).__name__}: {before} and {register} overlap")
            self._by_offset[register.offset] = before = register
            self.size = register.offset + register.size
        for (offset, _), name in self._handlers.items():
            if offset not in self._by_offset:
                raise ValueError(
                    f"{type(model).__name__}: {name}() handles a register at {offset:#x}, and "
                    "there is none; give the method another name than its register's"
                )
        self._at_reset = {r._name: getattr(model, r._name) for r in self._by_offset.values()}

    def find(self, offset: int, size: int, access: str) -> Register | None:
        register = self._by_offset.get(offset)
        return (
            register if register and register.size == size and access in register.access else None
        )

    def read(self, register: Register) -> bytes:
        name = self._handlers.get((register.offset, "r"))
        value = getattr(self._model, name)() if name else getattr(self._model, register._name)
        return register._checked(value).to_bytes(register.size, "little")

    def write(self, register: Register, data: bytes) -> None:
        value = int.from_bytes(data, "little")
        if name := self._handlers.get((register.offset, "w")):
            getattr(self._model, name)(value)
        else:
            setattr(self._model, register._name, value)

    def reset(self) -> None:
        vars(self._model).update(self._at_reset)
