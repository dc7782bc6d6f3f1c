from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
from support import namespaces
from support.keys import KeyFile
from support.libraries import compiled
from support.processes import Process
from support.sharers import Sharer

LOSS_PERCENT = 2
# The host of each node. The Home is on host 0, and is itself the first node there.
PLACES = {"one host": [0, 0, 0], "three borrowers": [1, 2, 3], "mixed": [0, 0, 0, 1, 2]}


@dataclass
class Cluster:
    home: object
    nodes: list
    # A borrower that runs no program.
    outsider: object
    hosts: list

    @contextmanager
    def mapping(self, **options):
        """All map a new segment of zeros."""
        ticket = self.home.lend()
        for each in (*self.nodes, self.outsider):
            each.attach(ticket, **options)
        yield
        for each in (*self.nodes, self.outsider):
            each.detach()

    def start(self, program, arguments=None, **options):
        """`arguments` has one for each node."""
        for number, node in enumerate(self.nodes):
            own = [arguments[number]] if arguments else []
            node.start("run", program, *own, node=number, nodes=len(self.nodes), **options)

    def results(self):
        return [node.process.result() for node in self.nodes]

    def run(self, program, **options):
        self.start(program, **options)
        return self.results()

    def dropped(self):
        return sum(host.dropped() for host in self.hosts)


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return compiled(
        Path(__file__).with_name("pthread_locks.c"), tmp_path_factory.mktemp("programs")
    )


@pytest.fixture
def new_cluster(library, tmp_path):
    """Starts nodes on hosts that have a key and lose packets."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    key = KeyFile(tmp_path / "key").path

    def new_cluster(place, userfaultfd=True):
        def start(host):
            process = host.adopt(stack.enter_context(Process()))
            return process.make(Sharer, library, userfaultfd, address=host.address, key=key)

        hosts = stack.enter_context(namespaces.bridged_hosts(3))
        for host in hosts:
            host.drop_udp(LOSS_PERCENT)
        home, numbers = start(hosts[0]), PLACES[place]
        nodes = [home if numbers[0] == 0 else start(hosts[numbers[0]])]
        nodes += [start(hosts[number]) for number in numbers[1:]]
        return Cluster(home, nodes, start(hosts[max(numbers)]), hosts)

    with ExitStack() as stack:
        yield new_cluster


@pytest.fixture(params=[True, False], ids=["userfaultfd", "seccomp"])
def userfaultfd(request):
    return request.param


@pytest.fixture(params=["three borrowers", "mixed"])
def cluster(request, new_cluster, userfaultfd):
    return new_cluster(request.param, userfaultfd)
