"""What coherence costs, on loopback and between two hosts, with and without userfaultfd."""

from collections.abc import Iterator

from benchmarks.contenders.softub_coherence import RELEASE, SHARING_SECONDS, contender
from benchmarks.model import GB_PER_SECOND, MIB, MICROSECONDS, PACKETS, Contender, Row, Work

_HOSTS = "Two hosts are network namespaces joined by a veth pair at an MTU of 1500, with a key."
_FIRST_PASS = (
    "`map` and then a numpy sum of every word, or an add to every word and `flush`, against the "
    "same on softub 0.1. That always has userfaultfd, since without it its windows do not page. "
    f"Both have their results checked. {_HOSTS}"
)
_HANDOVER = (
    "A store to a page that another borrower has just stored to, against a blocking `read_into` "
    "of 8 B. A ratio of 0.25 is four round trips. One thread stores through two devices in turn, "
    "and the Home is another process. Both windows must then show the last store."
)
_SHARING = (
    "The packets that two borrowers send and receive while both read every page again and again "
    f"for {SHARING_SECONDS:g} s, after each has read them once. The bytes are checked."
)


def _rows(place: str, userfaultfd: bool) -> Iterator[Row]:
    def name(what: str) -> str:
        where = "two hosts" if place == "hosts" else place
        return f"coherent window, {what}, {where}{'' if userfaultfd else ', no userfaultfd'}"

    ours = contender("softub", place, userfaultfd=userfaultfd)
    if RELEASE:
        release = contender("softub 0.1", place, python=RELEASE)
        for op in ("scan", "update"):
            work = Work(op, 64 * MIB)
            yield Row(name(f"first {op}"), work, ours, release, GB_PER_SECOND, 1, _FIRST_PASS)
    read = contender("8 B read", place, op="read")
    yield Row(name("handover"), Work("handover", 4096), ours, read, MICROSECONDS, 0.25, _HANDOVER)
    # A count does not depend on the cores.
    once = Contender(ours.name, {"unpinned": ours.forms["unpinned"]}, needs_peers=False)
    yield Row(name("read-only sharing"), Work("share", 4 * MIB), once, None, PACKETS, 1, _SHARING)


ROWS = tuple(
    row
    for place in ("loopback", "hosts")
    for userfaultfd in (True, False)
    for row in _rows(place, userfaultfd)
)
