"""A program that follows the first release's docs finds every name where they show it."""

import inspect
import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest
from typer.main import get_command

from softub.cli._commands import build_app
from softub.cli._perftest._transfer_command import app as transfer_app

LINES = Path(__file__).with_name("documented_names.txt").read_text().splitlines()[1:]
COMMANDS = [line.split()[1:] for line in LINES if line.startswith("softub ")]
NAMES = [found.groups() for line in LINES if (found := re.match(r"(\S+):([\w.]+)\(?([^)]*)", line))]


def test_every_line_is_checked():
    assert len(COMMANDS) + len(NAMES) == len(LINES) > 400


@pytest.mark.parametrize("package", sorted({package for package, _, _ in NAMES}))
def test_names_and_parameters(package):
    if package == "softub.torch":
        pytest.importorskip("torch")
    module = import_module(package)
    for name, parameters in [entry[1:] for entry in NAMES if entry[0] == package]:
        found = reduce(getattr, name.split("."), module)
        assert name.split(".")[0] in set(module.__all__) & set(dir(module))
        if "." not in name and isinstance(found, type) and package.startswith("softub"):
            assert found.__module__ == package, f"pickles of {name} would name a private module"
        if parameters:
            positional, _, keywords = (re.findall(r"\w+", it) for it in parameters.partition("*"))
            taken = inspect.signature(found).parameters
            in_order = [it.name for it in taken.values() if it.kind != it.KEYWORD_ONLY]
            assert [it for it in in_order if it != "self"][: len(positional)] == positional, name
            assert set(keywords) <= set(taken), name


@pytest.mark.parametrize("words", COMMANDS, ids=lambda words: " ".join(words).split(" -")[0])
def test_commands_and_options(words):
    names = [word for word in words if not word.startswith("-")]
    if names == ["perf", "transfer"]:
        command = get_command(transfer_app)
    else:
        command = reduce(lambda group, name: group.commands[name], names, get_command(build_app()))
    options = {it for option in command.params for it in option.opts + option.secondary_opts}
    assert set(words) - set(names) <= options
