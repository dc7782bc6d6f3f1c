"""The checker of a store's objects, on histories that are made by hand."""

import math

from system.chaos import objects
from system.chaos.history import FAILED, OK
from system.chaos.test_checks import A, B, cases, expect, op

NEVER, LOST = "not bytes that were put", "pinned object was lost"


def put(start, end, value, answer="STORED", outcome=OK, key="k", **options):
    facts = {"pin": False, "replace": False, "copies": 1} | options
    if outcome == OK and end < math.inf:
        facts["answers"] = [answer]
    return op("put", start, end, outcome, keys=[key], values=[value], **facts)


def call(kind, start, end, answer=True, **facts):
    return op(kind, start, end, keys=["k"], answers=[answer], **facts)


def get(start, end, value, patient=True, drains=True):
    return call("get", start, end, value, patient=patient, drains=drains)


def fault(kind, start, role="lender-0"):
    made = op(kind, start, start + 0.5, role=role)
    made.who = "conductor"
    return made


FIRST, PINNED, TWICE = put(0, 1, A), put(0, 1, A, pin=True), put(0, 1, A, pin=True, copies=2)


@cases(
    plain=(None, [FIRST, get(2, 3, A), get(4, 5, None)]),
    during_a_clear=(None, [FIRST, op("clear", 2, 5), get(3, 6, A)]),
    put_during_a_clear=(None, [put(0, 3, A), op("clear", 2, 4), get(5, 6, A)]),
    put_again=(None, [FIRST, call("remove", 2, 3), put(4, 5, A), get(6, 7, A)]),
    failed_clear=(None, [FIRST, op("clear", 2, 3, FAILED), get(4, 5, A)]),
    failed_replace=(None, [FIRST, put(2, 3, B, "FULL", replace=True), get(4, 5, A)]),
    killed_writer=(None, [put(0, math.inf, A), op("clear", 1, 2), get(3, 4, A)]),
    invented=(NEVER, [FIRST, get(2, 3, B)]),
    another_key=(NEVER, [put(0, 1, A, key="other"), get(2, 3, A)]),
    too_early=(NEVER, [get(0, 1, A), put(2, 3, A)]),
    overwritten=("was refused", [FIRST, put(2, 3, B, "EXISTS"), get(4, 5, B)]),
    cleared=("before a clear", [FIRST, op("clear", 2, 3), get(4, 5, A)]),
    removed=("before a remove", [FIRST, call("remove", 2, 3, False), get(4, 5, A)]),
    replaced=("before a replace", [FIRST, put(2, 3, B, replace=True), get(4, 5, A)]),
    listed=("before a remove", [FIRST, call("remove", 2, 3), call("look up", 4, 5, 100)]),
    late=("before a clear", [put(0, 1, A, outcome=FAILED), op("clear", 2, 3), get(4, 5, A)]),
)
def test_hits(rule, ops):
    expect(objects.hits, ops, rule)


@cases(
    kept=(None, [PINNED, get(2, 3, A)]),
    evicted=(None, [FIRST, get(2, 3, None)]),
    quick_miss=(None, [PINNED, get(2, 3, None, patient=False)]),
    unpinned=(None, [PINNED, call("unpin", 2, 3), get(4, 5, None)]),
    cleared=(None, [PINNED, op("clear", 2, math.inf), get(4, 5, None)]),
    died=(None, [PINNED, fault("kill", 2), get(4, 5, None)]),
    both_died=(None, [TWICE, fault("kill", 2), fault("kill", 3, "lender-1"), get(4, 5, None)]),
    one_copy_made=(None, [fault("pause", -1), TWICE, fault("kill", 2), get(4, 5, None)]),
    no_room=(None, [PINNED, fault("terminate", 2), get(4, 5, None, drains=False)]),
    drained=(LOST, [PINNED, fault("terminate", 2), get(4, 5, None)]),
    paused=(LOST, [PINNED, fault("pause", 2), get(4, 5, None)]),
    user_died=(LOST, [PINNED, fault("kill", 2, "user-0"), get(4, 5, None)]),
    one_died=(LOST, [TWICE, fault("kill", 2), get(4, 5, None)]),
    pinned_later=(LOST, [FIRST, call("pin", 2, 3), get(4, 5, None)]),
    replaced=(LOST, [PINNED, put(2, 5, B, replace=True), get(3, 4, None)]),
)
def test_pins(rule, ops):
    expect(objects.pins, ops, rule)


@cases(
    quick=(None, [call("get", 0, 9, waited=0.5), call("remove", 0, 9)]),
    slow=("should be quick", [call("get", 0, 4, waited=4)]),
)
def test_waits(rule, ops):
    expect(objects.waits, ops, rule)
