"""How the UBFM matches, retries and limits its requests."""

from softub._management import _messages as msg
from softub._management._packets import Config, decode
from softub.fabric._ubfm._exchange import TRIES, WINDOW, Exchange


def begun(count):
    exchange = Exchange(queue=7, timeout=100)
    exchange.begin([Config(*msg.read(address)) for address in range(count)])
    return exchange, [decode(packet) for packet in exchange.packets(0)]


def test_responses_find_their_requests_in_any_order():
    exchange, sent = begun(3)
    for request in reversed(sent):
        exchange.receive(request.answer(0, request.body))
    assert not exchange.busy
    assert [response.body for response in exchange.responses] == [each.body for each in sent]


def test_an_answer_to_a_predecessor_or_to_nothing_is_ignored():
    exchange, (request,) = begun(1)
    exchange.receive(request.answer(0)._replace(queue=6))
    exchange.receive(request.answer(0)._replace(msn=request.msn + 1))
    assert exchange.busy


def test_the_window_opens_as_answers_come():
    exchange, sent = begun(WINDOW + 5)
    assert len(sent) == WINDOW
    assert exchange.packets(1) == []
    exchange.receive(sent[3].answer(0))
    assert [decode(packet).body for packet in exchange.packets(2)] == [msg.read(WINDOW).body]


def test_the_wait_doubles_until_the_request_is_given_up():
    exchange, sent = begun(1)
    times = []
    while exchange.busy:
        times.append(exchange.deadline)
        sent += map(decode, exchange.packets(exchange.deadline))
    assert times == [100, 300, 700, 1500, 3100]
    assert sent == [sent[0]] * TRIES
    assert exchange.responses == [None]


def test_after_a_link_failure_the_first_timeout_ends_the_batch():
    exchange, _ = begun(WINDOW + 5)
    exchange.fail_fast = True
    assert exchange.packets(100) == []
    assert not exchange.busy
