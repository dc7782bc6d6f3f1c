import pytest

from softub._topology._routes._deadlock import UnsafeRoutes, check
from softub._topology._settings import Settings
from softub._topology._tables import Table, Ways, Wiring, cna_of

ONWARD, BACK = (0,), (1,)


def ring(size):
    return Wiring(
        range(1, size + 1), [False] * size, [(n, 0, (n + 1) % size, 1) for n in range(size)]
    )


def tables(size, ways, stepping=()):
    """`ways` is given how many hops onward the destination is."""
    return [
        Table(
            {},
            {cna_of((node + hops) % size + 1): ways(hops) for hops in range(1, size)},
            None,
            {1: ONWARD, 0: BACK} if node in stepping else {},
        )
        for node in range(size)
    ]


def nearest(hops):
    return Ways(ONWARD if hops <= 2 else BACK)


def test_the_naive_routes_of_a_ring_deadlock():
    with pytest.raises(UnsafeRoutes, match=r"deadlock on the cycle of (node \d port \d(, )?){5}$"):
        check(ring(5), tables(5, nearest), Settings())


def test_a_dateline_cures_a_ring_if_there_is_a_layer_for_it():
    routes = tables(5, nearest, stepping=[0])
    check(ring(5), routes, Settings(layers=2))
    with pytest.raises(UnsafeRoutes, match="node 1 runs out of layers"):
        check(ring(5), routes, Settings(layers=1))


@pytest.mark.parametrize("kind", ["other", "backup"])
def test_ways_that_are_seldom_taken_count(kind):
    def ways(hops):
        direct, around = (ONWARD, BACK) if hops == 1 else (BACK, ONWARD)
        return Ways(direct, **{kind: around})

    check(ring(3), tables(3, lambda hops: Ways(ways(hops).shortest)), Settings(paths="all"))
    with pytest.raises(UnsafeRoutes, match="deadlock"):
        check(ring(3), tables(3, ways), Settings(paths="all"))


@pytest.mark.parametrize(
    ("stepping", "message"),
    [([], "packets for node 4 loop through"), ([0], "or loops, toward node 4")],
)
@pytest.mark.parametrize("entry", ["exact", "prefix", "default"])
def test_a_routing_loop_is_found(entry, stepping, message):
    # Node 4 hangs off node 1, but what is for it goes round the triangle.
    wiring = Wiring(range(1, 5), [False] * 4, [*ring(3).links, (0, 2, 3, 0)])
    routes = tables(3, lambda hops: Ways(ONWARD if hops == 1 else BACK), stepping)
    for node, table in enumerate(routes):
        if entry == "exact":
            table.exact[cna_of(4)] = Ways(ONWARD)
        elif entry == "prefix":
            table.exact[cna_of(4)] = Ways(BACK)
            table.prefixes[cna_of(4), 16] = Ways(ONWARD)
        else:
            routes[node] = table._replace(default=Ways(ONWARD))
    with pytest.raises(UnsafeRoutes, match=message):
        check(wiring, [*routes, Table({}, {}, Ways((0,)), {})], Settings(layers=16))


@pytest.mark.parametrize(
    ("ways", "message"),
    [
        (Ways(()), "node 2 has no route to node 3"),
        (Ways(BACK), "would loop back by port"),
        (Ways((7,)), "node 2 routes by port 7, which has no link"),
    ],
)
def test_a_dead_end_is_found(ways, message):
    routes = tables(5, nearest, stepping=[0])
    routes[1].exact[cna_of(3)] = ways
    with pytest.raises(UnsafeRoutes, match=message):
        check(ring(5), routes, Settings())
