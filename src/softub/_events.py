"""Asynchronous events: what a device reports that belongs to no request."""

from dataclasses import dataclass

# By EventType in native/device/events.hpp, as injection rules spell them.
TYPES = (
    "jfc_err",
    "jfs_err",
    "jfr_err",
    "jfr_limit",
    "jetty_err",
    "jetty_limit",
    "jetty_grp_err",
    "port_active",
    "port_down",
    "dev_fatal",
    "eid_change",
    "elr_err",
    "elr_done",
)


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a device or one of its queues. Get them from `Device.events`."""

    type: str
    """URMA's name for it, such as "port_down" or "jfr_limit"."""
    id: int | None = None
    """That of the Jetty, receive queue or group that it is about."""
