"""The docs describe all that is public, and their links lead somewhere."""

import errno
import re
import subprocess
import sys
from importlib import import_module

import pytest
from support import manual
from typer.main import get_command

from softub.cli._commands import build_app

PROSE = {page: manual.FENCED.sub("", page.read_text()) for page in manual.PAGES}
TEXT = "\n".join(page.read_text() for page in manual.PAGES)


def anchors(page):
    headings = re.findall(r"^#+ (.+)", PROSE[page], re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands(command, *words):
    yield words, command
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, *words, name)


@pytest.mark.parametrize("page", manual.PAGES, ids=manual.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PROSE[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(r"\((docs/[\w/-]+\.md)", PROSE[manual.ROOT / "README.md"])
    assert set(listed) == {manual.name(page) for page in manual.ROOT.glob("docs/**/*.md")}


@pytest.mark.parametrize(
    "package",
    ["", ".collectives", ".fabric", ".hostdev", ".kv", ".memory", ".nic", ".sim", ".transfer"],
)
def test_every_public_name_and_member_is_described(package):
    module = import_module(f"softub{package}")
    names = set(module.__all__)
    for name in module.__all__:
        if isinstance(kind := getattr(module, name), type):
            ours = [base for base in kind.__mro__ if base.__module__.startswith("softub")]
            names |= {f"{name}.{it}" for base in ours for it in vars(base) if it[0] != "_"}
    assert [
        name for name in sorted(names) if not re.search(rf"[`.]{name.split('.')[-1]}\b", TEXT)
    ] == []


def test_every_command_and_option_is_described():
    missing = []
    for words, command in commands(get_command(build_app())):
        assert not words or re.search(rf"[`| ]{words[-1]}\b", TEXT), words
        for option in command.params:
            spellings = [it for it in option.opts + option.secondary_opts if it.startswith("-")]
            if spellings and not any(re.search(rf"{it}(?![\w-])", TEXT) for it in spellings):
                missing.append((*words, *spellings))
    assert missing == []


def test_the_chart_is_of_the_table():
    with (manual.ROOT / "docs/reference/speed.md").open() as page:
        drawn = subprocess.check_output(
            [sys.executable, "-m", "benchmarks.chart"], stdin=page, cwd=manual.ROOT
        )
    assert drawn == (manual.ROOT / "docs/reference/speed.svg").read_bytes()


# What any programmer knows, and the names of products.
COMMON = """
    ABI AI AMD API ARP ASCII CA CI CLI CPU CRC CRC30 CSV CUDA DHCP DNS DSCP EPYC FIFO GB GIL GPU
    C11 H100 H200 IPC JAX NVIDIA SIGBUS
    HTML HTTP ICMP ID IP ISA JSON KB L0 L1 MAC MB MIT NFS NIC NUMA POSIX README RPC RX SHA SHA256
    SIGHUP SIGINT SIGKILL SIGSEGV SIGTERM SONAME TB TCP TLS TOML TTL TUN TX UDP UID URL UTF XXH3
"""
# Placeholders in usage lines, and literal values.
LITERAL = "CASE CLR CMD DIR EOR NAME NULL OP P2PHANDSHAKE PORT TEST USER0"


def test_the_glossary_has_every_acronym():
    glossary = PROSE[manual.ROOT / "docs/reference/glossary.md"]
    prose = re.sub(r"`[^`]*`|\]\([^)]*\)", "", "\n".join(PROSE.values()))
    known = {
        *f"{COMMON} {LITERAL}".split(),
        *errno.errorcode.values(),
        *re.findall(r"\w+", glossary),
    }
    assert sorted(set(re.findall(r"\b([A-Z][A-Z0-9]+)s?\b", prose)) - known) == []
