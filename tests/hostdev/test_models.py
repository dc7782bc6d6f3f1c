"""Registers, DMA, interrupts and claims, live and in virtual time."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv6Address

import pytest
from support.homes import pattern
from support.models import Probe
from support.processes import MAX_WAIT, wait_until

import softub
import softub.sim
from softub.hostdev import DeviceFailed, Model, Register, scan


def copy(card, source, destination, nbytes, register=Probe.copy):
    card.write(Probe.source, source)
    card.write(Probe.destination, destination)
    card.write(register, nbytes)


def test_a_scan_finds_models_by_their_configuration_space(fabric, host, model):
    class Disk(Model):
        class_code = 0x01

    with fabric.open("host2"), fabric.open("host0", name="disk") as other, Disk().serve(other):
        disk, probe = sorted(scan(host), key=lambda each: each.class_code)
        assert (disk.name, disk.node, disk.size, disk.vendor_id) == ("disk", "host0", 0, 0xFFFF)
        assert (probe.vendor_id, probe.device_id, probe.revision) == (0x1234, 0xABCD, 3)
        assert (probe.serial, probe.vectors, probe.size) == (Probe.serial, 4, 0x3C)
        assert probe.guid == 0x1234_ABCD_31_000000_1122_3344_5566_7788
        assert scan(host, class_code=0x04) == scan(host, class_code=0x0204) == [probe]
        assert scan(host, vendor_id=0x1234, device_id=0xABCD) == [probe]
        assert scan(host, name="disk") == [disk]
        assert scan(host, class_code=0x0104) == scan(host, vendor_id=0x1234, device_id=1) == []


def test_configuration_space_is_where_the_specification_has_it(card, host, model):
    read = card.function.read_config

    def number(address):
        return sum(read(address + n) << 32 * (3 - n) for n in range(4))

    assert number(0x0E) == card.function.guid
    assert number(0x12) == int(IPv6Address(model.device.eid))
    assert number(0x27) == int(IPv6Address(host.eid))
    assert [read(0x1A), read(0x2B)] == [int(model.device.address, 16), int(host.address, 16)]
    assert [read(0x1_0029), read(0x1_002E), read(0x1_002F)] == [0x0204, 1, 1]
    # Undefined words, and the secret for DMA.
    assert [read(0x77), read(0x1_0077), read(0x1_F000)] == [0, 0, 0]


def test_registers_hold_values_and_reads_have_side_effects(card, model):
    assert card.read(Probe.scratch) == 7
    for register, value in (Probe.scratch, 2**64 - 2), (Probe.byte, 0xFE), (Probe.half, 0xBEEF):
        card.write(register, value)
        assert card.read(register) == card.read(register.offset, size=register.size) == value
    assert (model.scratch, model.byte, model.half) == (2**64 - 2, 0xFE, 0xBEEF)
    assert [card.read(Probe.counter) for _ in range(3)] == [1, 2, 3]
    for value in range(100):
        card.write(0x10, value)
    assert [card.read(0x10) for _ in range(100)] == list(range(100))


@pytest.mark.parametrize("fabric", ["live"], indirect=True)
def test_threads_have_each_access_carried_out_once_and_get_their_own_vector(card):
    def work(vector):
        counts = []
        for _ in range(25):
            counts.append(card.read(Probe.counter))
            card.write(Probe.signal, vector)
            assert card.wait(vector) == vector
        assert counts == sorted(counts)
        return counts

    with ThreadPoolExecutor(4) as pool:
        assert sorted(n for counts in pool.map(work, range(4)) for n in counts) == [*range(1, 101)]


def test_an_access_that_fits_no_register_reaches_no_handler(card, model):
    for offset, size in (0x100, 4), (0x04, 4), (0x0C, 2), (0x08, 8), (Probe.signal.offset, 4):
        with pytest.raises(softub.RequestFailed, match=f"no register of {size} bytes"):
            card.read(offset, size=size)
    with pytest.raises(softub.RequestFailed, match=r"write of counter \(0xc\)"):
        card.write(Probe.counter, 5)
    with pytest.raises(ValueError, match="256 does not fit"):
        card.write(Probe.byte, 256)
    with pytest.raises(ValueError, match="multiple of 4"):
        card.read(0x0E)
    assert card.read(Probe.counter) == 1


@pytest.mark.parametrize("size", [1, 4096, 300_001])
def test_dma_moves_the_bytes_before_the_interrupt_comes(card, size):
    data, out = pattern(size, size), bytearray(size)
    copy(card, card.map(data, "r").address, card.map(out, "w").address, size, Probe.copy_later)
    assert card.wait() == 1
    assert out == data


def test_dma_reaches_only_what_is_mapped_for_it(card, host):
    memory = mmap.mmap(-1, 300)
    memory[:] = before = bytes(pattern(300, 1))
    view = memoryview(memory)
    middle, fixed = card.map(view[100:200]), card.map(bytes(100), "r")
    closed, blind = card.map(view[:50]), card.map(view[250:], "w")
    closed.close()
    segment = host.alloc(100)
    granted = segment.grant().address
    cases = [
        ("write", fixed.address, middle.address + 1, 100),
        ("write", fixed.address, middle.address - 1, 1),
        ("write", fixed.address, closed.address, 1),
        ("write", fixed.address, granted, 8),
        ("write", fixed.address, 0, 4),
        ("write", middle.address, fixed.address, 1),
        ("read", blind.address, middle.address, 1),
        ("read", middle.address + 100, middle.address, 1),
        ("read", 2**64 - 1, middle.address, 2),
    ]
    for verb, source, destination, nbytes in cases:
        with pytest.raises(DeviceFailed, match=f"AccessDenied: DMA {verb} .* has not mapped"):
            copy(card, source, destination, nbytes)
    assert memory[:] == before
    assert segment.buffer == bytes(100)
    # The last never leaves the model's device.
    assert host.counters()["access_denied"] == len(cases) - 1
    copy(card, fixed.address, middle.address, 100)
    assert memory[:] == before[:100] + bytes(100) + before[200:]
    with pytest.raises(ValueError, match="mapped for it already"):
        card.map(view[199:201])


def test_one_model_cannot_reach_what_is_mapped_for_another(fabric, card, host):
    mine = bytearray(b"mine")
    address = card.map(mine).address
    with fabric.open("host2", name="second") as device:
        Probe().serve(device)
        with scan(host, name="second")[0].claim() as second, pytest.raises(DeviceFailed):
            copy(second, second.map(b"ours", "r").address, address, 4)
    assert mine == b"mine"


def test_masked_vectors_stay_pending_and_come_once(card, model):
    card.mask(0, 2)
    for vector in 2, 2, 3, 3, 1:
        card.write(Probe.signal, vector)
    assert card.pending == [2]
    assert [card.wait(1), card.wait()] == [1, 3]
    with pytest.raises(softub.Timeout, match="unmask it"):
        card.wait(timeout=0.01)
    card.unmask()
    assert card.wait() == 2
    assert card.pending == []
    with pytest.raises(softub.Timeout, match="none came"):
        card.wait(timeout=0)
    model.interrupt(0)  # from outside a handler
    assert card.wait(0, 1) == 0
    with pytest.raises(ValueError, match="no vector 4"):
        card.wait(4)


def test_an_exception_in_a_model_reaches_the_host_and_the_model_goes_on(card, caplog):
    with pytest.raises(DeviceFailed, match=r"broken \(0x30\) raised RuntimeError: no gear 9 in Kö"):
        card.write(Probe.broken, 9)
    assert "in fail" in caplog.text
    with pytest.raises(DeviceFailed, match="4294967296 does not fit"):
        card.read(Probe.broken)
    card.mask()
    card.write(Probe.copy_later, 4)
    with pytest.raises(DeviceFailed, match="finish raised AccessDenied: DMA read of 4 bytes"):
        card.wait(1)
    assert card.read(Probe.counter) == 1


def test_one_host_has_a_model_at_a_time_and_finds_it_reset(fabric, card, model, host):
    card.write(Probe.scratch, 1)
    memory = bytearray(4)
    address = card.map(memory).address
    with fabric.open("host2") as other:
        (function,) = scan(other)
        with pytest.raises(softub.AccessDenied, match="another host has claimed it"):
            function.claim()
        with pytest.raises(softub.AccessDenied, match="this host has it already"):
            card.function.claim()
        assert (card.read(Probe.scratch), model.resets) == (1, 1)
        card.close()
        memory.extend(b"no longer pinned")
        assert host.counters()["registered_bytes"] == 0
        with pytest.raises(softub.AccessDenied, match="no host has claimed"):
            model.dma_write(address, b"late")
        with pytest.raises(softub.Closed):
            card.read(Probe.scratch)
        assert function.claim().read(Probe.scratch) == 7
    assert model.resets >= 3


def test_a_closed_model_is_reported_and_its_device_can_serve_another(card, model, host):
    model.close()
    with pytest.raises(softub.PeerLost, match="its model has been closed"):
        card.wait()
    with pytest.raises(softub.PeerLost, match="its model has been closed"):
        card.read(Probe.counter)
    assert scan(host) == []
    with Probe().serve(model.device):
        with pytest.raises(softub.AccessDenied, match="does not hold its claim"):
            card.read(Probe.counter)
        with pytest.raises(ValueError, match="already serves a model"):
            Probe().serve(model.device)
        card.close()
        assert card.function.claim().read(Probe.counter) == 1


@pytest.mark.parametrize("fabric", ["virtual"], indirect=True)
def test_a_hung_model_times_out_in_virtual_time(fabric, card, host):
    start = fabric.now
    with pytest.raises(softub.PeerLost, match=r"write of stall .* no handler hangs"):
        card.write(Probe.stall, 1000)
    assert host.timeout <= fabric.now - start <= 1.26 * host.timeout
    fabric.sleep(1)
    assert card.read(Probe.counter) == 1


def test_a_handler_that_blocks_cannot_stop_virtual_time_for_good(virtual):
    model = Probe()
    model.max_turn = 1
    model.serve(device := virtual.open("host1"))
    card = scan(virtual.open("host0"))[0].claim()
    with pytest.raises(DeviceFailed, match="model Probe has kept virtual time still for 1 s"):
        card.write(Probe.hang, 1)
    with pytest.raises(softub.PeerLost, match="its model has been closed"):
        card.read(Probe.counter)
    card.close()

    # Its thread wakes, and ends, while the device has a successor.
    Probe().serve(device)
    model.release()
    model._Model__server._thread.join(MAX_WAIT)
    card = card.function.claim()
    card.write(Probe.stall, 1)
    assert card.read(Probe.counter) == 1


def test_closing_ends_a_model_that_is_asleep(virtual):
    threads = threading.active_count()
    model = Probe().serve(virtual.open("host1"))
    model.later(lambda: model.sleep(1000))
    virtual.sleep(1)
    model.close()
    assert virtual.now < 2
    wait_until(lambda: threading.active_count() <= threads)


@pytest.mark.parametrize("settings", ["mtu=1024", "congestion=dcqcn", "balancing=packet"])
def test_dma_of_several_models_at_once_under_other_settings(settings):
    with softub.sim.start(f"clos:hosts=4,leaves=2,spines=2,{settings}") as fabric:
        for node in "host1", "host2", "host3":
            Probe().serve(fabric.open(node))
        cards = [each.claim() for each in scan(fabric.open("host0"))]
        data, outs = pattern(1 << 20), [bytearray(1 << 20) for _ in cards]
        for card, out in zip(cards, outs, strict=True):
            addresses = card.map(data, "r").address, card.map(out, "w").address
            copy(card, *addresses, len(out), Probe.copy_later)
        assert [card.wait() for card in cards] == [1, 1, 1]
        assert outs == [data] * 3


def test_a_model_that_closes_itself_answers_first(fabric, host):
    class Switch(Model):
        power = Register(0)

        @power.on_write
        def switch_off(self, _):
            self.close()

    with fabric.open("host1") as device:
        Switch().serve(device)
        card = scan(host)[0].claim()
        card.write(Switch.power, 0)
        with pytest.raises(softub.PeerLost, match="its model has been closed"):
            card.wait()


def test_models_work_side_by_side_in_virtual_time_and_a_run_repeats():
    class Timer(Model):
        delay = Register(0)

        @delay.on_write
        def arm(self, microseconds):
            self.later(self.ring, microseconds / 2e6)
            self.delay = microseconds

        def ring(self):
            self.sleep(self.delay / 2e6)
            self.interrupt()

    def run():
        with softub.sim.start("star:hosts=3", trace=True) as fabric:
            for node in "host1", "host2":
                Timer().serve(fabric.open(node))
            slow, fast = (each.claim() for each in scan(fabric.open("host0")))
            start = fabric.now
            slow.write(Timer.delay, 900)
            fast.write(Timer.delay, 300)
            times = [fabric.now - start]
            for timer in fast, slow:
                timer.wait()
                times.append(fabric.now - start)
            return times, fabric.trace()

    times, trace = run()
    assert times == pytest.approx([0, 300e-6, 900e-6], abs=10e-6)
    assert run() == (times, trace)


def test_a_subclass_overrides_handlers_without_changing_its_base(virtual):
    class Variant(Probe):
        def count(self):
            return 99

        @Probe.scratch.on_read
        def double(self):
            return 2 * self.scratch

    Probe().serve(virtual.open("host1"))
    Variant().serve(virtual.open("host2"))
    cards = [each.claim() for each in scan(virtual.open("host0"))]
    assert [(c.read(Probe.counter), c.read(Probe.scratch)) for c in cards] == [(1, 7), (99, 14)]


def test_mistakes_in_a_model_are_named(virtual):
    class Overlapping(Probe):
        extra = Register(0x04)

    class Shadowed(Model):
        status = Register(0)

        @status.on_read
        def status(self):
            return 0

    class Crowded(Model):
        vectors = 33

    class Unready(Model):
        def reset(self):
            raise OSError

    device = virtual.open("host0")
    for model, text in (Overlapping, "overlap"), (Shadowed, "another name"), (Crowded, "vectors"):
        with pytest.raises(ValueError, match=text):
            model().serve(device)
    with pytest.raises(softub.Closed, match="call serve"):
        Probe().interrupt()
    with softub.open() as flat, pytest.raises(softub.PathUnavailable, match="managed fabric"):
        Probe().serve(flat)
    Unready().serve(device)
    with pytest.raises(DeviceFailed, match=r"reset\(\) raised"):
        scan(virtual.open("host1"))[0].claim()


@pytest.mark.parametrize("name", ["reset", "interrupt", "close"])
def test_a_register_cannot_hide_a_method(name):
    with pytest.raises(ValueError, match=rf"hides Model\.{name}\(\)"):
        type("Card", (Model,), {name: Register(0)})


def test_functions_that_a_call_would_not_run_are_refused(model):
    async def awaits(*_):
        pass

    def yields(*_):
        yield

    def as_reset(function):
        type("Card", (Model,), {"reset": function})

    for give in Register(0).on_write, Register(0).on_read, model.later, as_reset:
        for function in awaits, yields:
            with pytest.raises(TypeError, match="is async or yields"):
                give(function)


def test_a_value_given_before_serving_is_the_reset_value(virtual):
    class Sized(Model):
        capacity = Register(0, reset=1)

        def __init__(self, capacity):
            self.capacity = capacity

    model, device, host = Sized(7), virtual.open("host1"), virtual.open("host0")
    for _ in range(2):
        with model.serve(device):
            card = scan(host)[0].claim()
            assert card.read(Sized.capacity) == 7
            card.write(Sized.capacity, 9)
        card.close()


@pytest.mark.parametrize("fabric", ["virtual"], indirect=True)
def test_a_claim_has_a_limited_number_of_mappings(card):
    memory = memoryview(bytearray(65_537))
    mappings = [card.map(memory[n : n + 1]) for n in range(65_536)]
    with pytest.raises(softub.LimitReached, match="65,536 mappings"):
        card.map(memory[-1:])
    mappings[0].close()
    card.map(memory[-1:])
