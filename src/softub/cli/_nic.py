"""`softub nic`."""

import json
from typing import Annotated

from typer import Argument, Option

from softub.cli._options import FabricOption, JsonOption, KeyOption, NameOption, NodeOption


def nic(
    addresses: Annotated[
        list[str], Argument(metavar="ADDRESS", help="As in 10.0.0.1/24 or fd00::1/64.")
    ],
    node: NodeOption = None,
    fabric: FabricOption = None,
    netns: Annotated[
        str | None,
        Option(metavar="NAME|PATH", help="The interface's network namespace.  [default: this one]"),
    ] = None,
    interface: Annotated[
        str | None, Option(metavar="NAME", help="The interface's name.  [default: ub0, ub1, ...]")
    ] = None,
    npi: Annotated[int, Option(metavar="N", help="Its network partition.")] = 1,
    low_privilege: Annotated[
        bool, Option("--low-privilege", help="Reach only NICs that do not have this option.")
    ] = False,
    gateway_for: Annotated[
        list[str] | None, Option(metavar="PREFIX", help="A prefix that lies behind it. Repeatable.")
    ] = None,
    service_level: Annotated[int, Option(metavar="N", help="The level at which it sends.")] = 0,
    name: NameOption = None,
    key: KeyOption = None,
    as_json: JsonOption = False,
) -> None:
    """Carry IPv4 and IPv6 over a managed fabric, until interrupted.

    It makes a TUN interface, so it needs root or CAP_NET_ADMIN, and --netns needs CAP_SYS_ADMIN.
    The fabric must be the same user's.
    """
    import softub.nic

    with softub.nic.open(
        addresses,
        node=node,
        fabric=fabric,
        name=name,
        interface=interface,
        netns=netns,
        npi=npi,
        low_privilege=low_privilege,
        gateway_for=gateway_for or (),
        service_level=service_level,
        key=key,
    ) as made:
        try:
            about = {"interface": made.interface, "addresses": made.addresses, "mtu": made.mtu}
            where = f" in {netns}" if netns else ""
            text = f"{made.interface} is up{where}: {' '.join(made.addresses)}, MTU {made.mtu}"
            print(json.dumps(about | {"npi": npi}) if as_json else f"{text}, NPI {npi}", flush=True)
            made.wait()
        finally:
            counters = made.counters()
            text = "  ".join(f"{what}={count:,}" for what, count in counters.items() if count)
            print(json.dumps({"counters": counters}) if as_json else text, flush=True)
