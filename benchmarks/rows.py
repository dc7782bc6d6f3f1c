"""The comparisons, and how each is made like for like."""

from benchmarks import coherence_rows, store_rows, two_host_rows
from benchmarks.contenders import (
    c_programs,
    checkpoints,
    collectives,
    ip_streams,
    mooncake,
    openmpi,
    pool,
    ray_tensors,
    simulator,
    softub_fabric,
    softub_idle,
    softub_ops,
    softub_windows,
    ucx,
    urma_perftest,
)
from benchmarks.model import (
    GB_PER_SECOND,
    MEBIBYTES,
    MIB,
    MICROSECONDS,
    MILLIONS_PER_SECOND,
    MILLISECONDS,
    PERCENT_OF_CORE,
    SECONDS,
    Row,
    Work,
)

_MPI_PUT = (
    "Blocking `write` against `Put` and `Flush` on a `Win.Allocate` window that stays locked. "
    "Both are called from Python, and both have their bytes checked."
)
_MPI_FETCH_ADD = (
    "Blocking `fetch_add` against `Fetch_and_op` and `Flush` on a `Win.Allocate` window that "
    "stays locked. Both are called from Python, and both have their sums checked."
)
_UCX_POSIX = (
    "Blocking `write` from Python against `ucx_perftest -t ucp_put_bw` from C. A put over posix "
    "is a copy that has ended when the call returns, so each side has one in flight. "
    "`ucx_perftest` cannot check bytes."
)
_UCX_CMA = (
    "`urma_post_jfs_wr` and `urma_poll_jfc` against `ucx_perftest -t ucp_put_bw -O 1` with "
    "`UCX_ALLOC_PRIO=heap`. Both are called from C, between heap buffers. softub's bytes are "
    "checked, and its Home sleeps. `ucx_perftest` cannot check bytes, and never fills its source, "
    "so it reads the kernel's zero page."
)
_SYSTEM_CALL = (
    "`urma_post_jfs_wr` and `urma_poll_jfc` against bare `process_vm_writev` calls between like "
    "buffers, which shows what softub adds to the kernel's copy. Both have their bytes checked."
)
_STOCK = (
    "The median that the unmodified `urma_perftest` prints, which is half a round trip, with both "
    "ends busy-polling on a core each. The peer is the mean of bare 8-byte `process_vm_writev` "
    "calls, and the target is to take under 3 times as long as one."
)
_MOONCAKE = (
    "Blocking `write` against `transfer_sync_write`, so each side has one in flight. "
    "Both are called from Python, and both have their bytes checked."
)
_ENGINES = (
    "One Python program on each engine: `transfer_sync_write` between registered heap buffers, "
    "or for blocks `batch_transfer_sync_write` of every 4 KiB in a shuffled order. Both have "
    "their bytes checked."
)
_BATCHES = (
    "One `write_many` against one `batch_transfer_sync_write`, of every 4 KiB in the same shuffled "
    "order. Both are called from Python, and both have their bytes checked."
)
_UCX_FETCH_ADD = (
    "Blocking `fetch_add` from Python against `ucx_perftest -t ucp_fadd -O 1` from C: the mean "
    "of whole round trips, one at a time. UCX's target polls; softub's makes no call."
)
_UCX_STREAM = (
    "Both pipelined, because `ucx_perftest -t ucp_put_bw` flushes only after its last put. "
    "softub uses `post_write` from Python and collects every completion. Each clock stops when "
    "the last write has completed at the target. `ucx_perftest` cannot check bytes, and over "
    "tcp it never fills its source, so it reads the kernel's zero page."
)
_MPI_STREAM = (
    "Both pipelined: `post_write` against `Isend` to a rank that posts `Irecv` and acknowledges "
    "the last message. Both are called from Python, and both have their bytes checked."
)
_LOSS = (
    "Blocking `write` with both devices dropping 1 % of the packets they send, against the same "
    "with no faults. The counters must show losses and retransmissions during the timed writes."
)
_KEYED = (
    "Blocking `write` between devices that have an AES-256-GCM fabric key, against the same with "
    "no key. Both have their bytes checked."
)
_IDLE = (
    "One process holds a device on each path, uses each against its own Home, and then all are "
    f"left alone for {softub_idle.SECONDS:g} s. The figure is the CPU time of the busiest of "
    "the three processes."
)
_SWITCHED = (
    f"Blocking `write` from `{softub_fabric.ENDS[0]}` to `{softub_fabric.ENDS[1]}` of a live "
    f"`{softub_fabric.TOPOLOGY}`, against the same on the flat fabric. The switches are a third "
    "process on the same two cores. Both have their bytes checked."
)
_SHARED_WINDOW = (
    "numpy sums 8-byte words, or adds 1 to each in place, on a shared window and on private "
    "memory with huge pages. Both have their results checked."
)
_PAGED_WINDOW = (
    "`invalidate` and then a numpy sum of every word of a paged window, against `read_into` alone, "
    "into huge pages that are already there. Both have their results checked."
)
_IPERF = (
    f"One TCP stream of stock iperf3 for {ip_streams.SECONDS} s between two network namespaces, "
    "joined by NICs on those two hosts of that Clos, or by a veth pair with the same MTU. veth "
    "passes the kernel's buffers on whole, with no copy or checksum. iperf3 cannot check bytes."
)
_START = "From before `import softub.fabric` until `start` returns, for that Clos."
_IDLE_FABRIC = (
    "That Clos with a device on each host, after each has been used, left alone for "
    f"{softub_fabric.IDLE_SECONDS:g} s. The figure is the CPU time of all its processes and the "
    "devices together."
)
_CASES = (
    "The whole `softub sim run CASE --no-report` process: the geometric mean of the wall time of "
    "the four `clos128`, `clos256` and `clos1024` cases, or the peak memory of the last. Each "
    "makespan is checked. ns-3-UB is not run: its figures are its best on a 2.6 GHz EPYC."
)
_GROWTH = (
    "The same process, for a sprayed permutation of 40 MiB for each of 64 hosts against one of "
    "4 MiB. A ratio of 0.1 is ten times the cost."
)
_GLOO = (
    "Blocking `torch.distributed.all_reduce` of an ordinary float32 tensor between two ranks, on "
    'the backend "ub" and on gloo. The figure is the size of the tensor over the time of a call. '
    "Both have their sums checked."
)
_MPI_ALL_REDUCE = (
    "The same through torch, against `Allreduce` in place from mpi4py, on huge pages and with no "
    "torch. Both have their sums checked."
)
_ALLOC = "`alloc` of 4 KiB and `close`, with one lender on this host and the directory in SQLite."
_SAVE = (
    "`torch.distributed.checkpoint.save` of 32 tensors from one process, to one lender on this "
    "host, against `FileSystemWriter` in `/dev/shm` with no sync. Each timed save also removes an "
    "old one, and the last is loaded and checked."
)
_RAY = (
    "One actor returns a CPU tensor that it holds, and another takes it as an argument, on one "
    "host. The same program runs with the tensor transport and without. The bytes are checked."
)

_DIRECT, _WIRE, _LOSSY = softub_ops.DIRECT, softub_ops.WIRE, softub_ops.LOSSY
_US, _GBS, _MOPS = MICROSECONDS, GB_PER_SECOND, MILLIONS_PER_SECOND

# fmt: off
_ALWAYS = (
    Row("direct 8 B write", Work("write", 8),
        _DIRECT, openmpi.RMA, _US, 3, _MPI_PUT),
    Row("direct 8 B fetch-add", Work("fetch-add", 8),
        _DIRECT, openmpi.RMA, _US, 3, _MPI_FETCH_ADD),
    Row("direct 1 MiB write", Work("write", MIB),
        _DIRECT, ucx.POSIX, _GBS, 0.9, _UCX_POSIX),
    Row("direct 64 MiB write", Work("write", 64 * MIB),
        _DIRECT, ucx.POSIX, _GBS, 1.5, _UCX_POSIX),
    Row("direct 8 B write, registered heap, from C", Work("write", 8),
        c_programs.URMA, ucx.CMA, _US, 0.9, _UCX_CMA),
    Row("direct 1 MiB write, registered heap, from C", Work("write", MIB),
        c_programs.URMA, ucx.CMA, _GBS, 0.9, _UCX_CMA),
    Row("direct 64 MiB write, registered heap, from C", Work("write", 64 * MIB),
        c_programs.URMA, ucx.CMA, _GBS, 0.9, _UCX_CMA),
    Row("wire 8 B write", Work("write", 8),
        _WIRE, mooncake.TCP, _US, 3, _MOONCAKE),
    Row("wire 8 B fetch-add", Work("fetch-add", 8),
        _WIRE, ucx.TCP, _US, 1, _UCX_FETCH_ADD),
    Row("wire 1 MiB write", Work("write", MIB),
        _WIRE, mooncake.TCP, _GBS, 1.5, _MOONCAKE),
    Row("wire 64 MiB write", Work("write", 64 * MIB),
        _WIRE, mooncake.TCP, _GBS, 1.5, _MOONCAKE),
    Row("wire 8 B write, pipelined", Work("stream", 8),
        _WIRE, ucx.TCP, _MOPS, 10, _UCX_STREAM),
    Row("wire 1 MiB write, pipelined", Work("stream", MIB),
        _WIRE, ucx.TCP, _GBS, 1, _UCX_STREAM),
    Row("wire 64 MiB write, pipelined", Work("stream", 64 * MIB),
        _WIRE, ucx.TCP, _GBS, 1, _UCX_STREAM),
    Row("wire 64 MiB write, 1 % loss", Work("write", 64 * MIB),
        _LOSSY, softub_ops.LOSSLESS, _GBS, 0.5, _LOSS),
    Row("wire 1 MiB write, AES", Work("write", MIB),
        softub_ops.KEYED, softub_ops.KEYLESS, _GBS, 0.4, _KEYED),
    Row("wire 64 MiB write, AES", Work("write", 64 * MIB),
        softub_ops.KEYED, softub_ops.KEYLESS, _GBS, 0.4, _KEYED),
    Row("transfer engine, one host, 8 MiB", Work("write", 8 * MIB),
        mooncake.SOFTUB, mooncake.TCP, _GBS, 2.5, _ENGINES),
    Row("transfer engine, one host, 2,048 blocks of 4 KiB", Work("blocks", 8 * MIB),
        mooncake.SOFTUB, mooncake.TCP, _GBS, None, _ENGINES),
    Row("wire write_many, 2,048 blocks of 4 KiB", Work("blocks", 8 * MIB),
        _WIRE, mooncake.TCP, _GBS, None, _BATCHES),
    Row("direct 64 MiB window, scan", Work("scan", 64 * MIB),
        softub_windows.DIRECT, softub_windows.LOCAL, _GBS, 0.9, _SHARED_WINDOW),
    Row("direct 64 MiB window, update", Work("update", 64 * MIB),
        softub_windows.DIRECT, softub_windows.LOCAL, _GBS, 0.9, _SHARED_WINDOW),
    Row("wire 64 MiB window, scan", Work("scan", 64 * MIB),
        softub_windows.WIRE, softub_windows.READ_INTO, _GBS, 0.5, _PAGED_WINDOW),
    Row("idle device", Work("idle"),
        softub_idle.IDLE, None, PERCENT_OF_CORE, 1, _IDLE),
    Row("fabric 64 MiB write, three switches", Work("write", 64 * MIB),
        softub_ops.SWITCHED, softub_ops.FLAT, _GBS, 1 / 3, _SWITCHED),
    Row("fabric start, 16 hosts", Work("start"),
        softub_fabric.FABRIC, None, SECONDS, 5, _START),
    Row("fabric idle, 16 hosts", Work("idle"),
        softub_fabric.FABRIC, None, PERCENT_OF_CORE, 5, _IDLE_FABRIC),
    Row("simulator, ten times the traffic", Work("simulate", 4 * MIB),
        simulator.TENFOLD, simulator.ONEFOLD, SECONDS, 0.1, _GROWTH),
    Row("simulator, ten times the traffic, memory", Work("memory", 4 * MIB),
        simulator.TENFOLD, simulator.ONEFOLD, MEBIBYTES, 0.9, _GROWTH),
    Row("wire 1 MiB write, pipelined", Work("stream", MIB),
        _WIRE, openmpi.TCP, _GBS, None, _MPI_STREAM),
    Row("wire 64 MiB write, pipelined", Work("stream", 64 * MIB),
        _WIRE, openmpi.TCP, _GBS, None, _MPI_STREAM),
    Row("direct 64 MiB write, registered heap, from C", Work("write", 64 * MIB),
        c_programs.URMA, c_programs.SYSTEM_CALL, _GBS, None, _SYSTEM_CALL),
    Row("pool, alloc and free", Work("alloc"),
        pool.contender("softub", 0), None, MILLISECONDS, 2, _ALLOC),
)
_WITH_CASES = (
    Row("simulator, four Clos cases", Work("simulate"),
        simulator.CASES, simulator.NS3_UB, SECONDS, 30, _CASES),
    Row("simulator, 1024 hosts, memory", Work("memory"),
        simulator.CASES, simulator.NS3_UB, MEBIBYTES, 10, _CASES),
)
_WITH_STOCK = (
    Row("direct 8 B stock write_lat", Work("write", 8),
        urma_perftest.WRITE_LAT, c_programs.SYSTEM_CALL, _US, 1 / 3, _STOCK),
    Row("direct 8 B stock send_lat", Work("write", 8),
        urma_perftest.SEND_LAT, c_programs.SYSTEM_CALL, _US, 1 / 3, _STOCK),
)
_WITH_TORCH = (
    Row("direct 1 MiB all-reduce", Work("all-reduce", MIB),
        collectives.DIRECT, collectives.GLOO, _GBS, 4, _GLOO),
    Row("direct 64 MiB all-reduce", Work("all-reduce", 64 * MIB),
        collectives.DIRECT, collectives.GLOO, _GBS, 4, _GLOO),
    Row("wire 1 MiB all-reduce", Work("all-reduce", MIB),
        collectives.WIRE, collectives.GLOO, _GBS, 1, _GLOO),
    Row("wire 64 MiB all-reduce", Work("all-reduce", 64 * MIB),
        collectives.WIRE, collectives.GLOO, _GBS, 1, _GLOO),
    Row("direct 4 KiB all-reduce", Work("all-reduce", 4096),
        collectives.DIRECT, openmpi.ALL_REDUCE, _US, 0.2, _MPI_ALL_REDUCE),
    Row("direct 1 MiB all-reduce", Work("all-reduce", MIB),
        collectives.DIRECT, openmpi.ALL_REDUCE, _GBS, 1, _MPI_ALL_REDUCE),
    Row("direct 64 MiB all-reduce", Work("all-reduce", 64 * MIB),
        collectives.DIRECT, openmpi.ALL_REDUCE, _GBS, None, _MPI_ALL_REDUCE),
    Row("pool, checkpoint save of 256 MiB", Work("save", 256 * MIB),
        checkpoints.POOL, checkpoints.TMPFS, _GBS, 2, _SAVE),
)
_WITH_TUN = (
    Row("IP over the fabric, iperf3 TCP", Work("stream", MIB),
        ip_streams.NICS, ip_streams.VETH, _GBS, None, _IPERF),
)
_WITH_RAY = (
    Row("Ray, 64 MiB from actor to actor", Work("read", 64 * MIB),
        ray_tensors.SOFTUB, ray_tensors.OBJECT_STORE, _GBS, None, _RAY),
)
# fmt: on

ROWS = (
    *two_host_rows.ROWS,
    *_ALWAYS,
    *coherence_rows.ROWS,
    *(_WITH_TORCH if collectives.HAS_TORCH else ()),
    *(_WITH_TUN if ip_streams.AVAILABLE else ()),
    *(_WITH_CASES if simulator.REFERENCE.is_dir() else ()),
    *(_WITH_STOCK if urma_perftest.FOLDER else ()),
    # Last, since they leave servers running.
    *(_WITH_RAY if ray_tensors.AVAILABLE else ()),
    *store_rows.ROWS,
)
