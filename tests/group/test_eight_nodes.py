"""Eight nodes, each in a network namespace, under load. `make test-group` sets FAULTS to 100."""

import asyncio
import os
import random
import signal

import pytest

from tests.group.network import own_network
from tests.harness import wait_for
from tests.proxy.crowd import LENIENT, Crowd

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(os.getuid() != 0, reason="only root can make network namespaces"),
]
SIZE = 8
FAULTS = int(os.environ.get("FAULTS", 4))
BLOWS = (signal.SIGKILL, signal.SIGKILL, signal.SIGUSR1, signal.SIGSTOP, "supervisor")
FLAGS = (*LENIENT, "--supervisor-hang-timeout=4", "--supervisor-max-hang-timeout=4")


@pytest.fixture
def network():
    with own_network(SIZE) as network:
        yield network


async def test_eight_nodes_survive_faults_and_partitions(network, new_group):
    group, rng = new_group(SIZE, network), random.Random(0)
    group.start(*FLAGS)
    crowd = Crowd(group.site, 32)

    def fault(rank, blow):
        meetings = len(group.meetings())
        if blow == "supervisor":
            group.nodes[rank].process.kill()
            group.nodes[rank].exit_code()
            group.start_node(rank, *FLAGS)
        else:
            group.strike(rank, blow)
        group.serving(meetings + 1)
        assert group.leader.status()["last_fault"]["facts"]["node"] == rank

    def lose_the_link():
        meetings = group.meetings()
        with network.cut_off(3, group.port):
            wait_for(lambda: group.problem_of(3) and group.problem_of(0, seen_by=3))
        wait_for(lambda: not group.problem_of(3))
        assert group.processes() == [node["pid"] for node in meetings[-1]]

    def lose_the_node():
        meetings = len(group.meetings())
        with network.cut_off(5):
            wait_for(lambda: "waiting for node 5" in group.leader.status()["detail"], 60)
            assert group.leader.status()["last_fault"]["root_cause"].startswith("node 5 (")
        group.serving(meetings + 1)

    async def trouble():
        for event in (lose_the_link, lose_the_node):
            await crowd.until_all_are_answered()
            await asyncio.to_thread(event)
        for _ in range(FAULTS):
            await crowd.until_all_are_answered()
            blow = rng.choice(BLOWS)
            await asyncio.to_thread(fault, rng.randrange(blow == "supervisor", SIZE), blow)

    await crowd.ask_during(trouble())
    crowd.assert_lost_nothing()
    assert len(group.meetings()) == FAULTS + 2
    for nodes in group.meetings():
        assert len({("--enforce-eager" in node["argv"]) for node in nodes}) == 1
    group.site.order("stop")
    assert [node.exit_code() for node in group.nodes.values()] == [0] * SIZE
    assert group.processes() == []
