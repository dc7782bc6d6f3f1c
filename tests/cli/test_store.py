"""`softub store`."""

import json
import os
import subprocess

import pytest
from support.pools import MIB, paused

from softub.cli._store import _escaped, _unescaped
from softub.memory import Pool
from softub.store import Store

ODD = {
    b"\x1b[2J\x07": r"\x1b[2J\x07",
    b"two\nlines\r": r"two\x0alines\x0d",
    b"\x00\xff\x9b\x7f": r"\x00\xff\x9b\x7f",
    b"\\x41": r"\x5cx41",
    "\u202eé".encode(): r"\xe2\x80\xae\xc3\xa9",
    b"-a key": "-a key",
}


@pytest.fixture
def pool(pool_apart, cli):
    cli.env |= {name: os.environ[name] for name in ("SOFTUB_KEEPER", "SOFTUB_POOL_STORE")}
    with Pool() as opened:
        opened.lend("16MiB", "a")
        opened.lend("16MiB", "b")
        yield opened


@pytest.fixture
def store(pool):
    with Store("chat", pool, size="16MiB") as opened:
        yield opened


@pytest.fixture
def run(cli):
    return lambda command, *rest: json.loads(cli.output("store", command, "--json", *rest))


def test_every_byte_of_a_key_is_printed_harmlessly_and_read_back():
    text = _escaped(key := bytes(range(256)))
    assert text.isascii()
    assert text.isprintable()
    assert _unescaped(text) == key


@pytest.mark.slow
def test_an_operator_looks_clears_and_deletes(cli, run, pool, store):
    store.put("kept", bytes(MIB), pin=True)
    store.put("other", b"bytes")
    assert run("show", "chat") == {"pool": "default", **store.describe()}
    assert run("list") == {"pool": "default", "stores": [store.describe()]}
    headings, row = (line.split() for line in cli.output("store", "list").splitlines()[1:])
    shown = dict(zip(headings, row, strict=True))
    assert shown.items() >= {"name": "chat", "shards": "2", "size": "16MiB", "objects": "2"}.items()
    rows = [line.split()[:3] for line in cli.output("store", "show", "chat").splitlines()[2:]]
    assert sorted(rows) == [["a", "ready", "8MiB"], ["b", "ready", "8MiB"]]

    assert run("remove", "chat", "other", "absent")["removed"] == {"other": True, "absent": False}
    assert store.get_many(["kept", "other"]) == [bytes(MIB), None]
    assert cli.output("store", "clear", "chat") == "The store chat is cleared.\n"
    assert "kept" not in store
    assert cli.output("store", "keys", "chat") == ""

    assert run("delete", "chat")["deleted"] == "chat"
    assert pool.describe()["regions"] == []
    assert cli.output("store", "list") == "Stores of the pool default: none\n"


@pytest.mark.slow
def test_keys_are_text_that_remove_takes(cli, run, store):
    store.put_many([*ODD, "é"], [b"x"] * (len(ODD) + 1))
    assert cli.output("store", "remove", "chat", "é") == "\\xc3\\xa9 is removed.\n"
    lines = cli.output("store", "keys", "chat").splitlines()
    assert sorted(lines) == sorted(run("keys", "chat")["keys"]) == sorted(ODD.values())
    assert run("remove", "chat", "--", *lines)["removed"] == dict.fromkeys(lines, True)
    assert list(store.keys()) == []


@pytest.mark.slow
def test_a_reader_of_keys_may_stop_early(cli, store):
    store.put_many(keys := [f"{n:0200}" for n in range(2000)], [b"x"] * len(keys))
    process = cli.start("store", "keys", "chat", stdin=subprocess.DEVNULL)
    assert process.stdout.readline().strip() in keys
    process.stdout.close()
    assert process.stderr.read() == ""


@pytest.mark.slow
def test_mistakes_are_told_in_one_line_and_change_nothing(cli, store):
    store.put("kept", b"bytes")
    for command in ["show"], ["keys"], ["clear"], ["delete"], ["remove", "key"]:
        assert "'absent'" in cli.failure("store", command[0], "absent", *command[1:])
    assert "letters" in cli.failure("store", "show", "no/such", status=2)
    assert "backslash" in cli.failure("store", "remove", "chat", "kept", "a\\b", status=2)
    assert "768" in cli.failure("store", "remove", "chat", "kept", "k" * 769, status=2)
    assert store.get("kept") == b"bytes"


@pytest.mark.slow
def test_a_silent_lender_is_shown_and_fails_a_clear(cli, pool, store):
    cli.env["SOFTUB_PATH"] = "wire"
    with paused(pool, "b"):
        rows = [line.split() for line in cli.output("store", "show", "chat").splitlines()]
        assert ["b", "silent", *"-" * 8] in rows
        assert "2, 1 silent" in cli.output("store", "list")
        assert "'b' is silent" in cli.failure("store", "keys", "chat")
        assert "answer" in cli.failure("store", "clear", "chat", "--wait", 0.5)
