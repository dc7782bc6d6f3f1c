"""CUDA tensors for tests: torch's own on a real GPU, and an imitation on the stand-in.

A CPU build of torch has no CUDA tensors. The imitation is a CPU tensor over the stand-in's memory
that says it is on cuda:0, so an operation that reads or writes it crashes unless it is imitated
here. It cannot show how torch's own CUDA code behaves, and DTensor and async_save cannot take it.
"""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from support import cuda, gpu

from softub._core import _accelerator


class _Imitation(torch.Tensor):
    is_cpu, is_cuda, device = False, True, torch.device("cuda:0")

    def get_device(self):
        return 0

    def cpu(self):
        gpu.current_stream().synchronize()
        storage = self.untyped_storage()
        data = np.frombuffer(gpu.read(storage.data_ptr(), storage.nbytes()), np.uint8)
        return _laid_out_as(self, data.copy())

    def contiguous(self):
        return self if self.is_contiguous() else _imitate(self.cpu().contiguous(), late=True)

    def copy_(self, source):
        changed = self.cpu().copy_(source)
        gpu.write(self.untyped_storage().data_ptr(), _storage_bytes(changed))
        return self


def to_gpu(tensor):
    """A copy with the same strides, which is complete."""
    if not cuda.REAL:
        return _imitate(tensor)
    storage = torch.from_numpy(_storage_bytes(tensor)).cuda().untyped_storage()
    torch.cuda.synchronize()
    return torch.empty(0, dtype=tensor.dtype, device="cuda").set_(storage, *_layout(tensor))


def fill_late(tensor, source):
    """Have the current stream copy one GPU tensor's storage to another's, after a while."""
    stream, to, storage = gpu.current_stream(), tensor.untyped_storage(), source.untyped_storage()
    stream.sleep(0.2)
    stream.submit("cuMemcpyAsync", to.data_ptr(), storage.data_ptr(), storage.nbytes())


@contextmanager
def side_stream():
    """A new stream that is current for torch and for `gpu`, and that the default one ignores."""
    with gpu.Stream() as stream:
        if cuda.REAL:
            # torch's allocator remembers the stream, which must therefore not be destroyed.
            _streams.append(stream)
            current = torch.cuda.stream(torch.cuda.ExternalStream(stream.handle))
        else:
            current = mock.patch.object(_accelerator, "current_stream", return_value=stream.handle)
        with current:
            yield stream
        stream.synchronize()


_streams = []


def _imitate(tensor, late=False):
    data = _storage_bytes(tensor)
    memory = gpu.empty(data.nbytes)
    (memory.fill_late if late else memory.fill)(data)
    return _laid_out_as(tensor, memory._layout).as_subclass(_Imitation)


def _laid_out_as(tensor, array):
    storage = torch.from_numpy(array).untyped_storage()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *_layout(tensor))


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
