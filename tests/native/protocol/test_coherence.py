"""A directory and caches with pages of several sizes, in every order that a seed gives."""

import random
import struct
from collections import deque

import numpy as np
import pytest
from softub._core._testing import Cache, CacheDirectory, Member

SIZE = 2048
MISSING, READABLE, WRITABLE = range(3)
READ, OVERWRITE, _, UPDATE = range(4)
ACQUIRE, GRANT = 1, 4


class Link:
    def __init__(self):
        self.messages, self.room, self.count = deque(), True, 0

    def send(self, message):
        self.messages.append(message)
        self.count += 1


class Node:
    """Its pages follow the cache's calls, and have rubbish while they are missing."""

    def __init__(self, world, start=0, end=SIZE, page=128, origin=0, writes=True):
        self.start, self.end, self.writes = start, end, writes
        self.memory = bytearray(b"?" * SIZE)
        self.rights = np.zeros(SIZE, np.uint8)
        self.needed = range(0)
        self.poisoned = False
        self.up, self.down = Link(), Link()
        self.cache = Cache(self, self.up, start, end - start, origin, page)
        self.member = Member(world.home, self.down, start, end - start, writes)
        world.directory.add(self.member)

    def fill(self, address, data, writable):
        assert not self.rights[address : address + len(data)].any()
        self.memory[address : address + len(data)] = data
        self.rights[address : address + len(data)] = WRITABLE if writable else READABLE

    def protect(self, address, size, on):
        assert self.rights[address : address + size].all()
        self.rights[address : address + size] = READABLE if on else WRITABLE

    def drop(self, address, size):
        assert (self.rights[address : address + size] == READABLE).all()
        self.rights[address : address + size] = MISSING
        self.memory[address : address + size] = b"?" * size

    def is_needed(self, address, size):
        return max(address, self.needed.start) < min(address + size, self.needed.stop)

    def on_answer(self, address, size, poisoned):
        self.poisoned |= poisoned


class World:
    def __init__(self, seed=0):
        self.rng = random.Random(seed)
        self.home = bytearray(self.rng.randbytes(SIZE))
        # What one memory would hold, and where that was lost with a node.
        self.truth = np.array(self.home)
        self.lost = np.zeros(SIZE, bool)
        self.directory = CacheDirectory()
        self.nodes, self.now = [], 0

    def join(self, *args, **options):
        node = Node(self, *args, **options)
        self.nodes.append(node)
        self.directory.open(node.member)
        return node

    def deliver(self, node, link):
        if link is node.down:
            assert node.cache.receive(link.messages.popleft())
            node.cache.proceed()
            return
        assert self.directory.receive(node.member, link.messages.popleft())
        if not node.member.is_listed:
            assert node.cache.has_left
            self.nodes.remove(node)

    def settle(self):
        for node in self.nodes:
            node.needed, node.up.room, node.down.room = range(0), True, True
            node.cache.proceed()
            self.directory.resume(node.member)
        while busy := [(n, k) for n in self.nodes for k in (n.up, n.down) if k.messages]:
            self.deliver(*self.rng.choice(busy))
            self.check()

    def pass_time(self, microseconds):
        self.now += microseconds
        self.directory.tick(self.now)

    def check(self):
        if not self.nodes:
            return
        rights = np.stack([node.rights for node in self.nodes])
        assert not ((rights == WRITABLE).any(0) & ((rights != MISSING).sum(0) > 1)).any()
        for node in self.nodes:
            here = node.rights != MISSING
            assert not (here & self.lost).any()
            assert np.array_equal(np.array(node.memory)[here], self.truth[here])

    def store(self, node, a, b):
        where = a + np.flatnonzero(node.rights[a:b] == WRITABLE)[:: self.rng.choice([1, 1, 3])]
        values = np.frombuffer(self.rng.randbytes(len(where)), np.uint8)
        np.frombuffer(node.memory, np.uint8)[where] = self.truth[where] = values

    def request(self, kind, a, b, source=1, end=True):
        answer = self.directory.admit(source, a, b - a, kind, end, self.now)
        if answer == "go" and kind != OVERWRITE:
            assert not self.lost[a:b].any()
            assert self.home[a:b] == self.truth[a:b].tobytes()
        if answer == "go" and kind != READ:
            self.home[a:b] = data = self.rng.randbytes(b - a)
            self.truth[a:b], self.lost[a:b] = np.frombuffer(data, np.uint8), False
        return answer

    def span(self, start=0, end=SIZE):
        a = self.rng.randrange(start, end)
        return a, min(end, a + self.rng.choice([1, 8, 100, 600]))


def take_a_step(world):
    rng = world.rng
    if len(world.nodes) < 4:
        start, end = rng.choice([(0, SIZE), (0, SIZE), (37, 1500), (900, SIZE - 3)])
        page, origin = rng.choice([64, 128, 512]), rng.choice([0, 0, 64])
        world.join(start, end, page, origin, writes=rng.random() < 0.85)
    node = rng.choice(world.nodes)
    a, b = world.span(node.start, node.end)
    match rng.choices(range(9), [40, 14, 14, 4, 2, 4, 6, 3, 0.4])[0]:
        case 0:
            if (link := rng.choice([node.up, node.down])).messages:
                world.deliver(node, link)
        case 1:
            node.cache.want(a, b - a, node.writes and rng.random() < 0.5, rng.random() < 0.3)
        case 2:
            world.store(node, node.start, node.end)
        case 3:
            node.cache.give_up(a, b - a, rng.random() < 0.5)
        case 4:
            node.cache.evict(a, b - a)
        case 5:
            node.needed = range(a, b) if rng.random() < 0.5 else range(0)
            node.up.room, node.down.room = rng.random() < 0.8, rng.random() < 0.8
            world.directory.resume(node.member)
        case 6:
            assert world.request(rng.choice([READ, OVERWRITE, UPDATE]), a, b) != "poisoned"
        case 7:
            world.pass_time(rng.choice([100, 5000]))
        case 8:
            node.cache.leave() if rng.random() < 0.5 else world.directory.dismiss(node.member)
    node.cache.proceed()
    world.check()


@pytest.mark.parametrize("seed", range(20))
def test_every_node_sees_one_memory_and_every_wait_ends(seed):
    world = World(seed)
    for _ in range(3):
        for _ in range(500):
            take_a_step(world)
        world.pass_time(3_000_000)
        world.settle()
        for node in world.nodes:
            assert not node.cache.awaits(0, SIZE)
            assert not node.cache.is_giving_up(0, SIZE)
            assert not node.poisoned
    for node in world.nodes:
        node.cache.leave()
    world.settle()
    world.pass_time(3_000_000)
    assert world.home == world.truth.tobytes()
    assert world.directory.is_idle


@pytest.mark.parametrize("seed", range(20))
def test_no_byte_that_was_lost_with_a_node_is_ever_read(seed):
    world = World(seed)
    for _ in range(400):
        take_a_step(world)
    world.directory.remove(world.nodes.pop(seed % len(world.nodes)).member)
    for node in world.nodes:
        node.cache.leave()
    world.settle()
    world.pass_time(3_000_000)
    world.lost = np.array(world.home) != world.truth

    reader = world.join()
    for at in range(0, SIZE, 128):
        reader.cache.want(at, 1, False, False)
        world.settle()
        assert world.request(READ, at, at + 128) == ("go" if reader.rights[at] else "poisoned")
    reader.cache.leave()
    world.settle()
    assert world.request(OVERWRITE, 0, SIZE) == world.request(READ, 0, SIZE) == "go"


def test_reading_together_costs_no_message_and_a_page_changes_hands_in_four():
    world = World()
    a, b = world.join(), world.join()

    def messages_for(node, writing):
        before = sum(n.up.count + n.down.count for n in world.nodes)
        node.cache.want(0, 8, writing, False)
        world.settle()
        assert node.rights[0] == (WRITABLE if writing else READABLE)
        return sum(n.up.count + n.down.count for n in world.nodes) - before

    assert [messages_for(node, False) for node in (a, b, a, b)] == [2, 2, 0, 0]
    assert [messages_for(node, True) for node in (a, b, a, a)] == [4, 4, 4, 0]


def test_turns_go_in_order_and_a_request_keeps_its_place_only_for_a_while():
    world = World()
    first, second, third = (world.join() for _ in range(3))
    first.cache.want(0, 8, True, False)
    world.settle()
    assert world.request(UPDATE, 0, 8) == "again"
    for node in (second, third):
        node.cache.want(0, 8, True, False)
        world.settle()
    assert not any(node.rights[0] for node in world.nodes)
    assert world.request(UPDATE, 0, 8) == "go"
    world.pass_time(1)
    assert [len(node.down.messages) for node in (second, third)] == [2, 0]
    world.settle()

    assert world.request(UPDATE, 0, 8) == "again"
    first.cache.want(0, 8, True, False)
    world.settle()
    world.pass_time(10_000)
    world.settle()
    assert first.rights[0] == WRITABLE


def test_a_reduction_that_has_begun_keeps_caches_out_until_it_ends():
    world = World()
    assert world.request(UPDATE, 0, 1000, end=False) == "go"
    node = world.join()
    node.cache.want(0, 8, False, False)
    world.pass_time(1_000_000)
    world.settle()
    assert not node.rights.any()
    assert world.request(UPDATE, 0, 1000) == "go"
    world.pass_time(1)
    world.settle()
    assert node.rights[0]


def test_what_the_homes_program_stores_is_kept_and_comes_with_the_right_to_write():
    world = World()
    node = world.join()
    node.cache.want(0, 8, False, False)
    world.settle()
    world.check = lambda: None
    world.home[:2] = b"hi"
    node.cache.want(0, 8, True, False)
    world.settle()
    assert node.memory[:2] == b"hi"
    node.memory[2:4], world.home[4:6] = b"me", b"ho"
    node.cache.leave()
    world.settle()
    assert world.home[:6] == b"himeho"


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_message_changes_nothing_outside_what_its_sender_may_write(seed):
    rng = random.Random(seed)
    for _ in range(200):
        world = World()
        node = world.join(256, 1024)
        node.cache.want(512, 128, True, False)
        world.settle()
        world.store(node, 0, SIZE)
        node.cache.leave()
        node.cache.proceed()
        message = bytearray(node.up.messages[0])
        for _ in range(rng.randrange(3)):
            message[rng.randrange(40)] = rng.choice([0, 1, 2, 3, 255, rng.randrange(256)])
        before = bytes(world.home)
        world.directory.receive(node.member, bytes(message[: rng.choice([None, None, 10, 30, 99])]))
        assert (world.home[:512], world.home[640:]) == (before[:512], before[640:])
        node.cache.receive(bytes([GRANT]) + message[1:])
        assert not node.rights.any()


def test_a_cache_is_refused_what_its_ticket_does_not_cover():
    world = World()
    node = world.join(256, 1024, writes=False)
    for right, address, size in [(2, 256, 128), (1, 128, 256), (1, 1000, 128), (1, 2**64 - 1, 300)]:
        message = struct.pack("<BB6xQQ", ACQUIRE, right, address, size)
        assert not world.directory.receive(node.member, message)
    assert not node.down.messages
