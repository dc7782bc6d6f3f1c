"""`mooncake.store`'s calls for tensors, which need the torch that the engines bring."""

import pytest
import torch
from mooncake.store import MooncakeDistributedStore, _deserialize_tensor, _tensor_metadata_size

TENSORS = [
    torch.arange(24.0).reshape(2, 3, 4).transpose(0, 2),
    torch.arange(9.0, requires_grad=True).to(torch.bfloat16),
    torch.tensor(True),
    torch.empty(2, 0, 3, dtype=torch.int16),
]


@pytest.fixture
def store():
    store = MooncakeDistributedStore()
    assert store.setup({"local_hostname": "localhost"}) == 0
    yield store
    store.close()


def test_a_tensor_keeps_its_type_shape_and_values(store):
    keys = [str(number) for number in range(len(TENSORS))]
    assert store.batch_put_tensor(keys, TENSORS) == [0] * len(keys)
    buffer = torch.zeros(4096, dtype=torch.uint8)
    for key, tensor, found in zip(keys, TENSORS, store.batch_get_tensor(keys), strict=True):
        view = store.get_tensor_into(key, buffer.data_ptr(), 4096)
        assert store.upsert_tensor_from("copy", buffer.data_ptr(), store.get_size(key)) == 0
        assert store.get_size(key) == _tensor_metadata_size() + tensor.nbytes
        for each in (found, view, _deserialize_tensor(store.get("copy"))):
            torch.testing.assert_close(each, tensor, rtol=0, atol=0)


def test_each_rank_gets_its_shard(store):
    assert store.put_tensor_with_tp("odd", TENSORS[0], tp_size=2, split_dim=1) == -600
    assert store.put_tensor_with_tp("key", TENSORS[0], tp_size=2) == 0
    assert torch.equal(store.get_tensor_with_tp("key", tp_rank=1, tp_size=2), TENSORS[0][2:])


def test_what_is_not_a_tensor_is_neither_put_nor_got_as_one(store):
    values = [b"bytes", torch.ones(2, dtype=torch.complex64), TENSORS[0]]
    assert store.batch_put_tensor(["a", "b", "c"], values) == [-600, -600, 0]
    assert store.put_batch(["plain", "cut"], [bytes(999), store.get("c")[:-1]]) == 0
    assert store.batch_get_tensor(["a", "plain", "cut"]) == [None] * 3


def test_a_tensor_goes_to_a_file_and_back(store, tmp_path):
    file = str(tmp_path / "tensor.safetensors")
    assert store.save_tensor_to_safetensor("key", file) == -1100
    assert store.load_tensor_from_safetensor("key", file) is None
    store.put_tensor("key", TENSORS[0])
    assert store.save_tensor_to_safetensor("key", file) == 0
    assert torch.equal(store.load_tensor_from_safetensor("other", file), TENSORS[0])
    assert torch.equal(store.get_tensor("other"), TENSORS[0])
