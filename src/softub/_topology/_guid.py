"""The GUIDs of a topology's nodes."""

from softub._topology._model import Topology

# No vendor has registered for softub, so its GUIDs begin with "SOFT" in ASCII.
_VENDOR_AND_DEVICE = 0x534F_4654
_VERSION = 1
_TYPES = {"host": 1, "switch": 3}


def guid_of(topology: Topology, index: int) -> int:
    kind = _TYPES[topology.nodes[index].kind]
    return _VENDOR_AND_DEVICE << 96 | _VERSION << 92 | kind << 88 | index + 1
