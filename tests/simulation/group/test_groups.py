"""Runs the first scenarios of groups, and shows that the simulation finds bugs that are put in."""

from dataclasses import replace

import pytest

from tests.simulation.group.check import check
from tests.simulation.group.scenario import draw
from tests.simulation.group.world import GroupWorld
from vllm_supervisor.core.group import blame
from vllm_supervisor.core.group.state import Peer
from vllm_supervisor.core.service import following, leading


@pytest.mark.parametrize("part", range(2))
def test_the_invariants_hold(part):
    for seed in range(part, 30, 2):
        report = check(draw(seed))
        assert report is None, report


def test_sixteen_nodes_on_a_bad_network_always_give_the_same_timeline():
    scenario = replace(draw(1), size=16, loss=0.15)
    first, second = (GroupWorld(scenario).run() for _ in range(2))
    assert (first.error, first.timeline) == (None, second.timeline)


def launch_before_all_are_clean(patch):
    def missing(service, leader):
        return (peer.status for peer in leader.peers if peer.problem)

    patch.setattr(leading, "_missing_nodes", missing)


def ignore_the_steps(patch):
    patch.setattr(following, "_own_rungs", lambda engine, order: ())


def take_a_lost_link_for_a_fault(patch):
    patch.setattr(Peer, "was_replaced", property(lambda peer: not peer.is_connected))


def always_blame_the_leader(patch):
    of_node = blame.of_node
    patch.setattr(blame, "of_node", lambda fault, rank, host: of_node(fault, 0, host))


def never_clean_up(patch):
    patch.setattr(following, "_clean_up", lambda turn, follower: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "violation"),
    [
        (launch_before_all_are_clean, "are not clean"),
        (ignore_the_steps, "different steps"),
        (take_a_lost_link_for_a_fault, "a lost link has ended"),
        (always_blame_the_leader, "} failed"),
        (never_clean_up, "waits for ever"),
    ],
)
def test_a_bug_is_found(bug, violation, monkeypatch):
    bug(monkeypatch)
    assert any(violation in (check(draw(seed), lines=1) or "") for seed in range(200))
