"""`softub run`: become a program, with softub's libraries in its way."""

import errno
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from softub.cli import _environment
from softub.cli._failure import Failure
from softub.cli._settings import Settings

# As a shell reports them.
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127


def execute(
    command: list[str], settings: Settings, devices: str | None, mooncake: bool
) -> NoReturn:
    program = command[0]
    if not program:
        raise Failure("cannot run a program whose name is empty", _NOT_FOUND)
    variables = callers_environment() | _environment.for_running(settings, devices)
    if mooncake:
        from softub.transfer import python_path

        variables["PYTHONPATH"] = python_path()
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


def check_runnable(program: str) -> None:
    """Fail as `execute` would, for a caller that has something to lose before it gets there."""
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
