"""A Ray driver and its actors, which use the tensor transport. It is a test's `Process`."""

import gc
import os
import signal
import warnings
import weakref

import ray
import torch
from support.processes import stop, wait_until

import softub.connectors.ray

DTYPES = {kind for kind in vars(torch).values() if isinstance(kind, torch.dtype)}
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
warnings.filterwarnings("ignore", "ComplexHalf")


def noise(seed, *shape, dtype=torch.uint8):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    top = 2 if dtype == torch.bool else 256
    data = torch.randint(top, size, dtype=torch.uint8, generator=torch.manual_seed(seed))
    return data.view(dtype)


def every_dtype():
    tensors = {str(kind): noise(1, 6, 10, dtype=kind) for kind in DTYPES - QUANTIZED}
    return tensors | {f"{name}, transposed": tensor.T for name, tensor in tensors.items()}


def every_layout():
    table = noise(2, 9, 7, dtype=torch.int32)
    waves = torch.randn(5, dtype=torch.complex64, generator=torch.manual_seed(3))
    return {
        "rows": table[2:6],
        "columns": table[:, 2:6],
        "expanded": table[0].expand(4, 7),
        "scalar": table[3, 3],
        "empty": table[:0],
        "channels last": noise(4, 2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": waves.conj(),
        "negated": waves.conj().imag,
        "in a graph": torch.ones(3, requires_grad=True) * 2,
        "parameter": torch.nn.Parameter(waves.real.clone()),
        "large": noise(5, 9_000_001),
    }


VALUES = {
    "dtypes": every_dtype,
    "layouts": every_layout,
    "many": lambda: {str(n): row for n, row in enumerate(noise(6, 2500, 16))},
    "all empty": lambda: {"empty": torch.empty(0, 3)},
    "no tensor": dict,
    "plain": lambda: {"only": noise(7, 100_000)},
    "sparse": lambda: {"dense": noise(8, 9), "sparse": torch.eye(3).to_sparse()},
    "quantized": lambda: {"only": torch.quantize_per_tensor(torch.ones(3), 1, 0, torch.qint8)},
    "meta": lambda: {"only": torch.empty(3, device="meta")},
}


def contents(tensors):
    """What must survive the journey, in a form that compares and needs no torch."""

    def values(tensor):
        tensor = tensor.detach().resolve_conj().resolve_neg()
        return tensor.unsqueeze(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""

    return {name: (str(t.dtype), tuple(t.shape), values(t)) for name, t in tensors.items()}


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self):
        self._made = []

    @ray.method(tensor_transport="softub")
    def make(self, name):
        tensors = VALUES[name]()
        if name == "plain":
            self._made.append(weakref.ref(tensors["only"].untyped_storage()))
        return tensors

    def put(self, name):
        return [ray.put(VALUES[name](), _tensor_transport="softub")]

    def take(self, tensors):
        return contents(tensors)

    def get(self, references):
        return contents(ray.get(references[0]))

    def storages(self):
        gc.collect()
        return sum(storage() is not None for storage in self._made)

    def pid(self):
        return os.getpid()

    def packets_sent(self):
        return transport()._device().counters()["packets_sent"]


def transport():
    return ray.experimental.rdt.util.get_tensor_transport_manager("SOFTUB")


class Driver:
    def __init__(self):
        ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=200 << 20,
            _temp_dir=os.environ["HOME"],
        )
        wire = Actor.options(runtime_env={"env_vars": {"SOFTUB_PATH": "wire"}})
        self._sources = {"direct": Actor.remote(), "wire": wire.remote()}
        self._sink = Actor.remote()

    def run(self, source):
        exec(source, {"__name__": "__main__"})

    def expected(self, name):
        return contents(VALUES[name]())

    def to_actor(self, path, name):
        return ray.get(self._sink.take.remote(self._sources[path].make.remote(name)))

    def to_driver(self, path, name):
        return contents(ray.get(self._sources[path].make.remote(name)))

    def put_by_actor(self, path, name):
        return ray.get(self._sink.get.remote(self._sources[path].put.remote(name)))

    def put_by_driver(self, path, name):
        reference = ray.put(VALUES[name](), _tensor_transport="softub")
        return ray.get(self._sources[path].take.remote(reference))

    def into_a_buffer(self, path, name):
        reference, out = self._sources[path].make.remote(name), torch.zeros_like(noise(7, 100_000))
        ray.experimental.set_target_for_ref(reference, [out])
        assert ray.get(reference)["only"] is out
        return contents({"only": out})

    def packets_sent(self, path):
        return ray.get(self._sources[path].packets_sent.remote())

    def check_freeing(self, path):
        source = self._sources[path]
        wait_until(lambda: ray.get(source.storages.remote()) == 0)
        reference = source.make.remote("plain")
        ray.get(reference)
        manager = ray._private.worker.global_worker.rdt_manager
        (ticket,) = manager.get_rdt_metadata(reference.hex()).tensor_transport_meta.tickets
        with softub.open() as device, device.import_segment(ticket) as remote:
            assert (remote.access, remote.path) == ("r", path)
            assert remote.read(remote.size) == self.expected("plain")["only"][2]
            assert ray.get(source.storages.remote()) == 1
            del reference
            wait_until(lambda: ray.get(source.storages.remote()) == 0)
            return failure(remote.read, 1)

    def refusal(self, name):
        return failure(ray.get, self._sink.take.remote(self._sources["direct"].make.remote(name)))

    def while_paused(self):
        """How each kind of receiver fails, and what both get afterwards."""
        reference, pid = self._offer("wire")
        stop(pid)
        try:
            late = self._sink.take.remote(reference)
            errors = failure(ray.get, reference, timeout=0.5), failure(ray.get, late)
        finally:
            os.kill(pid, signal.SIGCONT)
        return *errors, contents(ray.get(reference)), self.to_actor("wire", "plain")

    def after_death(self, path):
        """How each kind of receiver fails, and what the sink then gets from the driver."""
        reference, pid = self._offer(path)
        os.kill(pid, signal.SIGKILL)
        failure(ray.get, self._sources[path].pid.remote())
        errors = failure(ray.get, reference), failure(ray.get, self._sink.take.remote(reference))
        other = ray.put(VALUES["plain"](), _tensor_transport="softub")
        return *errors, ray.get(self._sink.take.remote(other))

    def close(self):
        ray.shutdown()

    def _offer(self, path):
        source = self._sources[path]
        reference = source.make.remote("plain")
        return reference, ray.get(source.pid.remote())


def failure(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("the call did not fail")
