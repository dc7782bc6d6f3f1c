"""What the UBFM does for each request of _requests.py."""

from collections.abc import Callable
from ipaddress import IPv6Address

from softub._base import (
    AccessDenied,
    Closed,
    InvalidSetting,
    LimitReached,
    PathUnavailable,
    checked_name,
    checked_patterns,
    eid_text,
    matches,
)
from softub._core import Ticket
from softub._management import Status, Vendor, ip
from softub._management import messages as msg
from softub.fabric._node._entities import MAX_ENTITIES, MAX_TICKETS, padded, unpadded
from softub.fabric._requests import Reply, Request
from softub.fabric._ubfm._domain import Domain
from softub.fabric._ubfm._exchange import Job
from softub.fabric._ubfm._state import AccessList, Endpoint


class OutOfReach(PathUnavailable):
    """The request needs a node that the last survey did not find."""


def serve(domain: Domain, request: Request) -> Job[Reply]:
    """A job that was cut short can be run again."""
    operation = request.get("op")
    if not isinstance(operation, str) or operation not in _OPERATIONS:
        raise InvalidSetting(f"the fabric's manager has no operation {operation!r}; upgrade it")
    return _OPERATIONS[operation](domain, request)


def _attach(domain: Domain, request: Request) -> Job[Reply]:
    state = domain.state
    name, wanted, entity = request.get("name"), request.get("partition"), request.get("entity")
    name = None if name is None else checked_name("an endpoint's name", name)
    wanted = None if wanted is None else checked_name("a partition's name", wanted)
    partition = domain.policy.partition(name, wanted)
    prefixes = ip.checked_prefixes(request.get("ip", []))
    npi = ip.checked_npi(request.get("npi")) if prefixes else 0
    if not isinstance(entity, int) or not 1 <= entity <= MAX_ENTITIES:
        raise InvalidSetting(f"open: an Entity is from 1 to {MAX_ENTITIES}, got {entity!r}")
    node = next((g for g in domain.nodes if domain.policy.name(g) == request.get("node")), None)
    if node is None:
        raise _out_of_reach(domain, "open", str(request.get("node")))

    for former in state.attached():
        if (former.node, former.entity) == (node, entity):
            state.detach(former)
    rivals = yield from _lost_holders(domain, prefixes)
    if name and (holder := state.named(name)) and holder.node:
        # It may have closed, with its report still in flight.
        yield from domain.read_entities([holder.node])
        if holder.node in domain.nodes:
            raise InvalidSetting(
                f"open of {name!r}: that name is in use on {domain.policy.name(holder.node)}; "
                "close that device first, or choose another name"
            )
        if holder.node:
            state.detach(holder)
    for rival in rivals:
        if rival.node:
            state.detach(rival)
    endpoint = state.attach(name, partition, node, entity, prefixes, npi)
    # Its access list is in force, and its peers can find it, before it can send or receive.
    yield from domain.reconcile()
    yield from domain.register(endpoint)
    return {"eid": eid_text(endpoint.eid), "cna": domain.cna(endpoint), "partition": partition}


def _lost_holders(domain: Domain, prefixes: list[str]) -> Job[list[Endpoint]]:
    """The unreachable NICs that hold any of `prefixes`. It raises if a reachable one does."""
    holders = [e for e in domain.state.attached() if not set(e.ip).isdisjoint(prefixes)]
    if holders:
        yield from domain.read_entities(sorted({holder.node for holder in holders}))
    for holder in holders:
        if holder.node in domain.nodes:
            taken = next(prefix for prefix in prefixes if prefix in holder.ip)
            raise InvalidSetting(
                f"{ip.shown(taken)} is in use on {domain.policy.name(holder.node)}; "
                "stop that NIC first, or choose another address"
            )
    return holders


def _allow(domain: Domain, request: Request) -> Job[Reply]:
    name = checked_name("an endpoint's name", request.get("name"))
    patterns = request.get("patterns")
    patterns = None if patterns is None else checked_patterns(patterns)
    domain.state.allow(name, AccessList(patterns, domain.policy.allowed(name)))
    yield from domain.reconcile()
    return {}


def _publish(domain: Domain, request: Request) -> Job[Reply]:
    publisher, label = _asker(domain, request)
    to = checked_patterns(request.get("to"))
    text = str(request.get("ticket"))
    if (spare := _spare_slot(request)) is not None:
        _check_reach(domain, "publish", publisher)
        text = unpadded((yield from _slot(domain, Vendor.FETCH_TICKET, publisher, spare)))
    ticket = padded(Ticket.parse(text))
    holder = yield from _publisher_of(domain, label, publisher)
    if holder and holder is not publisher and holder.node not in domain.nodes:
        # As with a name, a holder that is out of reach may never return.
        del holder.labels[label]
        domain.state.save(holder)
    elif holder not in (None, publisher):
        raise AccessDenied(
            f"publish of {label!r}: another endpoint in this partition has published under that "
            "label; choose another"
        )
    used = {slot for other, (slot, _) in publisher.labels.items() if other != label}
    slot = next((slot for slot in range(MAX_TICKETS) if slot not in used), None)
    if slot is None:
        raise LimitReached(
            f"publish of {label!r}: this endpoint has {MAX_TICKETS} labels; withdraw one"
        )
    _check_reach(domain, "publish", publisher)
    # Should this be cut short, the new ticket must not go out under the old one's policy.
    if publisher.labels.pop(label, None):
        domain.state.save(publisher)
    yield from _slot(domain, Vendor.HOLD_TICKET, publisher, slot, ticket)
    publisher.labels[label] = slot, to
    domain.state.save(publisher)
    return {}


def _withdraw(domain: Domain, request: Request) -> Job[Reply]:
    publisher, label = _asker(domain, request)
    if entry := publisher.labels.pop(label, None):
        domain.state.save(publisher)
        if publisher.node in domain.nodes:
            yield from _slot(domain, Vendor.HOLD_TICKET, publisher, entry[0])
    return {}


def _fetch(domain: Domain, request: Request) -> Job[Reply]:
    user, label = _asker(domain, request)
    publisher = yield from _publisher_of(domain, label, user)
    if publisher is not None:
        slot, to = publisher.labels[label]
        allowed = domain.allowed(publisher)
        if matches(user.name, to) and (allowed is None or matches(user.name, allowed)):
            _check_reach(domain, "fetch", publisher)
            if ticket := (yield from _slot(domain, Vendor.FETCH_TICKET, publisher, slot)):
                if (spare := _spare_slot(request)) is None:
                    return {"ticket": unpadded(ticket)}
                _check_reach(domain, "fetch", user)
                yield from _slot(domain, Vendor.HOLD_TICKET, user, spare, ticket)
                return {}
    # The answer does not give away whether the label exists.
    raise AccessDenied(
        f"fetch of {label!r}: no ticket is published under that label for "
        f"{repr(user.name) if user.name else 'unnamed endpoints'} in partition {user.partition!r}; "
        "ask its Home to publish one"
    )


def _settle(domain: Domain, request: Request) -> Job[Reply]:
    yield from domain.reconcile()
    return {}


def _asker(domain: Domain, request: Request) -> tuple[Endpoint, str]:
    label = checked_name("a label", request.get("label"))
    try:
        endpoint = domain.state.endpoints.get(int(IPv6Address(str(request.get("eid")))))
    except ValueError:
        endpoint = None
    if endpoint is None or not endpoint.node:
        raise Closed(
            f"{request['op']} of {label!r}: the device is not attached to this fabric; "
            "use an open device from the fabric's open()"
        )
    return endpoint, label


def _spare_slot(request: Request) -> int | None:
    slot = request.get("slot")
    if slot is None or (isinstance(slot, int) and MAX_TICKETS <= slot < 1 << 32):
        return slot
    raise InvalidSetting(f"a spare slot is from {MAX_TICKETS} to 2**32 - 1, got {slot!r:.40}")


def _publisher_of(domain: Domain, label: str, asker: Endpoint) -> Job[Endpoint | None]:
    for endpoint in domain.state.attached():
        if endpoint.partition == asker.partition and label in endpoint.labels:
            if endpoint is not asker:
                # Its labels went with it, if it has just closed.
                yield from domain.read_entities([endpoint.node])
            if not asker.node:
                raise Closed(f"the device that asked about {label!r} has been closed")
            return endpoint if endpoint.node else None
    return None


def _slot(
    domain: Domain, operation: Vendor, endpoint: Endpoint, slot: int, data: bytes = b""
) -> Job[bytes]:
    request = endpoint.node, msg.vendor(operation, endpoint.entity, slot, data)
    (answer,) = yield from domain.configure([request], [Status.NO_SUCH_OBJECT])
    if answer.status != Status.SUCCESS and data:
        raise Closed("the device was closed while its ticket was on the way")
    return answer.body[msg.VENDOR.size :]


def _check_reach(domain: Domain, operation: str, endpoint: Endpoint) -> None:
    if endpoint.node not in domain.nodes:
        raise _out_of_reach(domain, operation, domain.policy.name(endpoint.node))


def _out_of_reach(domain: Domain, operation: str, node: str) -> OutOfReach:
    return OutOfReach(
        f"{operation}: no working link leads to {node} from the fabric's manager on "
        f"{domain.policy.name(domain.root)}; restore one with link_up(), plug() or "
        "`softub fabric link`"
    )


_OPERATIONS: dict[str, Callable[[Domain, Request], Job[Reply]]] = {
    "attach": _attach,
    "allow": _allow,
    "publish": _publish,
    "withdraw": _withdraw,
    "fetch": _fetch,
    "settle": _settle,
}
