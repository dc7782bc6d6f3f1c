"""Reading an ns-3-UB case folder."""

import os
from collections.abc import Mapping
from pathlib import Path

from softub._base import InvalidScenario
from softub._topology import Topology
from softub.sim._ns3ub._channels import ChannelChooser, read_channels
from softub.sim._ns3ub._keys import Attributes
from softub.sim._ns3ub._network import Network, read_faults, warn_of_packet_rules
from softub.sim._ns3ub._routes import RoutingRows
from softub.sim._ns3ub._settings import model_of, not_modelled, settings_of
from softub.sim._ns3ub._traffic import MEMORY_OPERATIONS, read_traffic
from softub.sim._scenario import Scenario

REQUIRED = (
    "network_attribute.txt",
    "node.csv",
    "topology.csv",
    "routing_table.csv",
    "traffic.csv",
)
OPTIONAL = ("transport_channel.csv", "fault.csv", "retrans_fault.csv")


def load_case(
    folder: str | os.PathLike[str], *, seed: int = 0, attributes: Mapping[str, object] | None = None
) -> Scenario:
    """`seed` picks a task's channel where it has several and may use only one.

    `attributes` replace those of network_attribute.txt.
    """
    case = Path(folder)
    warnings: list[str] = []
    present = _files(case, warnings)
    given = Attributes(case / "network_attribute.txt", attributes or {}, warnings)
    warnings += not_modelled(given)
    network = Network(case, warnings)
    routing = RoutingRows(case / "routing_table.csv", network, warnings)

    listed = {}
    if "transport_channel.csv" in present:
        listed = read_channels(case / "transport_channel.csv", network, warnings)
    chooser = ChannelChooser(listed, routing, given, seed)
    priorities = min(given["UB_VL_NUM"], given["UB_PRIORITY_NUM"])
    tasks = read_traffic(case / "traffic.csv", network, routing, chooser, priorities, warnings)

    faults = []
    if given["UB_FAULT_ENABLE"] and "fault.csv" in present:
        faults = list(read_faults(case / "fault.csv", network, warnings))
    if "retrans_fault.csv" in present:
        warn_of_packet_rules(case / "retrans_fault.csv", warnings)

    name = Path(os.path.abspath(case)).name
    return Scenario(
        name=name,
        topology=Topology(
            name=name,
            nodes=tuple(network.nodes),
            links=tuple(network.links),
            settings=settings_of(given),
        ),
        tasks=tasks,
        faults=faults,
        model=model_of(given),
        routes=routing.routes(by_port=any(task.op in MEMORY_OPERATIONS for task in tasks)),
        channels=chooser.groups,
        allocation_times=network.allocation_times,
        seed=seed,
        numbered=True,
        warnings=warnings,
    )


def _files(case: Path, warnings: list[str]) -> list[str]:
    try:
        present = sorted(os.listdir(case))
    except OSError as error:
        raise InvalidScenario(f"{case}: {error.strerror}") from None
    # Windows ignores the case of a name, and hides a second extension.
    misnamed = {
        name: f"{other!r} is not read; rename it to {name}"
        for name in REQUIRED + OPTIONAL
        for other in present
        if name not in present and other.lower().split(".")[0] == name.split(".")[0]
    }
    if missing := [name for name in REQUIRED if name not in present]:
        hints = "".join(f"; {misnamed[name]}" for name in missing if name in misnamed)
        raise InvalidScenario(f"{case}: an ns-3-UB case needs {', '.join(missing)}{hints}")
    warnings += misnamed.values()
    return present
