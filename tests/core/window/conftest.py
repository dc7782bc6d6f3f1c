import mmap
from contextlib import ExitStack

import pytest
from support.processes import MAX_WAIT
from support.windows import MIB, PAGE, filled_home

import softub


@pytest.fixture(autouse=True)
def _usual_pages():
    if mmap.PAGESIZE != PAGE:
        pytest.skip("needs pages of 4 KiB")


@pytest.fixture(params=["shared", "paged", "explicit"])
def kind(request):
    return request.param


@pytest.fixture(params=["paged", "explicit"])
def cache_kind(request):
    return request.param


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def new_home(stack):
    """Makes a Home in this process."""

    def make(*args, **kwargs):
        home = filled_home(*args, **kwargs)
        stack.enter_context(home.device)
        return home

    return make


@pytest.fixture
def home(new_home):
    return new_home(MIB)


@pytest.fixture
def connect(stack):
    """Imports a ticket on a new device, on the path that gives windows of `kind` by nature."""

    def connect(ticket, kind="paged", **settings):
        settings = {
            "path": "direct" if kind == "shared" else "wire",
            "timeout": MAX_WAIT / 2,
        } | settings
        return stack.enter_context(softub.open(**settings)).import_segment(ticket)

    return connect
