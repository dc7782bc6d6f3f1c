import pytest
from support.models import Probe

import softub.fabric
import softub.sim
from softub.hostdev import scan

STAR = "star:hosts=3"


@pytest.fixture(scope="module")
def live():
    with softub.fabric.start(STAR) as fabric:
        yield fabric


@pytest.fixture
def virtual():
    with softub.sim.start(STAR) as fabric:
        yield fabric


@pytest.fixture(params=["virtual", "live"])
def fabric(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def host(fabric):
    with fabric.open("host0") as device:
        yield device


@pytest.fixture
def model(fabric):
    with fabric.open("host1") as device, Probe().serve(device) as served:
        served.device = device
        yield served


@pytest.fixture
def card(model, host):
    (function,) = [each for each in scan(host) if each.eid == model.device.eid]
    with function.claim() as claim:
        yield claim
