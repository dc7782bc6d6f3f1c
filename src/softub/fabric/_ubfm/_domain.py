"""The nodes that a UBFM manages, and the jobs that bring them in line with its state."""

from collections.abc import Container, Iterable, Mapping, Sequence

from softub._base import matches
from softub._management import SHORT_EID, UBFM_UPI, Block, Command, Config, Pdu, Status, images, ip
from softub._management import messages as msg
from softub._management import registers as reg
from softub._topology import Table, Wiring, compute_routes
from softub.fabric._ubfm._discovery import Cable, NodeInfo, Survey
from softub.fabric._ubfm._exchange import Job, Message
from softub.fabric._ubfm._policy import Policy
from softub.fabric._ubfm._state import Endpoint, State


class Unconfigured(Exception):
    """A node gave no answer, or refused. What the UBFM knows of it may be out of date."""


class Domain:
    def __init__(self, policy: Policy, state: State) -> None:
        self.policy = policy
        self.state = state
        # The nodes in reach, nearest first, and the links that work.
        self.nodes: dict[int, NodeInfo] = {}
        self.cables: list[Cable] = []
        self.tables: dict[int, Table] = {}
        # All that have been seen, in reach or not: whether each node is a switch, and the links.
        self.kinds: dict[int, bool] = {}
        self.seen_cables: set[Cable] = set()
        self._claimed: set[int] = set()
        self._wiring: Wiring | None = None
        self._routes: dict[int, bytes] = {}

    @property
    def root(self) -> int:
        """The GUID of the UBFM's own node."""
        return next(iter(self.nodes))

    def allowed(self, endpoint: Endpoint) -> Sequence[str] | None:
        name = endpoint.name or ""
        own, ruled = self.state.allowed.get(name), self.policy.allowed(name)
        # A list that was set while the topology said something else has been overruled.
        return own.patterns if own and own.replaces == ruled else ruled

    def adopt(self, survey: Survey) -> Job[None]:
        """Give the nodes their addresses and routes, and then make them report to this UBFM."""
        self.state.number_nodes(survey.nodes)
        self.nodes, self.cables = survey.nodes, survey.cables
        self.kinds |= {guid: node.is_switch for guid, node in self.nodes.items()}
        self.seen_cables.update(self.cables)
        for guid, node in self.nodes.items():
            self._note_entities(guid, node.entities)
        # Stored state may be that of an earlier topology, with hosts that will never return.
        for endpoint in self.state.attached():
            if endpoint.node not in self.kinds and endpoint.node not in self.policy.names:
                self.state.detach(endpoint)
        self._compute_routes()

        # The UBFM's CNA is written last, so a node that has restarted is found to lack it.
        ubfm = self.state.cna(self.root)
        new = [g for g, node in self.nodes.items() if node.ubfm != ubfm or g not in self._claimed]
        yield from self._set_cnas(new)
        yield from self._install(Block.ROUTES, self._routes)
        eids = {guid: self.state.eid(guid).to_bytes(16) for guid in (self.root, *new)}
        yield from self.configure(
            (guid, pdu)
            for guid in new
            for pdu in (
                *msg.write_words(reg.EID, eids[guid] + eids[self.root]),
                msg.write(reg.UPI, UBFM_UPI),
            )
        )
        yield from self.configure((guid, msg.write(reg.UBFM_CNA, ubfm)) for guid in new)
        self._claimed.update(new)

    def read_entities(self, guids: Iterable[int]) -> Job[None]:
        """Find out which endpoints are still on these nodes."""
        reachable = [guid for guid in guids if guid in self.nodes]
        words = yield from self._read((g, reg.ENTITIES + n, 0) for g in reachable for n in (0, 1))
        for guid, high, low in zip(reachable, words[::2], words[1::2], strict=True):
            self._note_entities(guid, high << 32 | low)

    def reconcile(self) -> Job[None]:
        """Make Entities, access lists and directories agree with the state."""
        attached = self.state.attached()
        yield from self._deregister_strays(attached)
        yield from self._install(Block.ACCESS, self._access_lists(attached))
        directory = self._directory(attached)
        nearest: dict[int, int] = {}
        for guid, node in self.nodes.items():
            nearest.setdefault(node.part, guid)
        yield from self._install(Block.DIRECTORY, dict.fromkeys(nearest.values(), directory))

    def checksums(self) -> dict[str, dict[str, int]]:
        """The checksums of the tables that each reachable node should hold, by its name."""
        attached = self.state.attached()
        access, directory = self._access_lists(attached), self._directory(attached)
        return {
            self.policy.name(guid): {
                "routes": images.checksum(self._routes.get(guid, b"")),
                "access": images.checksum(access[guid]),
                "directory": images.checksum(directory),
            }
            for guid in self.nodes
        }

    def register(self, endpoint: Endpoint) -> Job[None]:
        upi = self.state.upis[endpoint.partition]
        pdu = msg.register(endpoint.entity, endpoint.eid, upi, endpoint.node, self.cna(endpoint))
        yield from self.configure([(endpoint.node, pdu)])
        self.nodes[endpoint.node].entities |= 1 << endpoint.entity

    def cna(self, endpoint: Endpoint) -> int:
        return self.state.cna(endpoint.node) | endpoint.entity

    def configure(
        self, requests: Iterable[tuple[int, Pdu]], tolerated: Container[int] = ()
    ) -> Job[list[Message]]:
        """Send configuration messages by the installed routes."""
        state = self.state
        source, source_eid = state.cna(self.root), state.eid(self.root) & SHORT_EID
        batch = [
            (guid, Config(*pdu, source, state.cna(guid), source_eid, state.eid(guid) & SHORT_EID))
            for guid, pdu in requests
        ]
        return self._send(batch, tolerated)

    def _carry(self, requests: Iterable[tuple[int, Pdu]]) -> Job[list[Message]]:
        """Send configuration messages by source route."""
        return self._send(
            [(g, self.nodes[g].route.scan(Command.CARRY, msg.QUERY, *pdu)) for g, pdu in requests]
        )

    def _send(
        self, batch: Sequence[tuple[int, Message]], tolerated: Container[int] = ()
    ) -> Job[list[Message]]:
        responses = yield [request for _, request in batch]
        answers = []
        for (guid, _), response in zip(batch, responses, strict=True):
            name = self.policy.name(guid)
            if response is None:
                raise Unconfigured(f"{name} does not answer its manager")
            if response.status != Status.SUCCESS and response.status not in tolerated:
                raise Unconfigured(f"{name} refused its manager with status {response.status:#04x}")
            answers.append(response)
        return answers

    def _read(self, places: Iterable[tuple[int, int, int]]) -> Job[list[int]]:
        """Each place is a node, a word address and an Entity."""
        answers = yield from self.configure((guid, msg.read(*place)) for guid, *place in places)
        return [int.from_bytes(answer.body[:4]) for answer in answers]

    def _set_cnas(self, guids: Iterable[int]) -> Job[None]:
        routes = [self.nodes[guid].route for guid in guids]
        ask = msg.GET_CNA.pack(0)
        answers = yield from self._send(
            [(route.guid, route.scan(Command.GET_CNA, msg.PRIMARY, body=ask)) for route in routes]
        )
        batch = []
        for route, answer in zip(routes, answers, strict=True):
            cna = self.state.cna(route.guid)
            if int.from_bytes(answer.body) & 0xFF_FFFF != cna:
                body = msg.SET_CNA.pack(0, cna)
                batch.append((route.guid, route.scan(Command.SET_CNA, msg.PRIMARY, body=body)))
        yield from self._send(batch)

    def _compute_routes(self) -> None:
        guids = sorted(self.nodes, key=self.state.cna)
        index = {guid: n for n, guid in enumerate(guids)}
        wiring = Wiring(
            [self.state.addresses[guid].number for guid in guids],
            [self.nodes[guid].is_switch for guid in guids],
            [(index[a], a_port, index[b], b_port) for a, a_port, b, b_port in self.cables],
        )
        if wiring != self._wiring:
            tables = compute_routes(wiring, self.policy.settings)
            self.tables = dict(zip(guids, tables, strict=True))
            self._routes = {guid: images.encode_routes(self.tables[guid]) for guid in guids}
            self._wiring = wiring

    def _install(self, block: Block, contents: Mapping[int, bytes]) -> Job[None]:
        """Stage it on each node that has something else, then commit it, nearest first."""
        checksums = {
            guid: images.checksum(contents[guid]) for guid in self.nodes if guid in contents
        }
        stale = [
            g for g, checksum in checksums.items() if self.nodes[g].checksums[block] != checksum
        ]
        # Routes cannot be relied on to carry their own replacement, or the answer to it.
        send = self._carry if block == Block.ROUTES else self.configure
        yield from send(
            (guid, pdu)
            for guid in stale
            for pdu in msg.write_words(block.image, images.image_of(contents[guid]))
        )
        yield from send((guid, msg.write(block.commit, checksums[guid])) for guid in stale)
        for guid in stale:
            self.nodes[guid].checksums[block] = checksums[guid]

    def _note_entities(self, guid: int, bitmap: int) -> None:
        self.nodes[guid].entities = bitmap
        for endpoint in [e for e in self.state.endpoints.values() if e.node == guid]:
            if not bitmap >> endpoint.entity & 1:
                self.state.detach(endpoint)

    def _deregister_strays(self, attached: Iterable[Endpoint]) -> Job[None]:
        """A name that moved while its node was out of reach leaves an Entity behind."""
        bitmaps = {guid: node.entities for guid, node in self.nodes.items()}
        for endpoint in attached:
            if endpoint.node in bitmaps:
                bitmaps[endpoint.node] &= ~(1 << endpoint.entity)
        for guid, bitmap in bitmaps.items():
            for entity in (n for n in range(bitmap.bit_length()) if bitmap >> n & 1):
                words = yield from self._read((guid, reg.EID + n, entity) for n in range(4))
                eid = int.from_bytes(b"".join(word.to_bytes(4) for word in words))
                yield from self.configure([(guid, msg.deregister(eid))], [Status.NO_SUCH_OBJECT])
                self.nodes[guid].entities &= ~(1 << entity)

    def _directory(self, attached: Sequence[Endpoint]) -> bytes:
        eids = {e.eid: (self.cna(e), self.state.upis[e.partition]) for e in attached}
        routes = (ip.route_to(prefix, self.cna(e), e.npi) for e in attached for prefix in e.ip)
        return images.encode_directory(eids) + images.encode_ip_routes(routes)

    def _access_lists(self, attached: Sequence[Endpoint]) -> dict[int, bytes]:
        lists: dict[int, dict[int, list[int]]] = {guid: {} for guid in self.nodes}
        resolved: dict[tuple[str, ...], list[int]] = {}
        for endpoint in attached:
            patterns = self.allowed(endpoint)
            if patterns is None or endpoint.node not in lists:
                continue
            key = endpoint.partition, *patterns
            if key not in resolved:
                peers = (e for e in attached if e.partition == endpoint.partition)
                resolved[key] = sorted(e.eid for e in peers if matches(e.name, patterns))
            lists[endpoint.node][endpoint.entity] = resolved[key]
        return {guid: images.encode_access(of_node) for guid, of_node in lists.items()}
