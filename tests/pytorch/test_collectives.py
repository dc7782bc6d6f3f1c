"""Three ranks do each thing on "ub" and on gloo, and compare."""

import ctypes
import itertools
import pickle
import threading
from datetime import timedelta

import pytest
from support.torch_ranks import import_torch

import softub

torch = import_torch()
dist = torch.distributed
Op = dist.ReduceOp

FLOATS = torch.float64, torch.float32, torch.float16, torch.bfloat16
INTEGERS = torch.int8, torch.uint8, torch.int32, torch.int64


def numbers(length, dtype=torch.float32, salt=0, strided=False):
    """Small whole numbers, so that no order of reduction rounds."""
    seeded = torch.Generator().manual_seed(dist.get_rank() + 10 * salt)
    values = torch.randint(
        0 if dtype in (torch.uint8, torch.bool) else -4, 5, [length], generator=seeded
    )
    values = (values % 2 if dtype == torch.bool else values).to(dtype)
    if dtype.is_complex:
        values = values * (1 + 2j)
    return torch.stack([values, values], 1)[:, 0] if strided else values


def all_reduce(make, n, group, op=Op.SUM):
    dist.all_reduce(data := make(n), op, group)
    return [data]


def all_reduce_coalesced(make, n, group):
    with dist._coalescing_manager(group):
        for each in (tensors := [make(n), make(3, 1), make(n + 2, 2)]):
            dist.all_reduce(each, group=group)
    return tensors


def reduce(make, n, group, op=Op.SUM):
    dist.reduce(data := make(n), 1, op, group)
    return [data] if dist.get_rank() == 1 else []


def broadcast(make, n, group):
    dist.broadcast(data := make(n), 2, group)
    return [data]


def all_gather(make, n, group):
    dist.all_gather(parts := [make(n, 1) for _ in range(3)], make(n), group)
    return parts


def all_gather_single(make, n, group):
    dist.all_gather_single(whole := make(3 * n, 1), make(n), group)
    return [whole]


def all_gather_in_place(make, n, group):
    whole = make(3 * n)
    dist.all_gather_single(whole, whole.view(3, n)[dist.get_rank()], group)
    return [whole]


def all_gather_coalesced(make, n, group):
    lists = [[make(n, 1), make(5, 1)] for _ in range(3)]
    group.allgather_coalesced(lists, [make(n), make(5, 2)]).wait()
    return [*itertools.chain(*lists)]


def all_gather_single_coalesced(make, n, group):
    with dist._coalescing_manager(group):
        for whole in (wholes := [make(3 * n, 1), make(15, 1)]):
            dist.all_gather_single(whole, make(len(whole) // 3), group)
    return wholes


def gather(make, n, group):
    parts = [make(n, 1) for _ in range(3)] if dist.get_rank() == 2 else None
    dist.gather(make(n), parts, 2, group)
    return parts or []


def scatter(make, n, group):
    parts = [make(n, salt) for salt in (1, 2, 3)] if dist.get_rank() == 1 else None
    dist.scatter(mine := make(n), parts, 1, group)
    return [mine]


def reduce_scatter(make, n, group, op=Op.SUM):
    dist.reduce_scatter(mine := make(n), [make(n, salt) for salt in (1, 2, 3)], op, group)
    return [mine]


def reduce_scatter_single(make, n, group, op=Op.SUM):
    dist.reduce_scatter_single(mine := make(n), whole := make(3 * n, 1), op, group)
    return [mine, whole]


def reduce_scatter_coalesced(make, n, group):
    with dist._coalescing_manager(group):
        for mine in (parts := [make(n), make(5)]):
            dist.reduce_scatter_single(mine, make(3 * len(mine), 1), group=group)
    return parts


def all_to_all(make, n, group):
    parts = [make(n) for _ in range(3)]
    dist.all_to_all(parts, [make(n, salt) for salt in (1, 2, 3)], group)
    return parts


def all_to_all_single(make, n, group):
    dist.all_to_all_single(out := make(3 * n), make(3 * n, 1), group=group)
    return [out]


def all_to_all_uneven(make, n, group):
    me = dist.get_rank()
    outs, ins = [(2 * r + me) % 4 for r in range(3)], [(2 * me + r) % 4 for r in range(3)]
    out, data = make(sum(outs) * n).view(sum(outs), n), make(sum(ins) * n, 1).view(sum(ins), n)
    dist.all_to_all_single(out, data, outs, ins, group)
    return [out]


def ring(make, n, group):
    me, got = dist.get_rank(), [make(n), make(n), make(n)]
    sends = [dist.P2POp(dist.isend, make(n, salt), (me + 1) % 3, group) for salt in (1, 2, 3)]
    receives = [dist.P2POp(dist.irecv, each, (me - 1) % 3, group) for each in got]
    for work in dist.batch_isend_irecv(sends + receives):
        work.wait()
    return got


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_single]
MOVING = [broadcast, all_gather, all_gather_single, gather, scatter, all_to_all, all_to_all_single]
OTHERS = [
    all_reduce_coalesced,
    all_gather_in_place,
    all_gather_coalesced,
    all_gather_single_coalesced,
    reduce_scatter_coalesced,
    all_to_all_uneven,
    ring,
]


def compare(cases):
    gloo = dist.new_group(backend="gloo")
    assert (dist.get_backend(), dist.group.WORLD.name(), gloo.name()) == ("ub", "ub", "gloo")
    for collective, n, dtype, strided, *op in cases():

        def run(group, strided, collective=collective, n=n, dtype=dtype, op=op):
            return collective(lambda n, salt=0: numbers(n, dtype, salt, strided), n, group, *op)

        case = f"{collective.__name__} {n} {dtype} {strided=} {op}"
        ours, theirs = run(dist.group.WORLD, strided), run(gloo, False)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda m, c=case: f"{c}: {m}")


def every_form():
    for collective in (*REDUCING, *MOVING, *OTHERS):
        for n, strided in ((1, False), (7, True), (1001, False), (100_003, False)):
            yield collective, n, torch.float32, strided
    for collective in (all_reduce, broadcast, all_gather_single, all_to_all_single):
        yield collective, 0, torch.float32, False
    yield all_reduce, 3_000_017, torch.float32, False


def every_type():
    for dtype in (*FLOATS, *INTEGERS):
        bitwise = () if dtype.is_floating_point else (Op.BAND, Op.BOR, Op.BXOR)
        for op in (Op.SUM, Op.PRODUCT, Op.MIN, Op.MAX, *bitwise):
            yield all_reduce, 37, dtype, False, op
    for collective, op in itertools.product(REDUCING[1:], (Op.PRODUCT, Op.MIN, Op.MAX)):
        yield collective, 37, torch.bfloat16, False, op
    for collective, dtype in itertools.product(MOVING, (torch.bfloat16, torch.uint8, torch.int64)):
        yield collective, 37, dtype, False
    for collective in (all_reduce, broadcast, all_gather, ring):
        yield collective, 37, torch.complex64, True
    yield all_reduce, 37, torch.bool, False, Op.MAX
    yield all_gather, 37, torch.bool, False


def test_every_collective_matches_gloo(either_world):
    either_world.run(compare, every_form)


def test_every_type_and_reduction_matches_gloo(world):
    world.run(compare, every_type)


def beyond_gloo():
    me = dist.get_rank()
    dist.all_reduce(data := torch.tensor([1.0, 4.0]) * me, Op.AVG)
    assert data.tolist() == [1, 4]
    dist.all_reduce(data := torch.tensor([1.0, 4.0]) * me, dist._make_nccl_premul_sum(0.5))
    assert data.tolist() == [1.5, 6]
    dist.all_gather(parts := [torch.empty(n) for n in range(3)], torch.full([me], float(me)))
    assert [part.tolist() for part in parts] == [[], [1], [2, 2]]
    dist.reduce_scatter(mine := torch.empty(me), [torch.full([n], n + 0.5) for n in range(3)])
    assert mine.tolist() == [3 * me + 1.5] * me
    dist.broadcast(data := torch.full([3], float(me)).to(torch.float8_e4m3fn), 2)
    assert data.float().tolist() == [2] * 3

    # Elements pair up by index, whatever each rank's layout.
    matrix = torch.arange(6.0).view(2, 3)
    dist.all_reduce(data := matrix.T.contiguous().T if me else matrix.clone())
    assert torch.equal(data, 3 * matrix)
    dist.all_reduce(scalar := torch.tensor(me))
    assert scalar.item() == 3
    dist.all_reduce(weight := torch.nn.Parameter(matrix.clone().T), async_op=True).wait()
    assert torch.equal(weight, 3 * matrix.T)
    with torch.inference_mode():
        dist.all_reduce(data := matrix.clone().T, async_op=True).wait()
    assert torch.equal(data, 3 * matrix.T)

    dist.all_reduce(expanded := torch.ones(2, 1).expand(2, 3))
    assert expanded.tolist() == [[3] * 3] * 2
    with torch.autocast("cpu"):
        dist.reduce_scatter(half := torch.empty(1).half(), [torch.ones(1).half()] * 3)
    dist.all_to_all_single(both := torch.arange(3) + 3 * me, both)
    assert (half.item(), both.tolist()) == (3, [me, me + 3, me + 6])

    dist.all_gather_object(objects := [None] * 3, {"rank": "x" * me})
    assert objects == [{"rank": "x" * n} for n in range(3)]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.all_reduce(data := torch.ones(3))
    manager.wait()
    assert data.tolist() == [3] * 3


def test_averages_uneven_lists_layouts_and_objects(world):
    world.run(beyond_gloo)


def at_the_ends_of_the_range():
    me, third = dist.get_rank(), dist._make_nccl_premul_sum(1 / 3)
    for dtype in (torch.float16, torch.bfloat16):
        kind = torch.finfo(dtype)
        tiny = kind.smallest_normal * kind.eps
        small, large = [tiny, -5 * tiny], [0.99 * kind.max, -0.6 * kind.max, torch.inf, torch.nan]
        for values, op in itertools.product((small, small + large), (Op.AVG, third)):
            mine = torch.tensor(values, dtype=dtype)
            dist.all_reduce(everywhere := mine.clone(), op)
            dist.reduce(at_root := mine.clone(), 1, op)
            dist.reduce_scatter_single(single := torch.empty_like(mine), mine.repeat(3), op)
            dist.reduce_scatter(listed := torch.empty_like(mine), [mine] * 3, op)
            dist.reduce_scatter(uneven := mine[me:].clone(), [mine[r:] for r in range(3)], op)
            results = [everywhere, at_root, single, listed, torch.cat([mine[:me], uneven])]
            torch.testing.assert_close(results, [mine] * 5, rtol=0, atol=0, equal_nan=True)


def test_averages_of_16_bit_floats_neither_overflow_nor_underflow(world):
    world.run(at_the_ends_of_the_range)


def in_background():
    me = dist.get_rank()
    data, go = torch.ones(5), torch.zeros(1)
    if me == 0:
        work = dist.all_reduce(data, async_op=True)
        with pytest.raises(softub.Timeout, match=r"all_reduce: not done after 0\.05 s"):
            work.wait(timedelta(seconds=0.05))
        assert not work.is_completed()
        # These pass the collective that is stuck.
        dist.send(go, 1)
        dist.send(go, 2)
    else:
        dist.recv(go, 0)
        work = dist.all_reduce(data, async_op=True)
    # A blocking call takes its turn after the others.
    later = [dist.all_reduce(data, async_op=True) for _ in range(3)]
    dist.all_reduce(data)
    assert data.tolist() == [3**5] * 5
    assert all(each.is_completed() and each.is_success() for each in (work, *later))
    assert work.get_future().wait()[0] is data

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    futures = [
        dist.all_reduce(torch.ones(n), async_op=True).get_future().then(again) for n in (1, 2)
    ]
    assert [future.wait()[0].tolist() for future in futures] == [[9], [9, 9]]


def test_async_work_keeps_its_order_and_callbacks_may_wait_for_more(world):
    world.run(in_background)


def with_the_interpreter_held(mark):
    dist.barrier()
    work = dist.all_reduce(data := torch.ones(100_000), async_op=True)
    if dist.get_rank() == 0:
        wait = f"timeout 60 sh -c 'until test -e {mark}; do sleep 0.02; done'"
        # Through PyDLL, it keeps the GIL.
        assert ctypes.PyDLL(None).system(wait.encode()) == 0
    work.wait()
    mark.touch()
    assert data.unique().tolist() == [3]


def test_async_work_needs_nothing_of_its_callers_python(either_world, tmp_path):
    either_world.run(with_the_interpreter_held, tmp_path / "done")


def by_tag():
    me = dist.get_rank()
    if me == 0:
        works = [dist.isend(torch.full([9000], n), 1, tag=n % 2) for n in range(6)]
        assert all(work.wait() for work in works)
    elif me == 1:
        for n in (1, 3, 0, 5, 2, 4):
            assert dist.recv(got := torch.full([9000], -1), 0, tag=n % 2) == 0
            assert got.unique().tolist() == [n]
    if me == 2:
        got = torch.zeros(1)
        assert {(dist.recv(got, tag=7), got.item()) for _ in range(2)} == {(0, 10), (1, 11)}
    else:
        dist.send(torch.tensor([10.0 + me]), 2, tag=7)


def test_messages_match_by_tag_in_order_and_from_any_rank(world):
    world.run(by_tag)


def with_many_tags():
    me, tags = dist.get_rank(), range(3000)
    parts = [torch.full([2000 if tag % 100 == 0 else 2], tag * (me == 0)) for tag in tags]
    works = [dist.isend(parts[tag], r, tag=tag) for r in (1, 2) for tag in tags if me == 0]
    works += [dist.irecv(parts[tag], tag=tag) for tag in tags if me == 2]
    # Nobody waits for those yet.
    dist.barrier()
    for tag in reversed(tags) if me == 1 else ():
        dist.recv(parts[tag], 0, tag=tag)
    dist.barrier()
    assert all(work.wait() for work in works)
    assert all((parts[tag] == tag).all() for tag in tags)


def test_thousands_of_tags_are_received_in_any_order(either_world):
    either_world.run(with_many_tags)


def in_subgroups():
    me, sums = dist.get_rank(), []
    for members in ([0, 1], [1, 2], [0, 2], [1]):
        group = dist.new_group(members, group_desc="few")
        if me in members:
            assert (group.name(), group.group_desc) == ("ub", "few")
            sums.append((group, members, data := torch.tensor([10**me])))
            dist.all_reduce(data, group=group, async_op=True)
    for group, members, data in sums:
        dist.broadcast(last := torch.tensor([me]), members[-1], group)
        assert (data.item(), last.item()) == (sum(10**each for each in members), members[-1])
        dist.destroy_process_group(group)
    dist.barrier()

    world = dist.group.WORLD
    dist.all_reduce(data := torch.ones(1), async_op=True)
    dist.destroy_process_group()
    assert data.item() == 3
    with pytest.raises(softub.Closed, match="destroyed"):
        world.barrier()
    assert not softub.torch._devices._open
    assert not [thread for thread in threading.enumerate() if "softub" in thread.name]


def test_subgroups_work_at_once_and_destroying_them_leaves_nothing(world):
    world.run(in_subgroups)


def with_mistakes():
    from softub.collectives import Mismatch

    three = torch.ones(3)
    for kind, message, call in [
        (TypeError, "dense tensors only", lambda: dist.broadcast(three.to_sparse(), 0)),
        (TypeError, "dense tensors only", lambda: dist.all_reduce(three.to_mkldnn())),
        (ValueError, "make 9, and the whole has 3", lambda: dist.all_gather_single(three, three)),
        (ValueError, "each of 3 ranks, got 1", lambda: dist.all_gather([three], three)),
        (ValueError, "add up to", lambda: dist.all_to_all_single(three, three, [1, 1, 2])),
        (TypeError, "both", lambda: dist.reduce_scatter_single(torch.ones(1), three.int())),
        (ValueError, "no rank 3", lambda: dist.broadcast(three, group_src=3)),
    ]:
        with pytest.raises(kind, match=message):
            call()

    work = dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)
    with pytest.raises(Mismatch) as caught:
        work.wait()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), dist.DistBackendError)
    assert (work.is_success(), work.exception()) == (False, caught.value)
    with pytest.raises(RuntimeError, match="Mismatch"):
        work.get_future().wait()
    dist.all_reduce(three)
    assert three.tolist() == [3] * 3


def test_a_mistake_is_named_and_the_group_goes_on(world):
    world.run(with_mistakes)


def then_freed():
    me, mine, whole = dist.get_rank(), torch.ones(5000), torch.empty(15_000)
    dist.all_reduce(mine)
    dist.all_gather_single(whole, mine, async_op=True).wait()
    if me < 2:
        (dist.recv if me else dist.send)(mine, 1 - me)
    assert whole.unique().tolist() == [3]
    for tensor in (mine, whole):
        tensor.untyped_storage().resize_(0)
        assert tensor.untyped_storage().nbytes() == 0

    made = []

    def make(n, salt=0):
        made.append(numbers(n, salt=salt))
        return made[-1]

    for collective, n in itertools.product((*REDUCING, *MOVING, *OTHERS), (7, 5000)):
        collective(make, n, dist.group.WORLD)
        assert all(tensor.untyped_storage().resizable() for tensor in made), collective


def test_a_tensor_can_be_freed_afterwards_as_sharded_training_does(world):
    world.run(then_freed)
