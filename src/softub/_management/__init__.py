"""The formats of the messages between the fabric manager (UBFM) and the nodes."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._management import _images as images
    from softub._management import _ip as ip
    from softub._management import _messages as messages
    from softub._management import _packets as packets
    from softub._management import _registers as registers
    from softub._management import _tlvs as tlvs
    from softub._management._images import Block
    from softub._management._ip import LOW_PRIVILEGE, checked_prefixes, shown
    from softub._management._messages import QUERY, Command, Kind, Pdu, Vendor, is_report
    from softub._management._packets import (
        SHORT_EID,
        UBFM_UPI,
        Config,
        Malformed,
        Refusal,
        Scan,
        Status,
    )
    from softub._management._registers import words
else:
    __getattr__, __dir__ = lazy_exports(__name__)
