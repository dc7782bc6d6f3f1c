import pytest
from support.virtual_pair import RELIABLE_MODES, SCHEMES, Pair


@pytest.fixture
def make_pair():
    pairs = []

    def make(**settings):
        pairs.append(Pair(**settings))
        return pairs[-1]

    yield make
    for pair in pairs:
        pair.close()


@pytest.fixture
def pair(make_pair):
    return make_pair()


@pytest.fixture(params=RELIABLE_MODES)
def mode(request):
    return request.param


@pytest.fixture(params=SCHEMES)
def scheme(request):
    """The Profile fields of each retransmission scheme."""
    return SCHEMES[request.param]
