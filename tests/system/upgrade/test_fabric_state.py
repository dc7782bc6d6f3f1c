import secrets

import pytest
from support.etcd import free_ports

import softub
import softub.fabric

TOPOLOGY = """
shape = "clos:hosts=4,leaves=2,spines=1"
parts.all = {{ address = "127.0.0.1:{port}", nodes = ["*"] }}
"""


@pytest.fixture(params=["sqlite", "etcd"])
def options(request, tmp_path, key):
    """The arguments of `softub.fabric.start`."""
    topology = tmp_path / "pod.toml"
    topology.write_text(TOPOLOGY.format(port=free_ports(1)[0]))
    common = {"topology": str(topology), "name": f"pod-{secrets.token_hex(4)}", "key": key}
    if request.param == "sqlite":
        return common | {"state": str(tmp_path / "state.db")}
    return common | {"part": "all", "etcd": request.getfixturevalue("etcd")}


def remembered(description):
    fields = "eid", "partition", "upi", "allow"
    return {each["name"]: [each[field] for field in fields] for each in description["endpoints"]}


def test_names_keep_their_eids_partitions_and_access_lists(release, options):
    before = release(
        """
        with softub.fabric.start(**options) as fabric:
            fabric.allow("store", ["web-*"])
            fabric.allow("not-open-yet", ["store"])
            devices = [
                fabric.open("host0", name="outsider", partition="lab"),
                fabric.open("host1", name="store", partition="shop"),
                fabric.open("host2", name="web-1", partition="shop"),
                fabric.open("host2", name="batch", partition="shop"),
            ]
            described = fabric.describe()
        described
        """,
        options=options,
    )
    release.exit()
    old = remembered(before)
    assert len(old) == 4

    # The second start reads whatever the first has rewritten.
    with softub.fabric.start(**options) as fabric:
        assert remembered(fabric.describe()) == old
        newcomer = fabric.open("host1", name="newcomer", partition="new")
        assert newcomer.eid not in [eid for eid, *_ in old.values()]

    with softub.fabric.start(**options) as fabric:
        # On other hosts and in another order, so an empty store would give other EIDs.
        batch = fabric.open("host0", name="batch", partition="shop", timeout=1)
        web = fabric.open("host1", name="web-1", partition="shop")
        store = fabric.open("host3", name="store", partition="shop")
        fabric.open("host3", name="not-open-yet", partition="shop")
        assert [batch.eid, web.eid, store.eid] == [old[n][0] for n in ("batch", "web-1", "store")]
        new = remembered(fabric.describe())
        assert {name: new[name] for name in old} == old
        assert new["not-open-yet"][-1] == ["store"]

        segment = store.alloc(4096)
        web.import_segment(segment.grant()).write(b"web")
        with pytest.raises(softub.PeerLost, match="access list"):
            batch.import_segment(segment.grant()).write(b"bad")
        assert segment.buffer[:3] == b"web"


def test_state_that_a_fabric_of_the_release_is_using_is_left_to_it(release, tmp_path):
    state = str(tmp_path / "state.db")
    release("fabric = softub.fabric.start('star:hosts=2', state=state)", state=state)
    with pytest.raises(softub.Error, match="in use by another fabric"):
        softub.fabric.start("star:hosts=2", state=state)
    eid = release("fabric.open('host0', name='later').eid")
    release.exit()
    with softub.fabric.start("star:hosts=2", state=state) as fabric:
        assert fabric.open("host1", name="later").eid == eid
