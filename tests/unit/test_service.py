"""The rules for two engines, in the cases that a simple fault does not reach."""

import pytest

from tests.unit.machine import DAY, EXITED, Run, diagnosis
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.events import Exit, Launch, Wake
from vllm_supervisor.core.machine.table import Dropped
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import step
from vllm_supervisor.core.service.events import CheckRoom, RoomChecked, TrafficSeen
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.settings import Settings


class Pair:
    """Launch 1 and launch 2 have started. With `asleep`, launch 1 is the sleeper."""

    def __init__(self, standby="awake", **settings):
        command, self.now = recognise(["vllm", "serve", "m"], {})[1], 0
        settings = Settings(proxy=True, standby=standby, **settings)
        self.service, self.reasons = step.begin(settings, command, History(), 0).service, []
        if standby == "awake":
            self.send(events.Ready(1), RoomChecked(None), events.Ready(2))
        else:
            self.send(events.FellAsleep(1), events.Ready(2))

    def send(self, *sent):
        """Return the types of the effects."""
        effects = []
        for event in sent:
            decisions = step.step(self.service, event, self.now)
            assert not isinstance(decisions, Dropped), decisions
            self.service = decisions[-1].service
            self.reasons += (each.transition.reason for each in decisions if each.transition)
            effects += (type(each.effect) for each in decisions if each.effect)
        return effects

    def fail(self, launch, kind=FaultKind.DEVICE_FAULT, survivors=(), **facts):
        found = events.Diagnosed(launch, diagnosis(kind, **facts), has_exited=True)
        return self.send(
            events.Faulted(launch, EXITED), found, events.Terminated(launch, survivors)
        )

    def wait(self, seconds, **traffic):
        self.now += seconds
        return self.send(TrafficSeen(**traffic))


def test_a_hardware_fault_leaves_the_other_engine_serving_and_is_tried_again_later():
    pair = Pair()
    assert Exit not in pair.fail(1, FaultKind.HARDWARE_FAULT, xid=79)
    assert (pair.service.primary.launch, pair.service.history.failures) == (2, 0)
    assert "hardware_fault" in pair.service.standby_problem
    assert pair.wait(800) == []
    assert pair.wait(101) == [CheckRoom]


def test_a_slot_whose_processes_outlive_the_kill_is_never_used_again():
    pair = Pair()
    assert Launch not in pair.fail(1, survivors=("VLLM::Worker",))
    assert pair.wait(DAY) == []
    assert pair.service.state == "serving"


def test_a_sleeper_is_not_woken_on_broken_hardware_and_is_gone_before_the_exit():
    pair = Pair("asleep")
    assert not {Wake, Exit} & set(pair.fail(2, FaultKind.HARDWARE_FAULT, xid=79))
    assert pair.send(events.Terminated(1)) == [Exit]
    assert (pair.service.exit_code, pair.reasons[-1]) == (69, "gave_up")


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_stop_waits_for_both_engines(order):
    pair = Pair()
    pair.send(events.StopAsked("SIGTERM"))
    assert [pair.send(events.Terminated(launch)) for launch in order] == [[], [Exit]]
    assert pair.reasons[-2:] == ["stop_asked", "stopped"]


def test_while_paused_the_standby_takes_over_but_nothing_is_launched():
    pair = Pair()
    pair.send(events.PauseAsked())
    assert Launch not in pair.fail(1) + pair.wait(DAY)
    assert pair.service.active.launch == 2
    assert Launch in pair.send(events.ResumeAsked(), events.Terminated(1))


def test_a_restart_works_while_paused_and_replaces_the_sleeper():
    pair = Pair("asleep")
    pair.send(
        events.PauseAsked(), events.RestartAsked(), events.Terminated(1), events.Terminated(2)
    )
    assert pair.send(events.FellAsleep(3)) == [Launch]
    pair.send(events.Ready(4))
    assert (pair.service.active.launch, pair.service.standby.launch) == (4, 3)


def test_an_old_standby_is_replaced_only_when_it_is_idle_and_the_fault_is_over():
    pair = Pair()
    pair.now = 100
    pair.fail(1)
    pair.send(events.Ready(3))
    assert pair.reasons[-1] == "switched_back"
    assert pair.wait(150) == []
    assert pair.wait(10, has_interrupted=True) == []
    assert pair.wait(1, busy_slots={1}) == []
    assert pair.wait(1) == [events.Terminate]


def test_a_restart_ends_the_wait_for_a_standby():
    pair = Pair()
    pair.now = 300
    pair.fail(1)
    pair.fail(2)
    pair.send(events.Ready(3))
    assert pair.wait(100) == []
    assert CheckRoom in pair.send(events.RestartAsked(), events.Terminated(3), events.Ready(4))


def test_a_standby_that_has_waited_for_days_does_not_make_a_fault_look_rare():
    pair = Pair()
    pair.now = 3 * DAY
    pair.fail(1)
    pair.send(events.Ready(3))
    pair.wait(60)
    pair.fail(2)
    assert [r for r in pair.reasons if r in {"rare_fault", "degrade"}] == ["rare_fault", "degrade"]


@pytest.mark.parametrize(
    ("settings", "gaps", "timeout"),
    [
        ({}, [], 10),
        ({}, [1.9], 10),
        ({}, [3, 7, 4], 35),
        ({}, [DAY], 300),
        ({"failover_after": 4}, [7], 4),
        ({"failover_after": "off"}, [7], None),
    ],
)
def test_the_stall_timeout(settings, gaps, timeout):
    run = Run(proxy=True, **settings)
    run.serve(1)
    for gap in gaps:
        run.send(events.Progressed(1, gap))
    assert run.instance.stall_timeout == timeout


def test_a_gap_is_halved_each_day_and_holds_only_for_its_steps():
    run = Run(proxy=True, rare_fault_after=9 * DAY)
    run.serve(1)
    run.send(events.Progressed(1, 16))
    for seconds in (DAY, 60, DAY):
        run.serve(seconds)
    assert run.instance.longest_gap == 4
    run.fail(FaultKind.DEVICE_FAULT)
    assert run.instance.longest_gap == 0
