"""Versions of named tensors in a store."""

import os
import signal
import threading

import numpy as np
import pytest
from support import pools

from softub.connectors.weights import Weights, WeightsNotFound
from softub.memory import Pool
from softub.store import Store, StoreFull, StoreUnavailable

MIB = 1 << 20


@pytest.fixture
def store(pool_apart):
    with Pool() as pool:
        for name in "ab":
            pool.lend("32MiB", name, until_exit=True)
        with Store("models", pool, size="all") as store:
            yield store
        for name in pools.lenders(pool):
            pool.drain(name, force=True)


def model(step, size=5 * MIB):
    return {"large": np.full(size, step, np.uint8), "small": np.full((2, 3), step, np.float32)}


def steps_in(version):
    return {int(value) for tensor in version.tensors.values() for value in np.unique(tensor)}


def test_arrays_come_back_with_their_values_types_and_order(store):
    arrays = {
        "z": np.random.default_rng(0).random(MIB + 3),
        "transposed": np.arange(6, dtype=">i2").reshape(2, 3).T,
        "scalar": np.array(True),
        "empty": np.zeros((0, 4), np.float16),
    }
    Weights(store, "policy").publish("v1", arrays)
    loaded = Weights(store, "policy").load()
    assert (loaded.version, list(loaded.tensors)) == ("v1", list(arrays))
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded.tensors[name], array, strict=True)


def test_torch_tensors_come_back_as_tensors(store):
    torch = pytest.importorskip("torch")
    tensors = {
        "parameter": torch.nn.Parameter(torch.randn(3, 5).bfloat16()),
        "transposed": torch.randn(1100, 1000).T,
        "column": torch.randn(1, 4)[:, 2],
        "scalar": torch.tensor(7),
    }
    Weights(store, "policy").publish(1, iter(tensors.items()))
    for name, loaded in Weights(store, "policy").load(1).tensors.items():
        torch.testing.assert_close(loaded, tensors[name], rtol=0, atol=0)


@pytest.mark.slow
def test_only_the_last_versions_take_room(store):
    weights = Weights(store, "policy")
    for step in range(30):
        weights.publish(step, model(step))
    assert weights.versions() == ["28", "29"]
    assert (steps_in(weights.load()), steps_in(weights.load(28))) == ({29}, {28})
    with pytest.raises(WeightsNotFound, match=r"no version 27; it has \['28', '29'\]"):
        weights.load(27)
    weights.delete()
    assert (weights.versions(), list(store.keys())) == ([], [])


def test_a_version_published_again_is_the_latest_and_has_a_new_id(store):
    weights = Weights(store, "policy")
    weights.publish(1, model(1))
    first = weights.load()
    weights.publish(2, model(2))
    weights.publish(1, model(3))
    assert (weights.versions(), steps_in(weights.load(1))) == (["2", "1"], {3})
    assert weights.load().id != first.id


def test_other_objects_and_other_models_do_not_displace_a_version(store):
    Weights(store, "policy").publish(1, model(1))
    Weights(store, "policy.2").publish(1, model(2))
    Weights(store, "policy.2").delete()
    for number in range(100):
        store.put(f"block{number}", bytes(MIB))
    assert steps_in(Weights(store, "policy").load()) == {1}


def test_a_version_that_does_not_fit_leaves_nothing(store):
    weights = Weights(store, "policy")
    weights.publish(1, model(1))
    before = set(store.keys())
    with pytest.raises(StoreFull, match="room for 3 versions"):
        weights.publish(2, model(2, 64 * MIB))
    assert (set(store.keys()), steps_in(weights.load())) == (before, {1})


def die_while_publishing():
    def tensors():
        yield from model(2, 32 * MIB).items()
        os.kill(os.getpid(), signal.SIGKILL)

    Weights(Store("models", Pool()), "policy").publish(2, tensors())


def test_what_a_dead_trainer_wrote_is_never_seen_and_then_freed(store, spawn):
    weights = Weights(store, "policy")
    weights.publish(1, model(1))
    before = set(store.keys())
    with pytest.raises(AssertionError, match="died: -9"):
        spawn().call(die_while_publishing)
    assert set(store.keys()) > before
    assert (weights.versions(), steps_in(weights.load())) == (["1"], {1})
    weights.publish(3, model(3, 32 * MIB))
    assert steps_in(weights.load()) == {3}


def test_a_publication_that_another_has_overtaken_is_not_listed(store):
    weights = Weights(store, "policy")

    def tensors():
        yield from model(1).items()
        weights.publish(2, model(2))

    with pytest.raises(StoreUnavailable, match="another process publishes"):
        weights.publish(1, tensors())
    assert (weights.versions(), steps_in(weights.load())) == (["2"], {2})


@pytest.mark.slow
def test_a_reader_that_races_with_the_trainer_gets_one_version(store):
    weights = Weights(store, "policy", keep=1)
    weights.publish(0, model(0))
    trainer = threading.Thread(target=lambda: [weights.publish(n, model(n)) for n in range(1, 30)])
    trainer.start()
    while trainer.is_alive():
        assert weights.versions()
        try:
            loaded = weights.load()
        except WeightsNotFound:
            continue
        assert steps_in(loaded) == {int(loaded.version)}
    assert steps_in(weights.load()) == {29}


@pytest.mark.parametrize("lender", "ab")
def test_a_lost_lender_costs_a_version_only_if_it_has_one_copy(store, lender):
    with Store("models", store.pool, copies=2) as doubled:
        Weights(doubled, "twice").publish(1, model(1))
    Weights(store, "once").publish(1, model(1, 36 * MIB))
    pools.kill(store.pool, lender)
    assert steps_in(Weights(store, "twice").load()) == {1}
    with pytest.raises(WeightsNotFound, match="lost a part"):
        Weights(store, "once").load()


@pytest.mark.parametrize(
    ("version", "tensors", "error"),
    [
        ("a/b", model(1, 1), "letters, digits"),
        (1, {}, "at least one tensor"),
        (1, [("a", np.ones(1)), ("a", np.ones(1))], "a name of its own"),
        (1, {"a": [1.0]}, "must be a torch tensor or a numpy array"),
        (1, {"a": np.array([object()])}, "must be a torch tensor or a numpy array"),
    ],
)
def test_bad_input_stores_nothing(store, version, tensors, error):
    with pytest.raises((ValueError, TypeError), match=error):
        Weights(store, "policy").publish(version, tensors)
    assert list(store.keys()) == []
