"""`softub perf` with its two ends started apart."""

import json
import os
import secrets
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

import pytest

ADDRESSES = ("10.77.0.1", "10.77.0.2")


@pytest.fixture
def hosts() -> Iterator[list[list[str]]]:
    """The command prefixes that enter two network namespaces, joined by a veth."""
    if os.geteuid() != 0 or shutil.which("ip") is None:
        pytest.skip("needs root and iproute2")

    def ip(command: str) -> None:
        subprocess.run(["ip", *command.split()], check=True)

    names = [f"softub-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with ExitStack() as stack:
        for name in names:
            if subprocess.run(["ip", "netns", "add", name], check=False).returncode != 0:
                pytest.skip("may not make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add ub0 type veth peer name ub0 netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev ub0")
            ip(f"-n {name} link set ub0 up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


def listen(cli, *args: str, **options: object) -> tuple[subprocess.Popen[str], str, int]:
    server = cli.start("perf", "--listen", "-P", 0, *args, **options)
    line = server.stderr.readline()
    assert line.startswith("Waiting for a client on "), line
    host, port = line.split()[-1].split(":")
    return server, host, int(port)


@pytest.mark.parametrize("test", ["write_bw", "send_lat"])
def test_between_two_hosts(cli, hosts: list[list[str]], test: str) -> None:
    server, host, port = listen(
        cli, "--address", ADDRESSES[0], "--trusted", "--json", inside=hosts[0]
    )
    assert host == ADDRESSES[0]
    options = f"{test} -n 50 -S {host} -P {port} --address {ADDRESSES[1]} --trusted --json"
    result = json.loads(cli.output("perf", *options.split(), inside=hosts[1]))
    assert (result["path"], result["verified"]) == ("wire", True)
    assert json.loads(server.communicate()[0])["test"] == test
    assert server.returncode == 0


def test_leaving_loopback_takes_an_address_and_trust(cli, hosts: list[list[str]]) -> None:
    assert "trusted" in cli.failure("perf", "--listen", "--address", ADDRESSES[0], inside=hosts[0])
    message = cli.failure("perf", "read_lat", "-S", ADDRESSES[0], inside=hosts[1], status=2)
    assert "--address" in message


def test_the_server_outlasts_connections_that_are_not_clients(cli) -> None:
    server, host, port = listen(cli, "--timeout", "1")
    assert host == "127.0.0.1"
    hello = {"softub": 1, "kind": "hello", "test": "write_bw", "largest": 1 << 40}
    for sent, complaint in [
        (b"hello?\n", "does not speak"),
        (b"[" * 8000 + b"\n", "does not speak"),
        (b"x" * 9000, "over 8192 bytes"),
        (b'{"softub": 2}\n', "version 2"),
        (b'{"softub": 1, "kind": "end"}\n', "out of turn"),
        (json.dumps(hello).encode() + b"\n", "'largest'"),
        (b"", "has not answered"),
    ]:
        with socket.create_connection((host, port)) as connection:
            connection.sendall(sent)
            assert complaint in server.stderr.readline()
    assert "Checked" in cli.output("perf", "read_lat", "-n", 5, "-S", host, "-P", port)
    assert server.wait() == 0


def test_ends_that_name_different_tests_both_say_so(cli) -> None:
    server, host, port = listen(cli, "send_bw")
    assert "started for send_bw" in cli.failure("perf", "read_lat", "-S", host, "-P", port)
    assert "started for send_bw" in cli.last_words(server)


def test_a_port_that_is_taken_but_serves_nobody(cli) -> None:
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        port = taken.getsockname()[1]
        assert "another port" in cli.failure("perf", "--listen", "-P", port)
        message = cli.failure("perf", "read_lat", "-S", "127.0.0.1", "-P", port, "--timeout", 0.1)
        assert "--listen" in message
