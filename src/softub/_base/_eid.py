"""EIDs as text."""

from softub._base._headers import FLAT_PREFIX


def eid_text(eid: int) -> str:
    return eid.to_bytes(16).hex(":", 2)


def is_flat(eid: int) -> bool:
    return eid >> 112 == FLAT_PREFIX
