"""Checks the rules that hold for the state machine under any order of events."""

from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from scripts import state_diagram
from tests.unit.machine import EXITED, HOUR, Run, diagnosis
from vllm_supervisor.core.command import Change
from vllm_supervisor.core.machine import events, table
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    BackoffOver,
    CleanUpOrdered,
    CureConfirmed,
    Diagnosed,
    DrillAsked,
    DrillMissed,
    EndOrdered,
    Exit,
    Faulted,
    FellAsleep,
    GiveUpOrdered,
    JoinOrdered,
    Launch,
    LaunchEvent,
    LaunchOrdered,
    LiftRefusalsAsked,
    ObserveOrdered,
    OutputChecked,
    PauseAsked,
    PinAsked,
    Progressed,
    Ready,
    RelaunchOrdered,
    ResetAsked,
    RestartAsked,
    ResumeAsked,
    SpeedMeasured,
    Stalled,
    StopAsked,
    Terminate,
    Terminated,
    Tick,
    UnpinAsked,
    WakeOrdered,
)
from vllm_supervisor.core.machine.state import Role, SubState
from vllm_supervisor.core.machine.table import TABLE, Decision, Drop
from vllm_supervisor.core.remedy.choose import Remedy
from vllm_supervisor.core.remedy.history import History, Rung
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Action, Drill, Reason, State
from vllm_supervisor.model.records import Generation, PoisonRequest
from vllm_supervisor.report.outlook import what_next

STOP = StopAsked("SIGTERM")
COMMANDS = (PauseAsked(), ResumeAsked(), ResetAsked(), RestartAsked(), LiftRefusalsAsked())
ORDERS = (LaunchOrdered(), WakeOrdered(), EndOrdered("a test asks"))
ORDERS += (RelaunchOrdered(Reason.RELOAD_ASKED, "a test asks"),)
ORDERS += (JoinOrdered(1, ()), ObserveOrdered(), CleanUpOrdered("a test asks"))
MISSING = Remedy(Action.STOP, Reason.NODE_MISSING, "", diagnosis(FaultKind.NODE_LOST), History())
ORDERS += (GiveUpOrdered(MISSING),)


def every_event(launch):
    suspect = PoisonRequest("fingerprint", "shape", (launch,), is_one_of_many=False)
    return [
        Ready(launch),
        Faulted(launch, EXITED),
        Faulted(launch, EXITED, from_spare=True),
        *(
            Diagnosed(launch, diagnosis(kind), has_exited=has_exited)
            for kind in (FaultKind.DEVICE_FAULT, FaultKind.ENGINE_CRASH, FaultKind.PORT_IN_USE)
            for has_exited in (False, True)
        ),
        Diagnosed(launch, diagnosis(FaultKind.HOST_MEMORY), suspect=suspect),
        Terminated(launch),
        Terminated(launch, ("VLLM::Worker",)),
        BackoffOver(launch),
        OutputChecked(launch, "!!!"),
        OutputChecked(launch, None),
        CureConfirmed(launch),
        SpeedMeasured(launch, Generation(100, 2, 1)),
        DrillMissed(launch),
        FellAsleep(launch),
        Stalled(launch, 10),
        Progressed(launch, 3),
        *ORDERS,
        DrillAsked(Drill.CRASH),
        *COMMANDS,
        PinAsked("eager"),
        UnpinAsked("eager"),
        Tick(in_retry_window=True),
        STOP,
    ]


def reachable():
    """Yield each state that some order of events leads to, with each event and its result."""
    due = History((Rung((Change("eager"),), FaultKind.DEVICE_FAULT),) * 2, stable_for=HOUR)
    pending = [
        Run(max_restarts=2).instance,
        Run(max_restarts=2, on_give_up="stay", on_bad_output="restart").instance,
        Run(observe_only=True).instance,
        Run(history=History(due.rungs), retry_faster_after=1e-9, max_restarts=0).instance,
        replace(Run(max_restarts=2).instance, role=Role(may_launch=False, may_give_up=False)),
        replace(Run(max_restarts=2).instance, role=Role(waits_for_nodes=True)),
    ]
    seen, now = set(), 0
    while pending:
        instance, now = pending.pop(), now + 1
        for event in every_event(instance.launch):
            is_follower = instance.substate is SubState.OBSERVING and instance.remedy is None
            if is_follower and isinstance(event, Faulted | ResumeAsked):
                continue  # A follower has no remedy, and the service keeps these from it.
            result = table.step(instance, event, now)
            yield instance, event, result
            if isinstance(result, Decision) and not isinstance(result.effect, Exit):
                after = result.instance
                key = (after.substate, after.paused, after.settings, after.drill, after.role)
                key += (min(after.history.failures, 3), after.remedy and after.remedy.reason)
                if key not in seen:
                    seen.add(key)
                    pending.append(after)


@pytest.fixture(scope="module")
def results():
    return list(reachable())


def test_these_tests_know_every_event():
    concrete = {
        kind
        for kind in vars(events).values()
        if isinstance(kind, type) and issubclass(kind, events.Event) and not kind.__subclasses__()
    }
    assert {type(event) for event in every_event(1)} == concrete


def test_the_table_shows_exactly_the_transitions_that_can_happen(results):
    happened = {
        (before.substate, type(event), result.instance.substate)
        for before, event, result in results
        if isinstance(result, Decision) and result.instance.substate is not before.substate
    }
    listed = {
        (source, event, target)
        for source, rows in TABLE.items()
        for event, row in rows.items()
        for target in row.targets
    }
    assert happened == listed


def test_the_documented_diagram_is_generated_from_the_table():
    assert state_diagram.diagram() in state_diagram.PAGE.read_text()


def test_an_admin_command_is_carried_out_or_rejected_with_a_reason(results):
    for _, event, result in results:
        if isinstance(event, AdminCommand) and not isinstance(result, Decision):
            assert result.why is Drop.REJECTED
            assert result.detail


def test_a_stop_ends_every_state_with_0(results):
    for before, event, result in results:
        if event == STOP and isinstance(result, Decision):
            if isinstance(result.effect, Terminate):
                result = table.step(result.instance, Terminated(before.launch), 0)
            assert result.effect == Exit(0)
        elif event == STOP:
            assert before.substate is SubState.KILLING


def test_the_status_promises_an_exit_only_when_the_supervisor_is_exiting(results):
    for instance, _, _ in results:
        is_exiting = instance.substate.is_stopping
        assert (what_next(instance) == "the supervisor will exit") is is_exiting


def test_every_substate_has_a_public_state_and_a_row():
    assert {substate.state for substate in SubState} == set(State)
    assert set(TABLE) == set(SubState)


def test_an_event_of_an_earlier_launch_is_late():
    run = Run()
    run.fail(FaultKind.ENGINE_CRASH)
    old = [event for event in every_event(1) if isinstance(event, LaunchEvent)]
    assert {run.drop(event) for event in old} == {Drop.LATE}


def test_an_answer_that_a_command_overtook_is_late_and_an_unasked_one_is_illegal():
    run = Run()
    run.serve(5)
    assert run.drop(BackoffOver(1)) is Drop.ILLEGAL
    assert run.drop(Ready(2)) is Drop.ILLEGAL
    run.send(Faulted(1, EXITED))
    run.send(STOP)
    assert run.drop(Diagnosed(1, diagnosis(FaultKind.ENGINE_CRASH))) is Drop.LATE


class AnyOrderOfEvents(RuleBasedStateMachine):
    """Two engines never overlap, the budget holds, and a stop is final."""

    @initialize(max_restarts=st.integers(0, 4), observe_only=st.booleans())
    def begin(self, max_restarts, observe_only):
        self.run = Run(
            max_restarts=max_restarts, observe_only=observe_only, retry_faster_after=HOUR
        )
        self.is_alive, self.is_stopping, self.has_exited = True, False, False

    @rule(data=st.data(), delay=st.integers(0, 900))
    def send_an_event_that_has_a_row(self, data, delay):
        rows = TABLE[self.run.instance.substate]
        lasting = [
            event
            for event in every_event(self.run.instance.launch)
            if type(event) in rows and event != STOP and not getattr(event, "survivors", ())
        ]
        if lasting:
            self.send(data.draw(st.sampled_from(lasting)), delay)

    @precondition(lambda self: len(self.run.decisions) > 10)
    @rule(data=st.data())
    def send_any_event(self, data):
        self.send(data.draw(st.sampled_from(every_event(self.run.instance.launch))), 0)

    def send(self, event, delay):
        if self.run.instance.settings.observe_only and getattr(event, "from_spare", False):
            return  # This cannot happen, because such a supervisor keeps no spare.
        if event in ORDERS or isinstance(event, FellAsleep):
            return  # These come from the service.
        self.run.now += delay
        result = table.step(self.run.instance, event, self.run.now)
        if self.has_exited or not isinstance(result, Decision):
            return
        self.run.decisions.append(result)
        self.is_stopping |= event == STOP
        if isinstance(event, Terminated):
            self.is_alive = bool(event.survivors)
        if isinstance(result.effect, Launch):
            assert not self.is_alive
            assert not self.is_stopping
            assert not result.instance.settings.observe_only
            assert result.instance.history.failures <= result.instance.settings.max_restarts
            self.is_alive = True
        if isinstance(result.effect, Exit):
            assert result.effect.code == (0 if self.is_stopping else 1)
            assert not self.is_alive or event.survivors
            self.has_exited = True

    @invariant()
    def a_serving_engine_has_no_remedy(self):
        assert not (self.run.instance.is_serving and self.run.instance.remedy)


TestAnyOrderOfEvents = AnyOrderOfEvents.TestCase
TestAnyOrderOfEvents.settings = settings(max_examples=60, stateful_step_count=60)
