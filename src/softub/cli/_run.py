"""`softub run`: exec a program, with softub's libraries first on its library path."""

import errno
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from softub._core import Settings, program_environment
from softub.cli._failure import BadUsage, Failure
from softub.cli._options import DevicesOption, device_options

# As a shell reports them.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


@device_options()
def run(
    command: Annotated[
        list[str], Argument(metavar="PROGRAM", help="The program and its arguments.")
    ],
    mooncake: Annotated[
        bool,
        Option("--mooncake", help="Make Python's mooncake.engine and mooncake.store softub's."),
    ] = False,
    nixl: Annotated[bool, Option("--nixl", help="Make Python's nixl softub's.")] = False,
    devices: DevicesOption = None,
    *,
    settings: Settings,
) -> None:
    """Run an unmodified URMA or OBMM program on softub.

    Use it as: softub run [OPTIONS] -- PROGRAM [ARGS]...

    The program replaces this process, so signals, stdin and the exit status are its own.
    """
    program = command[0]
    if not program:
        raise Failure("cannot run a program whose name is empty", _NOT_FOUND)
    variables = callers_environment() | variables_for(settings, devices)
    if replaced := [name for name, wanted in (("mooncake", mooncake), ("nixl", nixl)) if wanted]:
        from softub.transfer import python_path

        variables["PYTHONPATH"] = python_path(*replaced)
    if settings.managed_by:
        # A refusal would otherwise surface as the program's own "no device".
        settings.open().close()
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program, command, variables)
    except FileNotFoundError:
        raise Failure(f"cannot run {program}: {_what_is_missing(program)}", _NOT_FOUND) from None
    except OSError as error:
        raise Failure(f"cannot run {program}: {error.strerror}", _CANNOT_EXECUTE) from None


def variables_for(settings: Settings, devices: str | None) -> dict[str, str]:
    if not settings.managed_by and (settings.name or settings.partition):
        raise BadUsage("--name and --partition are for a managed fabric; add --node")
    return program_environment(settings, devices)


def check_runnable(program: str) -> None:
    """Fail as `run` would, so that a caller can check before it overwrites a file."""
    if shutil.which(program):
        return
    if "/" in program and os.path.exists(program):
        raise Failure(f"cannot run {program}: {os.strerror(errno.EACCES)}", _CANNOT_EXECUTE)
    raise Failure(f"cannot run {program}: {_what_is_missing(program)}", _NOT_FOUND)


def callers_environment() -> dict[str, str]:
    """The environment without the LC_CTYPE that Python sets for itself in the C locale."""
    variables = dict(os.environ)
    with suppress(OSError):
        original = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
        variables.pop("LC_CTYPE", None)
        for entry in original:
            if entry.startswith("LC_CTYPE="):
                variables["LC_CTYPE"] = entry.partition("=")[2]
    return variables


def _what_is_missing(program: str) -> str:
    if shutil.which(program):
        return "the interpreter or loader that it names does not exist"
    if "/" in program:
        return "there is no such file"
    hint = f"; for the one in this folder, write ./{program}" if os.path.isfile(program) else ""
    return f"it is not on PATH{hint}"
