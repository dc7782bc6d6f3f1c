"""A node's configuration space. Reads come from the native node, and writes go to it."""

from softub._core import _native
from softub._management import UBFM_UPI, Block, Refusal, Status, images, tlvs, words
from softub._management import registers as reg
from softub._topology import ENTITY_BITS, Table, Topology, Ways, guid_of
from softub.fabric._node._blocks import Directory, Staged
from softub.fabric._node._entities import MAX_ENTITIES, Entities

_WORD = 0xFFFF_FFFF
_ROUTE_ENTRIES = 1 << 16
# Available, MTU up to 8192, route table, UPI, forwards, congestion control.
_FEATURES = 1 | 2 << 1 | 1 << 4 | 1 << 5 | 1 << 7 | 1 << 9
# The bits that each plain register keeps.
_WRITABLE = {
    **dict.fromkeys(range(reg.EID, reg.UBFM_EID + 4), _WORD),
    reg.UPI: UBFM_UPI,
    reg.UBFM_CNA: 0xFFFF,
}


class ConfigSpace:
    """Undefined locations read as 0 and ignore writes."""

    def __init__(
        self, network: _native.Network, topology: Topology, node: int, directory: Directory
    ) -> None:
        self._network = network
        self._node = node
        self.guid = guid = guid_of(topology, node)
        self.port_count = port_count = topology.nodes[node].ports
        self.mtu = mtu = topology.settings.mtu
        self.entities = Entities(network, node)
        self._table = Table({}, {}, None, {})
        self._entry_words = max(1, -(-port_count // 32))
        self._part = directory.part
        self._blocks = Staged(self._set_routes), Staged(self.entities.set_access), directory
        self._plain = {
            reg.VERSION: (reg.UBFM_CNA + 1) << 4 | 1,
            reg.COUNTS: (MAX_ENTITIES + 1) << 16 | port_count,
            reg.FEATURES: _FEATURES,
            **dict(words(reg.GUID, guid)),
            reg.MTU: tlvs.MTUS.index(mtu),
            reg.ROUTE_CAPACITY: 1 << 16 | _ROUTE_ENTRIES - 1,
            reg.EXACT_ROUTES_ON: 1,
        }

    def summary(self) -> tlvs.Summary:
        routes, access, directory = (block.checksum for block in self._blocks)
        checksums = routes, access, directory
        return tlvs.Summary(self._part, self.read(reg.UBFM_CNA), checksums, self.entities.bitmap)

    def port(self, number: int) -> tlvs.Port:
        state = self._network.port(self._node, number)
        # Sub-states go unreported.
        lmsm = next(name for name in tlvs.LMSM_STATES if state["lmsm"].startswith(name))
        far_port = state["neighbour_port"] if state["up"] else 0
        return tlvs.Port(number, state["up"], state["neighbour"], far_port, lmsm, state["dll"])

    def read(self, address: int, entity: int = 0) -> int:
        if entity:
            return self._entity_registers(entity).get(address, 0)
        if address in self._plain:
            return self._plain[address]
        number, offset = divmod(address - reg.PORTS, reg.PORT_STRIDE)
        if 0 <= number < self.port_count:
            port = self.port(number)
            registers = {reg.PORT_INDEX: number, reg.NEIGHBOUR_PORT: port.neighbour_port}
            return (registers | dict(words(reg.NEIGHBOUR_GUID, port.neighbour))).get(offset, 0)
        if place := self._route_entry(address):
            cna, word = place
            ways = self._table.default if cna is None else self._table.lookup(cna)
            return sum(
                1 << port % 32 for port in (ways.shortest if ways else ()) if port // 32 == word
            )
        vendor = {block.commit: self._blocks[block].checksum for block in Block}
        return (vendor | dict(words(reg.ENTITIES, self.entities.bitmap, 2))).get(address, 0)

    def write(self, address: int, value: int) -> None:
        """Only Entity 0 has registers that can be written."""
        if address in _WRITABLE:
            self._plain[address] = value & _WRITABLE[address]
        elif address == reg.CNA:
            self._set_cna(value & 0xFF_FFFF)
        elif place := self._route_entry(address):
            self._set_route(*place, value)
        for block in Block:
            if address == block.commit:
                self._blocks[block].commit(value)
        self._stage(address, value.to_bytes(4))

    def write_words(self, address: int, data: bytes) -> None:
        if len(data) % 4:
            raise Refusal(Status.BAD_LENGTH)
        if not self._stage(address, data):
            for at in range(0, len(data), 4):
                self.write(address + at // 4, int.from_bytes(data[at : at + 4]))

    def _stage(self, address: int, data: bytes) -> bool:
        for block in Block:
            if 0 <= address - block.image < images.MAX_IMAGE // 4:
                self._blocks[block].write(address - block.image, data)
                return True
        return False

    def _entity_registers(self, entity: int) -> dict[int, int]:
        if entity > MAX_ENTITIES:
            raise Refusal(Status.NO_SUCH_TARGET)
        registers = dict(words(reg.GUID, self.guid))
        if registration := self.entities.registered.get(entity):
            registers |= words(reg.EID, registration.eid)
            registers |= {reg.CNA: self.read(reg.CNA) | entity, reg.UPI: registration.upi}
        return registers

    def _set_cna(self, cna: int) -> None:
        if cna > 0xFFFF or cna & MAX_ENTITIES:
            raise Refusal(Status.BAD_PARAMETER)
        self._plain[reg.CNA] = cna
        self._network.set_cna(self._node, cna)

    def _set_routes(self, content: bytes) -> None:
        self._table = images.decode_routes(content, self.port_count)
        self._network.set_routes(self._node, self._table)

    def _route_entry(self, address: int) -> tuple[int | None, int] | None:
        """The DCNA, which is None for the default entry, and which word of its bitmap."""
        index, word = divmod(address - reg.ROUTE_ENTRIES, self._entry_words)
        if not 0 <= index <= _ROUTE_ENTRIES:
            return None
        return (index - 1 if index else None), word

    def _set_route(self, cna: int | None, word: int, bitmap: int) -> None:
        """The specification's registers hold the shortest ways, and take effect at once."""
        table = self._table
        node = 0 if cna is None else cna >> ENTITY_BITS << ENTITY_BITS
        before = (table.default if cna is None else table.exact.get(node)) or Ways(())
        ports = [port for port in before.shortest if port // 32 != word]
        ports += [32 * word + bit for bit in range(32) if bitmap >> bit & 1]
        ways = before._replace(shortest=tuple(sorted(ports))) if ports else None
        if cna is None:
            table = table._replace(default=ways)
        else:
            exact = {key: value for key, value in table.exact.items() if key != node}
            table = table._replace(exact=exact | ({node: ways} if ways else {}))
        self._blocks[Block.ROUTES].install(images.encode_routes(table))
