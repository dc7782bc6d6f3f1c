"""Ray's tensor transport on CUDA tensors, called as Ray calls it.

Ray takes only plain tensors out of a value, so the stand-in's imitations cannot pass through it.
"""

import pickle

import pytest
from support import ray_hosts

import softub

if not ray_hosts.WANTED:
    pytest.skip(ray_hosts.REASON, allow_module_level=True)

import torch
from support.gpu_tensors import fill_late, to_gpu

from softub.connectors.ray import _Transport


@pytest.fixture
def ends(way, monkeypatch):
    monkeypatch.setenv("SOFTUB_PATH", way)
    source, receiver = _Transport(), _Transport()
    with source._device(), receiver._device():
        yield source, receiver


@pytest.mark.parametrize("place", [to_gpu, torch.clone], ids=["to a GPU", "to the host"])
def test_tensors_arrive_after_the_work_of_their_stream(ends, place):
    source, receiver = ends
    table = torch.rand(300, 700, generator=torch.manual_seed(1))
    expected = [table, table[5:9], table.T, table.bfloat16(), table[:0], table[7]]
    tensors = [to_gpu(torch.zeros_like(table)), *map(to_gpu, expected[1:-1]), expected[-1]]
    fill_late(tensors[0], ready := to_gpu(table))

    offer = pickle.loads(pickle.dumps(source.extract_tensor_transport_metadata("id", tensors)))
    assert (offer.tensor_device, offer.devices) == ("cuda", ["cuda"] * 5 + ["cpu"])
    outs = [place(torch.ones(tensor.shape, dtype=tensor.dtype)) for tensor in expected]
    found = receiver.recv_multiple_tensors("id", offer, None, outs)
    assert all(torch.equal(a.cpu(), b) for a, b in zip(found, expected, strict=True))

    assert source.extract_tensor_transport_metadata("id", [ready]).tickets == offer.tickets
    source.garbage_collect("id", offer, tensors)
    with pytest.raises(softub.AccessDenied):
        receiver.recv_multiple_tensors("id", offer, None, outs)
