"""The entry point: it turns failures and signals into one line and an exit status."""

import signal
import sys
from types import FrameType

from softub.cli._failure import EXPECTED, Failure, describe
from softub.cli._passwords import hide_password


class _Stopped(BaseException):
    """Unwinds a command, so that it ends its children. Typer would swallow KeyboardInterrupt."""


def _stop(number: int, _frame: FrameType | None) -> None:
    raise _Stopped(number)


def main() -> None:
    """Run the command that `sys.argv` names, and exit."""
    try:
        for number in (signal.SIGINT, signal.SIGTERM):
            # A signal that the caller ignores stays ignored, also in what `run` starts.
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, _stop)
        if sys.argv[1:2] not in (["run"], ["capture"]):  # whose arguments are another program's
            sys.argv[1:] = map(hide_password, sys.argv[1:])
        if sys.argv[1:3] == ["sim", "run"]:
            from softub._core import dedicate_process
            from softub.cli._sim._run import run_if_plain

            dedicate_process()
            run_if_plain(sys.argv[3:])
        if sys.argv[1:3] == ["perf", "transfer"]:  # which shares few options with the other tests
            from softub.cli._perftest import _transfer_command

            _transfer_command.app(sys.argv[3:], prog_name="softub perf transfer")
        from softub.cli._commands import build_app

        build_app(*sys.argv[1:2])(prog_name="softub")
    except _Stopped as stop:
        (number,) = stop.args
        signal.signal(number, signal.SIG_DFL)
        print("softub: interrupted", file=sys.stderr, flush=True)
        # A shell leaves its loop only if the command died of the signal.
        signal.raise_signal(number)
        sys.exit(128 + number)  # process 1 of a container is immune to it
    except EXPECTED as error:
        print(f"softub: {describe(error)}", file=sys.stderr)
        sys.exit(error.status if isinstance(error, Failure) else 1)
