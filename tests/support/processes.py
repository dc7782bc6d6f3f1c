"""Running functions, objects and scripts in other processes."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

# Only a test that is failing waits this long.
MAX_WAIT = 60

# Forking from a server that has never opened a device is as clean as a new interpreter, and saves
# each process its imports.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["asyncio", "numpy", "pytest", "softub._core._device"])


class Process:
    """Another process, which sleeps in a read between the calls that it is given.

    Functions must be defined at the top of a module; arguments and results must pickle.
    """

    def __init__(self):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def start(self, function, /, *args, **kwargs):
        """Begin a call, whose outcome `result` collects."""
        self._pipe.send((function, args, kwargs))

    def result(self, timeout=MAX_WAIT):
        if not self._pipe.poll(timeout):
            raise AssertionError(f"process {self.pid} gave no result in {timeout} s")
        try:
            value, trace = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join(MAX_WAIT)
            raise AssertionError(f"process {self.pid} died: {self._process.exitcode}") from None
        if trace is not None:
            raise value from RuntimeError(f"in process {self.pid}:\n{trace}")
        return value

    def call(self, function, /, *args, **kwargs):
        self.start(function, *args, **kwargs)
        return self.result()

    def make(self, factory, /, *args, **kwargs):
        """Keep `factory(...)` in the process, and return a proxy for its methods."""
        return Proxy(self, self.call(_keep, factory, args, kwargs))

    def stop(self):
        stop(self.pid)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.resume()

    def kill(self):
        """SIGKILL it, and wait until it has gone."""
        if self._process.is_alive():
            self._process.kill()
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
        self._pipe.close()


class Proxy:
    """Calls the methods of an object that lives in `process`."""

    def __init__(self, process, index):
        self.process = process
        self._index = index

    def start(self, method, /, *args, **kwargs):
        """Begin a call, whose outcome `process.result` collects."""
        self.process.start(_invoke, self._index, method, args, kwargs)

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args, **kwargs: self.process.call(_invoke, self._index, method, args, kwargs)


def run_script(source, *arguments, env=None):
    """Run Python source in a new interpreter, for what depends on how one starts or exits."""
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=MAX_WAIT,
    )


def send_stderr_to(path):
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), 2)


def stop(pid):
    """SIGSTOP it, and wait until every one of its threads has stopped."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: is_stopped(pid))


def is_stopped(pid):
    try:
        statuses = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
    except (FileNotFoundError, ProcessLookupError):  # a thread was ending
        return False
    return all("\nState:\tT" in status for status in statuses)


def wait_until(condition, timeout=MAX_WAIT):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.002)


_kept = []


def _keep(factory, args, kwargs):
    _kept.append(factory(*args, **kwargs))
    return len(_kept) - 1


def _invoke(index, method, args, kwargs):
    return getattr(_kept[index], method)(*args, **kwargs)


def _serve(pipe, environment):
    os.environ.clear()
    os.environ.update(environment)
    # pytest names test modules from the repository's root.
    sys.path.append(str(Path(__file__).parents[2]))
    while True:
        try:
            function, args, kwargs = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((function(*args, **kwargs), None))
        except BaseException as error:
            # pytest's own failures do not pickle.
            sent = error if isinstance(error, Exception) else AssertionError(repr(error))
            pipe.send((sent, traceback.format_exc()))
