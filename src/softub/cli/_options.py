"""The options that several commands share."""

from enum import StrEnum
from typing import Annotated

from typer import Option


class Path(StrEnum):
    auto = "auto"
    direct = "direct"
    wire = "wire"


class Cipher(StrEnum):
    aes = "aes-256-gcm"
    sm4 = "sm4-gcm"


JsonOption = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
PathOption = Annotated[Path | None, Option(help="The path to insist on.  [default: auto]")]
AddressOption = Annotated[
    str | None,
    Option(metavar="HOST[:PORT]", help="The device's IPv4 address.  [default: loopback]"),
]
KeyOption = Annotated[
    str | None, Option("--key", metavar="FILE", help="The fabric key, from `softub keygen`.")
]
TrustedOption = Annotated[
    bool | None,
    Option("--trusted", help="Go beyond loopback with no key: others can read and forge packets."),
]
FaultsOption = Annotated[
    str | None, Option(metavar="SPEC", help="Faults on the wire, as in loss=0.01,seed=1.")
]
TimeoutOption = Annotated[
    float | None,
    Option(metavar="SECONDS", help="The silence after which a peer is lost.  [default: 5]"),
]
DevicesOption = Annotated[
    str | None,
    Option(metavar="NAMES", help="The devices to list, with commas between.  [default: udma0]"),
]
FabricOption = Annotated[
    str | None,
    Option(metavar="NAME", help="A managed fabric on this host.  [default with --node: default]"),
]
NodeOption = Annotated[str | None, Option(metavar="HOST", help="The fabric's host to open it on.")]
NameOption = Annotated[
    str | None, Option("--name", metavar="NAME", help="The name by which it keeps its EID there.")
]
PartitionOption = Annotated[
    str | None, Option(metavar="NAME", help="Its partition there.  [default: default]")
]
