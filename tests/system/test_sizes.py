"""One table of spellings, given to every call, option, variable and file key that takes a size."""

import json
import random
import re
from fractions import Fraction

import pytest
from support.cli import cli  # noqa: F401
from support.keys import KeyFile

import softub
from softub._base import SIZE
from softub._topology import SettingsSection
from softub.kv import KVCache
from softub.memory import Pool
from softub.sim._scenario_file._keys import ModelSection, TaskSection, WorkloadSection
from softub.transfer._settings import Settings

MIB = 1 << 20
SPELLINGS = {
    "2097152": 2 * MIB,
    "2097152B": 2 * MIB,
    "2MiB": 2 * MIB,
    "2mib": 2 * MIB,
    "2M": 2 * MIB,
    "1024k": MIB,
    "1MB": 10**6,
    "2Mb": 2 * 10**6,
    "2000kB": 2 * 10**6,
    "2000KB": 2 * 10**6,
    " +1.5 MiB ": 3 * MIB // 2,
    "1.1MiB": 1_153_433,
    "2.01mb": 2_010_000,
    ".002GB": 2 * 10**6,
    "2e6": 2 * 10**6,
    "2E-6TB": 2 * 10**6,
    "2_000_000": 2 * 10**6,
}
# A command takes a process, so it gets only one binary and one decimal spelling.
FOR_COMMANDS = ["2M", "2.01mb"]
MISTAKES = ["MiB", "2 M B", "2Mi", "2iB", "2PB", "-2MiB", "2e", "2e1000", "0x10", "_2", "2.0.0"]


def cap_of(device):
    with device, pytest.raises(softub.LimitReached) as refusal:
        device.register(bytes(4 * MIB), "r")
    return int(re.search(r"(\d+) that max_registered allows", str(refusal.value))[1])


@pytest.fixture
def readers(monkeypatch, pool_apart):
    """Each gives the bytes that one place takes a text for."""

    def with_variable(name, read):
        def reader(text):
            with monkeypatch.context() as patch:
                patch.setenv(name, text)
                return read()

        return reader

    def short_form(text):
        with softub.sim.start(f"star:hosts=2,max_registered={text}") as fabric:
            return cap_of(fabric.open("host0"))

    def quota(text):
        pool.set_quota("tenant", text)
        return next(t["quota"] for t in pool.describe()["tenants"] if t["name"] == "tenant")

    def region(text):
        with pool.alloc(text) as made:
            return made.size

    def block(text):
        with KVCache(pool, "cache", size="8M", block_bytes=text) as cache:
            nbytes = cache.block_bytes
        KVCache.delete(pool, "cache")
        return nbytes

    def workload(**keys):
        return WorkloadSection(**{"kind": "training-step", "size": 1} | keys)

    with Pool() as pool, softub.sim.start("star:hosts=2") as fabric:
        pool.lend("64M")
        yield {
            "open": lambda text: cap_of(softub.open(max_registered=text)),
            "Fabric.open": lambda text: cap_of(fabric.open("host0", max_registered=text)),
            "its variable": with_variable("SOFTUB_MAX_REGISTERED", lambda: cap_of(softub.open())),
            "slices": with_variable(
                "MC_SLICE_SIZE", lambda: Settings.from_environment().slice_size
            ),
            "short form": short_form,
            "quota": quota,
            "region": region,
            "block": block,
            "buffer": lambda text: SettingsSection(buffer=text).buffer,
            "task": lambda text: TaskSection(source="a", destination="b", size=text).size,
            "workload": lambda text: workload(size=text).size,
            "gradients": lambda text: workload(gradients=text).gradients,
            "pfc": lambda text: ModelSection(pfc={"pause": text, "resume": 1}).pfc.pause,
            "quanta": lambda text: ModelSection(quanta=[text]).quanta[0],
        }


def test_every_call_variable_and_key_reads_the_same_value(readers):
    for place, read in readers.items():
        assert {text: read(text) for text in SPELLINGS} == SPELLINGS, place


def test_every_call_variable_and_key_refuses_the_same_mistakes(readers):
    for read in readers.values():
        for text in (*MISTAKES, "1e999", "9" * 5000, "2\N{MICRO SIGN}B"):
            with pytest.raises(ValueError, match=r"a number|must be from|longer than"):
                read(text)


def test_keys_for_small_sizes():
    for text, size in {"4K": 4096, "4kib": 4096, "4.096kB": 4096, "8_192": 8192}.items():
        model = ModelSection(store_size=text, load_size=text)
        assert SettingsSection(mtu=text).mtu == model.store_size == model.load_size == size


def test_a_lender_lends_the_whole_pages_of_its_size(pool_apart):
    with Pool() as pool:
        for text in ("2M", "2Mb", "2e6", "1024k"):
            pool.lend(text, "lender")
            assert pool.describe()["lenders"][0]["size"] == SPELLINGS[text] // MIB * MIB


def test_a_capture_stops_at_its_size(tmp_path):
    with softub.open() as home:
        ticket = home.alloc(3 * MIB).grant()
        for number, (text, size) in enumerate(SPELLINGS.items()):
            file = tmp_path / f"{number}.pcapng"
            with softub.open(capture=file, capture_limits=f"size={text}") as user:
                user.import_segment(ticket).write(bytes(3 * MIB))
            assert size - (16 << 10) < file.stat().st_size <= size, text


def test_a_key_file_holds_rekey_to_one_mib(tmp_path):
    for number, (text, size) in enumerate(SPELLINGS.items()):
        key = KeyFile(tmp_path / str(number), rekey=text)
        if size >= MIB:
            softub.open(key=key).close()
        else:
            with pytest.raises(softub.InvalidSetting, match="from 1MiB to 64GiB"):
                softub.open(key=key)


@pytest.mark.parametrize("text", FOR_COMMANDS)
def test_every_command_reads_the_same_value(cli, pool_apart, tmp_path, text):  # noqa: F811
    def run(*arguments):
        return json.loads(cli.output(*arguments, "--json"))

    cli.env["SOFTUB_POOL_STORE"] = tmp_path / "pool.db"
    load = "--duration=0.05", "--threads=1", "--batch_size=1"
    sizes = [
        run("pool", "quota", "tenant", text)["quota"],
        run("plan", "link", "--rate=1Gbps", "--rtt=1us", "--size", text)["transfers"][0]["bytes"],
        run("perf", "write_bw", "-n", 1, "-s", text)["results"][0]["bytes"],
        run("perf", "transfer", *load, "--block_size", text, "--buffer_size", text)["block_size"],
        run("sim", "collective", "broadcast", "--topology=star:hosts=2", "--size", text)["size"],
    ]
    assert sizes == [SPELLINGS[text]] * 5


def test_the_arithmetic_is_exact():
    rng = random.Random(0)
    units = {
        "": 1,
        "kB": 10**3,
        "GB": 10**9,
        "TB": 10**12,
        "K": 1 << 10,
        "GiB": 1 << 30,
        "T": 1 << 40,
    }
    for _ in range(2000):
        number = f"{rng.randrange(10 ** rng.randrange(1, 16))}.{rng.randrange(10**6)}"
        number += f"e{rng.randrange(-12, 6)}"
        unit = rng.choice(list(units))
        assert SIZE.read(number + unit) == min(int(Fraction(number) * units[unit]), 2**64 - 1)
    assert SIZE.read("0" * 100 + "1" + "0" * 100 + "e-100T") == 1 << 40


def test_a_float_and_an_mtu_are_sizes_too(cli, pool_apart):  # noqa: F811
    with softub.memory.Pool() as pool:
        pool.set_quota("tenant", 1e9)
        assert pool.describe()["tenants"][0]["quota"] == 10**9
    link = "plan", "link", "--rate=1Gbps", "--rtt=1us", "--mtu"
    assert cli.output(*link, "1K") == cli.output(*link, "1024") != cli.output(*link, "4096")
