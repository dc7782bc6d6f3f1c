"""Giving injection rules to the devices of another process."""

from softub._base import LimitReached, Timeout
from softub._core import _native

_TIMEOUT = 5


def checked_rules(rules: str) -> str:
    if not isinstance(rules, str):
        raise TypeError(f"rules must be text such as 'status=ack_timeout', got {rules!r}")
    text = rules.encode("utf-8", "backslashreplace").decode()
    _native.check_injection(text)
    return text


def inject_into(pid: int, rules: str) -> list[int]:
    """Return the EIDs of the devices that took the rules, which is none if `pid` has none."""
    from softub._core import _control  # which a program that only opens devices need not load

    request = f"inject 1\n{checked_rules(rules)}".encode()
    answers = _control.ask(_control.sockets_of(pid), request, _TIMEOUT)
    if any(answer.text is None for answer in answers):
        raise Timeout(
            f"process {pid} is stopped, or did not answer within {_TIMEOUT} s; check that it is "
            "running"
        )
    if any(answer.text == _control.REFUSED for answer in answers):
        raise LimitReached(
            f"process {pid} refused the rules: it has 1,024, or another version of softub"
        )
    return [answer.eid for answer in answers]
