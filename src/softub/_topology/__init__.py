"""What a fabric is made of: its model, settings, files, routes and presets. It has no device."""

from typing import TYPE_CHECKING

from softub._base import lazy_exports

if TYPE_CHECKING:
    from softub._topology import _eid_room as eid_room
    from softub._topology._link_budget import LinkBudget, plan_link
    from softub._topology._link_sizes import ANSWER, DATA_HEADERS, MAX_CREDIT, on_link
    from softub._topology._loading._assembly import assemble_topology, check_credit
    from softub._topology._loading._load import load_topology, read_toml
    from softub._topology._loading._mistakes import Mistake, unknown, validated
    from softub._topology._loading._schema import File, SettingsSection
    from softub._topology._loading._shapes import SHAPES, Grid, Mesh, Torus
    from softub._topology._loading._values import ErrorRate, Rate, Section, amount, whole
    from softub._topology._model import (
        MAX_ENDPOINTS,
        MAX_LINKS,
        MAX_NODES,
        MAX_PORTS,
        EidPlan,
        EndpointRule,
        Link,
        Node,
        Topology,
        guid_of,
        neighbours_of,
    )
    from softub._topology._presets import PRESETS, preset
    from softub._topology._presets._parts import Layout
    from softub._topology._routes._routing import compute_routes
    from softub._topology._settings import VIRTUAL_LANES, Settings
    from softub._topology._tables import ENTITY_BITS, Routes, Table, Ways, Wiring, cna_of
else:
    __getattr__, __dir__ = lazy_exports(__name__)
