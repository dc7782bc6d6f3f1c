import json

import pytest

STEPS = ["lend", "import", "write", "read", "fetch_add", "pointer", "rotate", "unregister"]


def test_it_walks_both_paths_and_a_fabric_whatever_the_shell_has_set(cli) -> None:
    cli.env |= {"SOFTUB_PATH": "wire", "SOFTUB_FAULTS": "loss=1"}
    cli.env |= {"SOFTUB_FABRIC": "other", "SOFTUB_NODE": "host2", "SOFTUB_NAME": "one"}
    result = json.loads(cli.output("demo", "--json"))
    assert (result["bytes_lent"], result["bytes_written"]) == (64 << 20, 40 << 20)
    assert [walk["path"] for walk in result["paths"]] == ["direct", "wire", "fabric"]
    fabric = result["fabric"]
    assert (fabric["links"], fabric["cnas"], fabric["eids"]) == (8, 8, 3)
    assert min(fabric["credits"], fabric["routes"], fabric["requests"]) >= 8
    assert fabric["spine_packets"] >= 2 * (40 << 20) // 4096
    for walk in result["paths"]:
        assert list(walk["seconds"]) == STEPS
        assert walk["home_pid"] != result["pid"]
        assert cli.ends(walk["home_pid"])


def test_it_fits_a_plain_terminal(cli) -> None:
    cli.env |= {"PYTHONIOENCODING": "ascii", "COLUMNS": "200"}
    text = cli.output("demo")
    assert "Every check passed" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.parametrize(
    ("broken", "noticed"),
    [
        ("RemoteSegment.write", "the Home's memory differs"),
        ("RemoteSegment.read_into", "what was read back differs"),
        ("RemoteSegment.fetch_add", "wrong old value"),
        ("memory.Uncached.fetch_add", "an uncached add went wrong"),
        ("Segment.close", "Alice was let in"),
    ],
)
def test_it_fails_if_a_step_does_nothing(cli, broken: str, noticed: str) -> None:
    cli.sabotage(f"softub.{broken} = lambda *args: 0")
    assert noticed in cli.failure("demo")


def test_it_fails_if_stores_go_to_a_copy(cli) -> None:
    cli.sabotage(
        "real = softub.memory.Window.buffer.fget; "
        "softub.memory.Window.buffer = property(lambda self: memoryview(bytearray(real(self))))"
    )
    assert "differs from what was stored" in cli.failure("demo")


def test_it_fails_if_rotation_locks_nobody_out(cli) -> None:
    cli.sabotage("softub.Segment.rotate = lambda self, ticket: ticket")
    assert "Bob was let in" in cli.failure("demo")
