"""The state machine, on a fake clock."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_supervisor.command.recognise import recognise
from vllm_supervisor.core import lifecycle
from vllm_supervisor.core.events import (
    BackoffOver,
    Clear,
    Cleared,
    Diagnose,
    Diagnosed,
    Exit,
    Faulted,
    Launch,
    Ready,
    StopAsked,
    Wait,
)
from vllm_supervisor.core.policy import Policy
from vllm_supervisor.vocabulary import Diagnosis, Kind, Phase, Reason, Step, Symptom

HOUR = 3600
POLICY = Policy(
    max_restarts=10,
    stable_after=600,
    backoff=2,
    max_backoff=10,
    costly_steps_within=HOUR,
    rare_fault_after=24 * HOUR,
)
EXITED = Symptom(Reason.EXITED, "the engine exited with status 0")
STOP = StopAsked("SIGTERM")
KINDS = (Kind.DEVICE_FAULT, Kind.ENGINE_HANG, Kind.ENGINE_CRASH)


def diagnosis(kind, phase=Phase.SERVING):
    return Diagnosis(kind, phase, "cause", None, "", ())


def every_event(attempt):
    reports = [Ready(attempt), Faulted(attempt, EXITED), BackoffOver(attempt)]
    reports += [Cleared(attempt), Cleared(attempt, ("VLLM::Worker",))]
    return [*reports, *(Diagnosed(attempt, diagnosis(kind)) for kind in KINDS), STOP]


class Run:
    def __init__(self, line="vllm serve m --spec-tokens 2", **policy):
        self.now = 0
        self.decisions = [lifecycle.begin(replace(POLICY, **policy), recognise(line.split()), 0)]

    @property
    def life(self):
        return self.decisions[-1].lifecycle

    def send(self, event):
        if decision := lifecycle.step(self.life, event, self.now):
            self.decisions.append(decision)
        return decision and decision.effect

    def fail(self, kind, served_for=None):
        """Take one launch through a fault. Returns the reason, and the effect that follows."""
        attempt = self.life.attempt
        if served_for is not None:
            self.send(Ready(attempt))
            self.now += served_for
        self.send(Faulted(attempt, EXITED))
        phase = Phase.STARTUP if served_for is None else Phase.SERVING
        self.send(Diagnosed(attempt, diagnosis(kind, phase)))
        reason = self.decisions[-1].transition.reason
        effect = self.send(Cleared(attempt))
        self.send(BackoffOver(attempt))
        return reason, effect


def test_only_an_unchanged_repeat_backs_off_and_the_budget_ends_it():
    run = Run(max_restarts=6)
    effects = [run.fail(Kind.ENGINE_CRASH)[1] for _ in range(7)]
    assert isinstance(effects[0], Launch)
    assert effects[1:] == [Wait(2), Wait(4), Wait(8), Wait(10), Wait(10), Exit(1)]
    assert run.decisions[-1].transition.state == "failed"


@pytest.mark.parametrize(("served_for", "outcome"), [(599, Exit), (600, Launch)])
def test_ten_minutes_of_serving_reset_the_count(served_for, outcome):
    run = Run(max_restarts=1)
    run.fail(Kind.ENGINE_CRASH)
    assert isinstance(run.fail(Kind.ENGINE_HANG, served_for)[1], outcome)


def test_time_spent_hung_is_not_time_served():
    run = Run(max_restarts=1)
    run.fail(Kind.ENGINE_CRASH)
    run.send(Ready(2))
    run.now += 1200
    run.send(Faulted(2, Symptom(Reason.HUNG, "", unnoticed_for=1190)))
    assert run.fail(Kind.ENGINE_HANG)[1] == Exit(1)


def test_the_ladder_adds_up_without_waiting():
    run = Run()
    rungs = []
    for _ in range(4):
        before = len(run.life.steps)
        assert isinstance(run.fail(Kind.DEVICE_FAULT, 5)[1], Launch)
        rungs.append(" ".join(run.life.steps[before:]))
    assert rungs == [
        "smaller_graphs sync_scheduling",
        "piecewise_graphs",
        "no_speculation",
        "eager",
    ]
    assert run.fail(Kind.DEVICE_FAULT, 5) == (Reason.LADDER_EXHAUSTED, Wait(2))


def test_rungs_that_change_nothing_are_skipped():
    run = Run("vllm serve m -O0 --no-async-scheduling")
    run.fail(Kind.DEVICE_FAULT)
    assert run.life.steps == (Step.EAGER,)


def test_a_rare_fault_costs_no_throughput():
    run = Run()
    reasons = [run.fail(Kind.DEVICE_FAULT, hours * HOUR)[0] for hours in (24, 23, 23, 1.1, 0.9)]
    assert reasons == ["rare_fault", "degrade", "degrade", "rare_fault", "degrade"]
    assert run.life.steps[-1] is Step.NO_SPECULATION


def test_a_slow_start_that_faults_still_gets_every_rung():
    run = Run("vllm serve m -O0 --no-async-scheduling")
    run.now += 2 * HOUR
    assert run.fail(Kind.DEVICE_FAULT)[0] is Reason.DEGRADE


def test_news_of_an_earlier_launch_is_ignored():
    run = Run()
    run.fail(Kind.ENGINE_CRASH)
    assert [e for e in every_event(1) if lifecycle.step(run.life, e, 0)] == [STOP]


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 900)), min_size=30), st.integers(0, 4))
def test_invariants_hold_for_any_order_of_events(choices, max_restarts):
    run = Run(max_restarts=max_restarts)
    alive, stopping = True, False
    for choice, delay in choices:
        events = every_event(run.life.attempt)
        # Mostly events that go on, or few runs would get past their first launch.
        lasting = [e for e in events if e != STOP and not getattr(e, "survivors", ())]
        event = events[choice % len(events)] if choice > 90 else lasting[choice % len(lasting)]
        run.now += delay
        stopping |= event == STOP
        effect = run.send(event)
        if effect and event == Cleared(getattr(event, "attempt", 0)):
            alive = False
        if isinstance(effect, Launch):
            assert not alive
            assert not stopping
            assert run.life.failures <= max_restarts
            alive = True
        if isinstance(effect, Exit):
            assert effect.code == (0 if stopping else 1)
            assert not alive or event.survivors
            return


def reachable():
    """Every decision that some order of events can lead to, with the stage that it leaves."""
    pending, seen = [Run(max_restarts=2).life], set()
    while pending:
        life = pending.pop()
        for event in every_event(life.attempt):
            if decision := lifecycle.step(life, event, 0):
                yield life.stage, decision
                if (key := repr(decision.lifecycle)) not in seen:
                    seen.add(key)
                    pending.append(decision.lifecycle)


def test_a_stop_ends_every_stage_with_0():
    for _, (life, effect, _) in reachable():
        if not isinstance(effect, Exit):
            life, effect, _ = lifecycle.step(life, STOP, 0) or (life, effect, None)
            if isinstance(effect, Clear):
                effect = lifecycle.step(life, Cleared(life.attempt), 0).effect
            assert effect == Exit(0)


def test_a_fault_is_diagnosed_before_anything_is_killed():
    assert Run().send(Faulted(1, EXITED)) == Diagnose(EXITED)


def test_the_documented_diagram_is_the_real_one():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    real = {(stage.name.lower(), d.lifecycle.stage.name.lower()) for stage, d in reachable()}
    assert set(re.findall(r"(\w+) --> (\w+)", page)) == real


@pytest.mark.parametrize(
    ("kind", "phase", "has_served", "outcome"),
    [
        (Kind.ENVIRONMENT, Phase.STARTUP, False, Exit(78)),
        (Kind.ENVIRONMENT, Phase.STARTUP, True, Wait(2)),
        (Kind.WEIGHT_MISMATCH, Phase.STARTUP, True, Exit(78)),
        (Kind.WEIGHT_MISMATCH, Phase.SERVING, True, Wait(2)),
        (Kind.HARDWARE_FAULT, Phase.STARTUP, True, Exit(69)),
        (Kind.HARDWARE_FAULT, Phase.SERVING, True, Wait(2)),
    ],
)
def test_what_no_restart_can_cure(kind, phase, has_served, outcome):
    run = Run()
    run.fail(Kind.ENGINE_CRASH, served_for=1 if has_served else None)
    run.send(Faulted(2, EXITED))
    run.send(Diagnosed(2, replace(diagnosis(kind, phase), curable=False)))
    assert run.send(Cleared(2)) == outcome


def test_a_fault_in_full_capture_goes_straight_to_piecewise_graphs():
    run, facts = Run(), {"capture_mode": "FULL", "piecewise_captured": True}
    run.send(Faulted(1, EXITED))
    run.send(Diagnosed(1, replace(diagnosis(Kind.DEVICE_FAULT, Phase.STARTUP), facts=facts)))
    run.send(Cleared(1))
    assert " ".join(run.life.steps) == "smaller_graphs sync_scheduling piecewise_graphs"
