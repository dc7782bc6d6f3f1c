"""The device, and all that is made from one: segments, Jetties, queues, tickets and windows."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._core import _control as control
    from softub._core import _opcodes as opcodes
    from softub._core import _reductions as reductions
    from softub._core._accelerator import (
        HOST,
        AcceleratorBuffer,
        accelerator_memory,
        accelerator_number,
        current_stream,
        wait_for_stream,
    )
    from softub._core._buffers import Data, check_tensor, dlpack_array, is_wrapper, unwrapped
    from softub._core._clock import VirtualClock
    from softub._core._completion import Completion
    from softub._core._completion_queue import CompletionQueue
    from softub._core._control import is_stopped
    from softub._core._device import Device, Jetty, RemoteSegment, as_text, open, parse_ticket
    from softub._core._events import Event
    from softub._core._executor import (
        Failure,
        Pieces,
        Step,
        execute,
        plan_of,
        refuse_overlap,
        take_error,
    )
    from softub._core._group import JettyGroup
    from softub._core._injection import checked_rules, inject_into
    from softub._core._jetty import MAX_SEND
    from softub._core._key import (
        ANOTHER_KEY,
        KEY_MISMATCHES,
        NEEDS_KEY,
        NO_KEY,
        Key,
        KeyFile,
        is_trusted,
        path_text,
    )
    from softub._core._keygen import create_key
    from softub._core._libraries import PREFIX, build_environment, program_environment
    from softub._core._native import (
        AddressRanges,
        Buffer,
        CollectiveCall,
        Communicator,
        Forwarding,
        Hold,
        Owner,
        PageCounts,
        PairRequest,
        Plan,
        Program,
        RangeServer,
        RankPairs,
        StoreBatch,
        StoreSession,
        StoreShard,
        copy_many,
        dedicate_process,
        default_timeout,
        inbox_size,
        is_on_this_host,
        memfd_create,
        pidfd_open,
    )
    from softub._core._network import (
        UNROUTABLE,
        Ports,
        eid_address,
        eid_host,
        family_of,
        is_ipv6,
        listen_tcp,
        locate,
        locator_of,
        resolve_host,
        source_toward,
    )
    from softub._core._opcodes import Atomic, checked_range, choose, encode_atomic
    from softub._core._pointer import AddressSpace, Pointer, describe_range
    from softub._core._receive_queue import ReceiveQueue
    from softub._core._reductions import Reduction
    from softub._core._remote import RemoteJetty
    from softub._core._segment import Segment
    from softub._core._settings import LOOPBACK, Settings, host_of
    from softub._core._ticket import Ticket, access_of, rights_of
    from softub._core._trust import OtherUser, Trust, owner_error
    from softub._core._waiting import (
        DEFAULT_WAIT,
        Wait,
        checked_timeout,
        deadline_after,
        seconds_of,
    )
    from softub._core._window._claim import Claim, ThreadClaim
    from softub._core._window._claim_queue import ClaimQueue, Range
    from softub._core._window._following import Follower, MoveSignal
    from softub._core._window._holds import Holder
    from softub._core._window._opening import Extent
    from softub._core._window._ownership import Ownership, SharedWindow
    from softub._core._window._poison import has_stores, poison, poisoned
    from softub._core._window._table import HEADER, Memory, Place, Table
    from softub._core._window._uncached import Uncached
    from softub._core._window._window import Window
else:
    __getattr__, __dir__ = lazy_exports(__name__)
