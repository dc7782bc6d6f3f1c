"""What a simulation may model otherwise than a softub fabric does. Times are picoseconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class FrameSizes(NamedTuple):
    """What headers add to a payload on the wire, with no rounding to flits."""

    data: int = 78
    taack: int = 79
    tpack: int = 62
    memory_request: int = 28
    memory_response: int = 16
    # What a load request carries beside its headers.
    load_payload: int = 64


class Credits(NamedTuple):
    """Credit in cells, in place of what `buffer` and `credit_share` give."""

    cell_size: int = 160
    initial: int = 6553
    # With shared credits, the pool beside each lane's own.
    shared: int = 4096
    data_grain: int = 4
    control_grain: int = 32
    threshold: int = 1024


@dataclass(frozen=True, kw_only=True)
class Model:
    """The defaults are a softub fabric's."""

    # None is the real encoding, in whole flits.
    frame_sizes: FrameSizes | None = None
    credits: Credits | None = None
    # PFC in place of the topology's flow control: the bytes held at which a lane is paused, and
    # those at which it resumes.
    pfc: tuple[int, int] | None = None
    interframe_gap: int = 0
    # Who takes turns within a virtual lane.
    turns: Literal["source", "port"] = "source"
    # For DWRR, in bytes by service level, in place of the topology's weights.
    quanta: tuple[int, ...] | None = None
    # "murmur3" also sprays by a counter of the sender's, and applies `adaptive` to every packet.
    hash: Literal["softub", "murmur3"] = "softub"
    # Whether URMA data, and loads and stores, are sprayed. None follows the topology's balancing
    # for URMA, and sprays no load or store.
    spray: bool | None = None
    memory_spray: bool = False
    memory_detours: bool = False

    # Every packet gets a TPACK of its own if this is 1.
    ack_every: int = 16
    # The segments that a channel takes before it has sent the first. With more than 1, responses
    # wait their turn behind requests.
    segments_held: int = 1
    # The packets in flight on a channel, in place of a window that reacts to loss.
    max_in_flight: int | None = None
    retransmission: Literal["selective", "go_back_n", "none"] = "selective"
    fast_retransmit: bool = True
    # The least wait for an ack. None suits the link's rate.
    retransmit_after: int | None = None
    # Whether a write's last segment waits for the others, where there are several channels.
    last_byte_last: bool = True
    aggregate_taacks: bool = True

    # Each of a node's two threads moves half of a load or store, in requests of this size.
    store_size: int = 512
    load_size: int = 512
    stores_outstanding: int = 64
    loads_outstanding: int = 64


NS3_UB = Model(
    frame_sizes=FrameSizes(),
    credits=Credits(),
    turns="port",
    quanta=(1500,) * 16,
    hash="murmur3",
    spray=False,
    ack_every=1,
    segments_held=2,
    max_in_flight=1000,
    retransmission="none",
    fast_retransmit=False,
    last_byte_last=False,
    aggregate_taacks=False,
)

PROFILES = {"softub": Model(), "ns-3-ub": NS3_UB}
