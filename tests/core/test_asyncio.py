"""The asyncio forms."""

import asyncio

import pytest
from support.homes import Home, pattern
from support.processes import run_script

import softub


def test_transfers_and_atomics(home, remote):
    data, out = pattern(remote.size - 8), bytearray(remote.size - 8)

    async def main():
        await remote.write_async(data, 8)
        await remote.read_into_async(out, 8)
        assert await remote.read_async(100, 9) == bytes(data[1:101])
        olds = await asyncio.gather(*(remote.atomic_async("add", 0, 1) for _ in range(100)))
        assert sorted(olds) == list(range(100))
        with pytest.raises(softub.AccessDenied, match="outside"):
            await remote.write_async(data, 9)

    asyncio.run(main())
    assert home.peek(offset=8) == out == bytes(data)


def test_more_calls_at_once_than_there_are_descriptors(spawn, path):
    script = """
        import asyncio, os, resource, signal, sys, softub

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        remote = softub.open(path=sys.argv[1], timeout=30).import_segment(sys.argv[2])

        async def main(home):
            os.kill(home, signal.SIGSTOP)
            calls = asyncio.gather(*(remote.atomic_async("add", 0, 1) for _ in range(2000)))
            await asyncio.sleep(0)
            os.kill(home, signal.SIGCONT)
            assert sorted(await calls) == list(range(2000))

        asyncio.run(main(int(sys.argv[3])))
    """
    home = spawn().make(Home, "register")
    done = run_script(script, path, home.grant(), home.process.pid)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_loop_runs_during_a_call_that_can_be_cancelled(spawn, device):
    home = spawn().make(Home, "register")
    remote = device.import_segment(home.grant())

    async def main():
        home.process.stop()
        cancelled, kept = (asyncio.create_task(remote.atomic_async("add", at, 1)) for at in (0, 8))
        await asyncio.sleep(0.02)
        cancelled.cancel()
        with pytest.raises(asyncio.CancelledError):
            await cancelled
        assert not kept.done()
        home.process.resume()
        assert await kept == 0

    asyncio.run(main())


def test_a_cancelled_read_never_lands(spawn):
    home = spawn().make(Home)
    home.poke(b"x" * (1 << 20))
    out = bytearray(1 << 20)

    async def main(remote):
        home.process.stop()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(remote.read_into_async(out), 0.05)
        home.process.resume()
        assert await remote.read_async(1 << 20) == b"x" * (1 << 20)

    with softub.open(path="wire", timeout=30) as device:
        asyncio.run(main(device.import_segment(home.grant())))
    assert not any(out)


def test_a_timeout_or_a_cancelled_wait_loses_nothing(remote, jetty):
    async def main():
        jetty.post_write(remote, b"x", wr_id=1)
        with pytest.raises(softub.Timeout, match="fewer than 2"):
            await jetty.wait_async(2, timeout=0.02)
        waiter = asyncio.create_task(jetty.wait_async(2))
        await asyncio.sleep(0.01)
        jetty.post_write(remote, b"x", wr_id=2)
        waiter.cancel()
        await asyncio.wait([waiter])
        return await jetty.wait_async(2)

    assert [c.wr_id for c in asyncio.run(main())] == [1, 2]


def test_waiters_are_served_in_turn_in_one_loop_after_another(remote, jetty):
    async def main():
        waiters = asyncio.gather(*(jetty.wait_async() for _ in range(5)))
        await asyncio.sleep(0)
        for n in range(5):
            jetty.post_write(remote, b"x", wr_id=n)
        return [done.wr_id for (done,) in await waiters]

    for _ in range(2):
        assert asyncio.run(main()) == list(range(5))


@pytest.mark.parametrize("closed", ["device", "jetty"])
def test_closing_wakes_a_waiter(device, jetty, closed):
    async def main():
        asyncio.get_running_loop().call_soon((device if closed == "device" else jetty).close)
        await jetty.wait_async()

    with pytest.raises(softub.Closed):
        asyncio.run(main())


@pytest.mark.parametrize("error", [softub.PeerLost, softub.Closed])
def test_a_call_ends_when_either_device_does(spawn, device, error):
    home = spawn().make(Home, "register")
    remote = device.import_segment(home.grant())
    home.process.stop()

    async def main():
        end = home.process.kill if error is softub.PeerLost else device.close
        asyncio.get_running_loop().call_soon(end)
        calls = (remote.atomic_async("add", 0, 1) for _ in range(3))
        return await asyncio.gather(*calls, return_exceptions=True)

    assert [type(outcome) for outcome in asyncio.run(main())] == [error] * 3


def test_tasks_on_different_jetties_each_get_every_wake_up(device, remote):
    async def rounds():
        with device.create_jetty() as jetty:
            for number in range(300):
                jetty.post_atomic(remote, "add", 0, 1, wr_id=number)
                (done,) = await jetty.wait_async(timeout=10)
                assert (done.ok, done.wr_id) == (True, number)

    async def main():
        await asyncio.gather(*(rounds() for _ in range(4)))

    asyncio.run(main())
    assert remote.fetch_add(0, 0) == 1200
