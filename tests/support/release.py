"""The first release, in a process of its own. SOFTUB_TEST_RELEASE names its Python."""

import os
import pickle
import subprocess
import sys
import textwrap
from pathlib import Path

PYTHON = os.environ.get("SOFTUB_TEST_RELEASE")

_INTERPRETER = """
import ast, os, pickle, sys, traceback
import softub

answers = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
names = {"softub": softub}
while sys.stdin.buffer.peek():
    source, given = pickle.load(sys.stdin.buffer)
    names.update(given)
    try:
        tree = ast.parse(source)
        last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else None
        exec(compile(tree, "<test>", "exec"), names)
        value = last and eval(compile(ast.Expression(last), "<test>", "eval"), names)
        answer = pickle.dumps((value, None))
    except BaseException:
        answer = pickle.dumps((None, traceback.format_exc()))
    answers.write(answer)
    answers.flush()
"""


class Release:
    """Runs source text with `softub` imported. Variables last from one call to the next."""

    def __init__(self):
        self._process = subprocess.Popen(
            [PYTHON, "-I", "-c", _INTERPRETER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __call__(self, source, /, **variables):
        """Returns the value of the last statement, if that is an expression."""
        pickle.dump((textwrap.dedent(source), variables), self._process.stdin)
        self._process.stdin.flush()
        value, trace = pickle.load(self._process.stdout)
        assert trace is None, f"in the release:\n{trace}"
        return value

    def exit(self):
        """End it as a program ends. Its lenders stay."""
        self._process.stdin.close()
        assert self._process.wait() == 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.__exit__(*exception)


def _command(python, arguments):
    program = Path(python).with_name("softub")
    done = subprocess.run([program, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def release_command(*arguments):
    """The output of the release's `softub`."""
    return _command(PYTHON, arguments)


def current_command(*arguments):
    return _command(sys.executable, arguments)
