"""Asynchronous events: what a device reports that belongs to no request."""

from dataclasses import dataclass

from softub._base import headers, public

TYPES = headers.event_names()


@public("softub")
@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a device or one of its queues. Get them from `Device.events`."""

    type: str
    """URMA's name for it, such as "port_down" or "jfr_limit"."""
    id: int | None = None
    """That of the Jetty, receive queue or group that it is about."""
