import pytest
from abi.stock.programs import figures, lines_with

PORT = 21115
ITERATIONS = 200
MODES = {"rm": 0, "rc": 1}
OPTIONS = {"events": "-e", "immediates": "--enable_imm", "jetties": "-J 4", "both_ways": "-B"}
# The program refuses the other combinations.
TAKES = {
    "read_lat": ["events"],
    "write_lat": ["immediates"],
    "send_lat": ["events", "immediates"],
    "atomic_lat": ["events"],
    "read_bw": ["events", "jetties", "both_ways"],
    "write_bw": ["immediates", "jetties", "both_ways"],
    "send_bw": ["events", "immediates", "jetties", "both_ways"],
    "atomic_bw": ["events", "jetties", "both_ways"],
}


def cases():
    """Each test plain, with each option alone, and with all its options."""
    for test, names in TAKES.items():
        for chosen in dict.fromkeys([(), *((name,) for name in names), tuple(names)]):
            options = " ".join(OPTIONS[name] for name in chosen)
            yield pytest.param(test, options, id="-".join([test, *chosen]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("test", "options"), list(cases()))
def test_gives_figures(sites, test, options, mode):
    run(sites, test, f"-p {MODES[mode]} {options}")


@pytest.mark.parametrize(
    ("test", "options"),
    [
        ("send_lat", "-p 2"),
        ("send_bw", "--ctp -s 4096"),
        ("send_bw", "--enable_credit"),
        ("send_lat", "-I 64 -s 64"),
        ("send_bw", "--sge_num 2"),
        ("write_bw", "--sge_num 4"),
        ("read_bw", "--sge_num 4"),
        ("write_bw", "--enable_notify"),
        ("write_bw", "-l 8 -Q 8"),
        ("write_bw", "--tp_aware"),
        ("write_bw", "-K 1"),
        ("write_bw", "-b -f"),
        ("send_bw", "-b -f"),
        ("read_bw", "-b"),
        ("atomic_bw", "-A faa"),
    ],
)
def test_takes_other_options(sites, test, options):
    run(sites, test, options)


def run(sites, test, options):
    here, there = sites
    command = f"urma_perftest {test} -d udma0 -P {PORT} -n {ITERATIONS} {options}"
    server = here.start(f"{command} --bind_ip {here.address}")
    server.await_listening(PORT)
    output = there.start(f"{command} -S {here.address}").finish()

    # The latency tests exit with 0 whatever happened in their threads.
    assert not lines_with("(?i)failed", output + server.finish())
    row = figures(output)
    assert row["iterations"] >= ITERATIONS
    assert row["t_median[us]" if test.endswith("_lat") else "BW_average[MB/sec]"] > 0
