"""One end of SGLang's own NixlTransport or MooncakeTransport, on host memory.

With no `peer` it is the decoder: it writes its registration to a file, and at the end of its input
its memory. Otherwise it is the prefiller, and writes blocks to that peer.
"""

import pickle
import sys
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from unittest import mock

import numpy as np

# Each package's __init__ imports the scheduler's side, and with that CUDA's libraries.
for package in "sglang.srt.disaggregation.nixl", "sglang.srt.disaggregation.mooncake":
    sys.modules[package] = module_from_spec(find_spec(package))

from sglang.srt.disaggregation.mooncake.transport import MooncakeTransport  # noqa: E402
from sglang.srt.disaggregation.nixl.transport import NixlTransport, StridedRun  # noqa: E402
from sglang.srt.disaggregation.transport.base import Copy, Status  # noqa: E402
from sglang.srt.distributed.device_communicators import mooncake_transfer_engine  # noqa: E402

LAYERS, BLOCKS, BLOCK = 4, 64, 4096


def open_transport(kind, address):
    """Also returns what a peer needs of it."""
    if kind == "mooncake":
        transport = MooncakeTransport(
            engine=mooncake_transfer_engine.MooncakeTransferEngine(address)
        )
        return transport, lambda: {"session_id": transport.session_id}
    # The one setting that it reads. SGLang's own way to give it imports every model's code.
    with mock.patch(f"{NixlTransport.__module__}.get_device") as settings:
        settings().device = "cpu"
        transport = NixlTransport.create(
            backend="UCX", backend_params={}, num_threads=8, gpu_id=0, init_timeout_s=60
        )
    return transport, lambda: {
        "agent_name": transport.agent_name,
        "metadata": transport.agent_metadata,
        "devices": dict.fromkeys(range(LAYERS), -1),
    }


def outcomes(transport, handles):
    while any(transport.status(handle).status is Status.PENDING for handle in handles):
        pass
    return {transport.status(handle).status for handle in handles}


def reverse_blocks(transport, remote):
    """Each layer's blocks, in the opposite order. NIXL's takes half of them by strided runs."""
    offsets = np.arange(BLOCKS, dtype=np.uint64) * BLOCK
    ranges = np.stack([offsets, offsets[::-1], np.full_like(offsets, BLOCK)], 1)
    copied, handles = range(LAYERS), []
    if isinstance(transport, NixlTransport):
        copied, runs = range(2, LAYERS), [StridedRun(n, 0, BLOCK, BLOCK, BLOCKS) for n in (0, 1)]
        transport.prepare(None, "kv", runs, allow_expansion=False)
        transport.prepare(remote, "kv", runs, allow_expansion=False)
        indices = np.arange(2 * BLOCKS, dtype=np.int32)
        handles = transport.write_prepared(
            src_layout="kv",
            src_indices=indices,
            remote=remote,
            dst_layout="kv",
            dst_indices=indices.reshape(2, -1)[:, ::-1].ravel(),
        )
    return handles + transport.write_all(remote, [Copy(n, n, ranges) for n in copied])


def main(kind, address, output, peer=None):
    transport, describe = open_transport(kind, address)
    memory = np.random.default_rng().integers(0, 256, (LAYERS, BLOCKS, BLOCK), np.uint8)
    bases = {n: layer.ctypes.data for n, layer in enumerate(memory)}
    for layer, base in bases.items():
        transport.register(layer, base, BLOCKS * BLOCK, -1)
    if peer is None:
        Path(output + ".new").write_bytes(pickle.dumps(describe() | {"bases": bases}))
        Path(output + ".new").rename(output + ".registration")
        sys.stdin.read()
    else:
        sys.stdin.read()
        remote = transport.import_registration(**pickle.loads(Path(peer).read_bytes()))
        assert outcomes(transport, reverse_blocks(transport, remote)) == {Status.DONE}
        beyond = np.array([[0, LAYERS * BLOCKS * BLOCK, 8]], np.uint64)
        assert outcomes(transport, [transport.write(remote, 0, 0, beyond)]) == {Status.FAILED}
    transport.close()
    np.save(output, memory)


if __name__ == "__main__":
    main(*sys.argv[1:])
