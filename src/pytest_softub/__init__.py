"""Fixtures for testing programs on softub.

pytest loads this in every run, so it lives outside the softub package and imports that only when a
test asks for a fixture.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from pytest_softub._program import Program

if TYPE_CHECKING:
    import softub

__all__ = ["Program", "softub_device", "softub_program"]


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "softub(**settings): the arguments of softub.open() for softub_device"
    )


@pytest.fixture
def softub_device(request: pytest.FixtureRequest) -> Iterator["softub.Device"]:
    """A device, closed after the test. `@pytest.mark.softub(...)` gives the arguments of open()."""
    import softub

    settings: dict[str, Any] = {}
    for marker in request.node.iter_markers("softub"):  # the closest first
        if marker.args:
            raise TypeError("pytest.mark.softub takes keywords only, as in softub(path='wire')")
        settings = marker.kwargs | settings
    with softub.open(**settings) as device:
        yield device


@pytest.fixture
def softub_program() -> Iterator[Callable[..., Program]]:
    """Starts a `Program`, with the same arguments. What still runs after the test is killed."""
    with ExitStack() as programs:

        def start(*args: Any, **options: Any) -> Program:
            program = programs.enter_context(Program(*args, **options))
            programs.callback(program.kill)
            return program

        yield start
