"""`softub perf` with its two ends started apart."""

import json
import socket
import subprocess

import pytest

from softub._coord import TcpConnection
from softub.cli._perftest._channel import PERF, Channel


def listen(cli, *args: str, **options: object) -> tuple[subprocess.Popen[str], str, int]:
    server = cli.start("perf", "--listen", "-P", 0, *args, **options)
    line = server.stderr.readline()
    assert line.startswith("Waiting for a client on "), line
    host, port = line.split()[-1].split(":")
    return server, host, int(port)


@pytest.mark.parametrize("test", ["write_bw", "send_lat"])
def test_between_two_hosts(cli, hosts, test: str) -> None:
    a, b = hosts
    server, host, port = listen(cli, "--address", a.address, "--trusted", "--json", inside=a.prefix)
    assert host == a.address
    options = f"{test} -n 50 -S {host} -P {port} --address {b.address} --trusted --json"
    result = json.loads(cli.output("perf", *options.split(), inside=b.prefix))
    assert (result["path"], result["verified"]) == ("wire", True)
    assert json.loads(server.communicate()[0])["test"] == test
    assert server.returncode == 0


def test_leaving_loopback_takes_an_address_and_trust(cli, hosts) -> None:
    a, b = hosts
    assert "trusted" in cli.failure("perf", "--listen", "--address", a.address, inside=a.prefix)
    message = cli.failure("perf", "read_lat", "-S", a.address, inside=b.prefix, status=2)
    assert "--address" in message


def test_the_server_outlasts_connections_that_are_not_clients(cli) -> None:
    server, host, port = listen(cli, "--timeout", "1")
    assert host == "127.0.0.1"
    hello = {"softub": 2, "op": "hello", "test": "write_bw", "largest": 1 << 40}
    for sent, complaint in [
        (b"hello?\n", "is not a message"),
        (b"[" * 8000 + b"\n", "is not a message"),
        (b"x" * 9000, "at most 8,192 bytes"),
        (b'{"softub": 1, "kind": "hello"}\n', "version 1"),
        (b'{"softub": 2, "op": "end"}\n', "out of turn"),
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


def test_a_client_cannot_keep_the_server_for_any_number_of_sizes(cli) -> None:
    server, host, port = listen(cli)
    with socket.create_connection((host, port)) as connection:
        channel = Channel(TcpConnection(connection, PERF, "the server"))
        channel.send("hello", test="read_lat", largest=1, depth=1, heap=False, ticket="")
        channel.receive("welcome")
        for _ in range(64):
            channel.send("begin", size=1, seed=0)
            channel.send("finished")
            channel.send("check", requests=0)
        channel.send("begin", size=1, seed=0)
        assert "more than 64 sizes" in cli.last_words(server)
