"""`softub perf`: how its two ends find each other."""

import dataclasses
import json
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

import softub
from softub._base import is_loopback, join_address, without_port
from softub._coord import Child, TcpConnection
from softub._core import Settings, host_of, listen_tcp, resolve_host
from softub.cli._deadlines import control_timeout
from softub.cli._failure import BadUsage, Failure
from softub.cli._perftest import _report, _server
from softub.cli._perftest._channel import PERF, Channel
from softub.cli._perftest._client import Client
from softub.cli._perftest._plan import Plan, Test

# Seconds: for the server to start listening, and for a connection to show that it is a client.
_SETUP_TIMEOUT = 5.0


def measure(
    plan: Plan,
    settings: Settings,
    server: str | None,
    port: int,
    peer_node: str | None,
    as_json: bool,
) -> None:
    with _open(settings) as (device, here):
        if server is None:
            peer = _own_peer(_peer_settings(device, settings, peer_node), device.timeout)
        else:
            peer = _connect(device, here, server, port)
        with peer as channel, channel.sharing_failures():
            client = Client(device, channel, plan)
            report = _report.Report(plan, client.remote.path, client.remote.reason, as_json)
            for size in plan.sizes:
                report.add(client.measure(size))
            report.finish(client.finish())


def listen(test: Test | None, settings: Settings, port: int, as_json: bool) -> None:
    with _open(settings) as (device, here), _accept(device, here, port) as (channel, request):
        with channel.sharing_failures():
            if test not in (None, request.test):
                raise Failure(
                    f"the server was started for {test}, and the client for {request.test}"
                )
            sizes = _server.serve(device, channel, request)
        if as_json:
            print(json.dumps({"test": request.test, "sizes": sizes, "verified": True}))
        else:
            print(f"Served {request.test} to {channel.peer}, which has the figures. Checks passed.")


@contextmanager
def _open(settings: Settings) -> Iterator[tuple[softub.Device, str]]:
    """Gives the device, and this host's address for set-up."""
    if not settings.managed_by:
        with settings.open() as device:
            yield device, host_of(device)
        return
    # A device on a managed fabric has no such address, so a flat one checks and resolves it.
    flat = Settings(address=settings.address, key=settings.key, trusted=settings.trusted, fabric="")
    with flat.open() as device:
        here = host_of(device)
    with dataclasses.replace(settings, address="").open() as device:
        yield device, here


def _peer_settings(device: softub.Device, settings: Settings, node: str | None) -> Settings:
    if not settings.managed_by:
        # The same address without its port, which this end's device holds.
        given = settings.address or os.environ.get("SOFTUB_ADDRESS", "")
        return dataclasses.replace(settings, address=without_port(given))
    from softub.fabric import connect

    with connect(settings.managed_by) as fabric:
        found = fabric.describe()
    ours = next(each for each in found["endpoints"] if each["eid"] == device.eid)
    hosts = [
        each["name"]
        for each in found["nodes"]
        if each["kind"] == "host" and each["reachable"] and each["part"] == found["part"]
    ]
    node = node or next((host for host in reversed(hosts) if host != ours["node"]), ours["node"])
    return dataclasses.replace(
        settings, address="", node=node, name="", partition=ours["partition"]
    )


@contextmanager
def _own_peer(settings: Settings, device_timeout: float) -> Iterator[Channel]:
    variables = os.environ | settings.variables()
    # In a group of its own it never sees Ctrl-C, so only this process reports that.
    with Child("the peer process", _server.__name__, env=variables, process_group=0) as child:
        child.timeout = control_timeout(device_timeout)
        yield Channel(child)


@contextmanager
def _connect(device: softub.Device, here: str, server: str, port: int) -> Iterator[Channel]:
    try:
        host = resolve_host(server)
    except (OSError, UnicodeError):
        raise BadUsage(
            f"-S takes an IP address or a known host, not {server!r}; a port goes in -P"
        ) from None
    if is_loopback(here) and not is_loopback(host):
        raise BadUsage(
            f"this end is on loopback, so it cannot reach {server}; "
            "add --address with this host's address, and --key or --trusted"
        )
    where = join_address(host, port)
    deadline = time.monotonic() + min(device.timeout, _SETUP_TIMEOUT)
    while True:
        try:
            connected = socket.create_connection((host, port), device.timeout, (here, 0))
            break
        except OSError as error:
            # A script starts both ends at once, and the server may be the slower.
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                raise Failure(
                    f"cannot connect to {where}: {error.strerror or error}; check that "
                    "`softub perf --listen` runs there, with that address and port"
                ) from None
            time.sleep(0.05)
    peer, timeout = f"the server at {where}", control_timeout(device.timeout)
    with TcpConnection(connected, PERF, peer, timeout=timeout) as connection:
        connection.authenticate(device._trust)
        yield Channel(connection)


@contextmanager
def _accept(
    device: softub.Device, host: str, port: int
) -> Iterator[tuple[Channel, _server.TestRequest]]:
    try:
        listener = listen_tcp(host, (port, port) if port else None)
    except softub.InvalidSetting as error:
        raise Failure(f"{str(error).partition('; ')[0]}; choose another port with -P") from None
    setup_timeout = min(device.timeout, _SETUP_TIMEOUT)
    with listener:
        where = join_address(host, listener.getsockname()[1])
        print(f"Waiting for a client on {where}", file=sys.stderr)
        while True:
            accepted, (client, *_) = listener.accept()
            peer, timeout = f"the client at {client}", control_timeout(device.timeout)
            with TcpConnection(accepted, PERF, peer, calling=False, timeout=timeout) as connection:
                channel = Channel(connection)
                try:
                    connection.authenticate(device._trust, setup_timeout)
                    with channel.sharing_failures():
                        hello = channel.receive("hello", timeout=setup_timeout)
                        request = _server.TestRequest.read(hello)
                except softub.Error as error:
                    # Only one client is served, and a port probe must not count as that one.
                    print(f"Still waiting: {error}", file=sys.stderr)
                    continue
                listener.close()
                yield channel, request
                return
