"""The kinds of value in a topology file: how each is read, bounded and written."""

import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ConfigDict
from pydantic import BaseModel as _BaseModel

from softub._base import NAME, RATE, TIME, Quantity
from softub._topology._model import MAX_NODES, MAX_PORTS


class Section(_BaseModel):
    """A table of keys, which refuses those that it does not know."""

    model_config = ConfigDict(extra="forbid", defer_build=True)


def whole(low: int, high: int) -> BeforeValidator:
    def read(written: object) -> int:
        text = str(written).strip()
        if not re.fullmatch(r"\+?\d{1,20}(\.0*)?", text) or not (
            low <= (number := int(text.partition(".")[0])) <= high
        ):
            raise ValueError(f"must be a whole number from {low} to {high}, not {written!r}")
        return number

    return BeforeValidator(read)


def real(valid: Callable[[float], bool], wanted: str) -> BeforeValidator:
    def read(written: object) -> float:
        try:
            if valid(number := float(str(written))):
                return number
        except ValueError:
            pass
        raise ValueError(f"must be a number {wanted}, not {written!r}")

    return BeforeValidator(read)


def amount(quantity: Quantity, low: str, high: str, kind: type = int) -> BeforeValidator:
    minimum, maximum = quantity.read(low), quantity.read(high)

    def read(written: object) -> Any:
        if not minimum <= (found := quantity.read(written)) <= maximum:
            raise ValueError(f"must be from {low} to {high}, not {written!r}")
        return round(found) if kind is int else kind(found)

    return BeforeValidator(read)


def _check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError(f"must be 1 to 48 letters, digits and . _ @ -, not {name!r}")
    return name


Name = Annotated[str, AfterValidator(_check_name)]
NodeCount = Annotated[int, whole(1, MAX_NODES)]
PortCount = Annotated[int, whole(1, MAX_PORTS)]
Port = Annotated[int, whole(0, MAX_PORTS - 1)]
Rate = Annotated[float, amount(RATE, "1Mbps", "100Tbps", float)]
Delay = Annotated[int, amount(TIME, "0", "1s")]
ErrorRate = Annotated[float, real(lambda rate: 0 <= rate <= 1e-3, "from 0 to 0.001")]
