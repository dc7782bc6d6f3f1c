"""Public things pass through pickle, and through cloudpickle, which Ray, Dask and vLLM use."""

import inspect
import pickle
import subprocess
import sys
from dataclasses import asdict
from importlib import import_module

import cloudpickle
import pytest
from support.cases import EXAMPLES

import softub
from softub.transfer import TransferNotify, TransferOpcode

PACKAGES = [
    "softub",
    *(
        f"softub.{name}"
        for name in (
            "collectives",
            "fabric",
            "hostdev",
            "kv",
            "memory",
            "nic",
            "sim",
            "store",
            "torch",
            "transfer",
        )
    ),
]

# It prints the names in the pickle of a value.
UNTOUCHED = """
import pickletools, sys, cloudpickle, softub
with softub.open() as device:
    ticket = device.alloc(1 << 20).grant()
    with device.import_segment(ticket).map() as window:
        pickled = cloudpickle.dumps({})
print(*(arg for _, arg, _ in pickletools.genops(pickled) if isinstance(arg, str)))
"""


@pytest.fixture(params=[pickle, cloudpickle], ids=lambda module: module.__name__)
def copied(request):
    return lambda value: pickle.loads(request.param.dumps(value))


@pytest.mark.parametrize("package", PACKAGES)
def test_classes_and_functions_go_by_their_public_names(copied, package):
    if package == "softub.torch":
        pytest.importorskip("torch")
    module = import_module(package)
    for name in module.__all__:
        found = getattr(module, name)
        assert found.__module__ == package, f"{name} lacks @public"
        assert copied(found) is found
        for member in vars(found) if inspect.isclass(found) else ():
            is_class_level = isinstance(vars(found)[member], classmethod | staticmethod)
            if is_class_level and not member.startswith("_"):
                assert copied(getattr(found, member)) == getattr(found, member)
        if inspect.isclass(found) and issubclass(found, Exception):
            error = copied(found("the cause"))
            assert (type(error), str(error)) == (found, "the cause")


@pytest.mark.parametrize(
    ("value", "names"),
    [("ticket", "softub Ticket.parse "), ("type(window)", "softub.memory Window")],
)
def test_a_program_need_not_have_asked_the_package_for_the_name(value, names):
    done = subprocess.run(
        [sys.executable, "-c", UNTOUCHED.format(value)], stdout=subprocess.PIPE, text=True
    )
    assert done.stdout.startswith(names)


def test_values_come_back_whole(copied):
    with softub.open() as device:
        ticket = device.alloc(4096).grant()
        jetty = device.create_jetty()
        jetty.post_write(device.import_segment(ticket), b"four", wr_id=7)
        (completion,) = jetty.wait()
        values = [ticket, jetty.grant(), softub.Event("port_down")]
    values += [TransferNotify("peer", "done"), TransferOpcode.Write]
    assert copied(values) == values
    assert asdict(copied(completion)) == asdict(completion)

    lost = softub.MemberLost("gone")
    lost.ranks = (1, 3)
    assert copied(lost).ranks == (1, 3)


@pytest.mark.parametrize("mode", ["packet", "flow"])
def test_the_results_of_a_simulation_come_back_whole(copied, mode, tmp_path):
    results = softub.sim.run(EXAMPLES / "incast.toml", mode=mode, changes={"workload.size": "8KiB"})
    copy = copied(results)
    assert (copy.summary, copy.tasks, copy.ports) == (results.summary, results.tasks, results.ports)
    assert copied([*results.tasks, *results.ports]) == [*results.tasks, *results.ports]
    for ours, theirs in zip(results.save(tmp_path / "a"), copy.save(tmp_path / "b"), strict=True):
        assert ours.read_bytes() == theirs.read_bytes()
