"""The envelope by itself. test_calls.py sends it between real ends."""

import pytest

import softub
from softub._coord import Envelope, checked, failure
from softub.memory import QuotaExceeded
from softub.memory._pool._records._errors import Unusable

TOY = Envelope("toy", version=3, max_request=40, max_answer=80)


def raised_by(answer):
    with pytest.raises((softub.Error, ValueError)) as raised:
        checked(answer)
    return type(raised.value), str(raised.value)


def test_a_message_is_one_line_of_ascii_with_its_version():
    assert TOY.encode({"op": "é\n"}) == r'{"softub":3,"op":"\u00e9\n"}'
    assert TOY.decode(rb'{"softub":3,"op":"\u00e9\n"}', "it") == {"op": "é\n"}


def test_requests_and_answers_have_their_own_limits():
    assert len(TOY.encode({"op": "x" * 20})) == 40
    assert len(TOY.encode({"ok": "x" * 60})) == 80
    for message, limit in (({"op": "x" * 21}, 40), ({"ok": "x" * 61}, 80)):
        with pytest.raises(softub.LimitReached, match=f"holds {limit} bytes"):
            TOY.encode(message)


@pytest.mark.parametrize("data", [b"", b"\xff", b"[]", b"{}", b"[" * 50_000], ids=len)
def test_what_is_no_message_is_refused(data):
    with pytest.raises(
        softub.InvalidSetting, match="what Bob sent is not a message of softub's toy"
    ):
        TOY.decode(data, "Bob")


def test_a_class_that_cannot_be_made_here_gives_way_to_its_base():
    unknown = failure(QuotaExceeded("full")) | {"error": "NotLoaded"}
    assert raised_by(unknown) == (softub.LimitReached, "full")
    assert raised_by(failure(Unusable("a", softub.Error("no")))) == (softub.Error, "no")


def test_a_peer_can_name_no_class_but_softubs_and_send_no_control_character():
    class Timeout(softub.Error):
        pass

    assert raised_by({"error": "Timeout", "message": "late"}) == (softub.Timeout, "late")
    assert raised_by({"error": "SystemExit", "message": "\x1b[2J"}) == (softub.Error, "?[2J")
    assert raised_by({"error": [], "bases": 7}) == (softub.Error, "None")
