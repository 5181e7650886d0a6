"""Runs the first scenarios, and shows that the simulation finds bugs that are put in."""

import math
from dataclasses import replace
from unittest.mock import ANY

import pytest

from tests.simulation.check import check
from tests.simulation.scenario import Act, Client, Fault, Request, When, draw
from tests.simulation.world import World
from vllm_supervisor.core.machine import cold_retry
from vllm_supervisor.core.machine.state import InstanceState
from vllm_supervisor.core.remedy import choose, speed
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import renewal
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.health.core.hang import HangDetector
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.proxy.core.admission import AdmissionQueue
from vllm_supervisor.proxy.core.dispatcher import Dispatcher
from vllm_supervisor.proxy.core.failover import Failover
from vllm_supervisor.proxy.core.requests import PendingRequest

SEEDS = range(200)
PARTS = 4


@pytest.mark.parametrize("part", range(PARTS))
def test_the_invariants_hold(part):
    for seed in SEEDS[part::PARTS]:
        report = check(draw(seed))
        assert report is None, report


def test_a_seed_always_gives_the_same_timeline():
    for seed in SEEDS[:5]:
        assert World(draw(seed)).run().timeline == World(draw(seed)).run().timeline


@pytest.mark.parametrize("uptime", [1.5, 2.5, 4, 7.9, 8.6, 12])
def test_a_fault_at_a_fixed_time_after_each_launch_is_blamed_on_no_request(uptime):
    scenario = replace(
        draw(0),
        settings=Settings(proxy=True),
        start_seconds=10,
        faults=(Fault(FaultKind.DEVICE_FAULT, When.TIME, uptime),),
        clients=(Client(Request("long", 2000, is_stream=False), arrives_at=0.5),),
        acts=(),
        slow_periods=(),
    )
    world = World(scenario).run()
    story = "\n".join(text for _, text in world.timeline)
    assert world.error is None
    assert "sends a control request" in story
    assert "request_blamed" not in story


@pytest.mark.parametrize("acts", [(), (Act("lift refusals", 900),), (Act("reset", 900),)])
def test_a_refusal_ends_after_an_hour_or_when_it_is_lifted(acts):
    poison = Request("poison", 100)
    scenario = replace(
        draw(0),
        settings=Settings(proxy=True),
        start_seconds=10,
        faults=(Fault(FaultKind.DEVICE_FAULT, When.TOKEN, 20, poison.prompt),),
        clients=(Client(poison, 0), Client(poison, 600), Client(poison, 1000 if acts else 4000)),
        acts=acts,
        slow_periods=(),
        is_simple=False,
    )
    world = World(scenario).run()
    story = "\n".join(text for _, text in world.timeline)
    assert world.error is None
    assert (story.count("request_blamed"), story.count("poison: 422")) == (2, 3)


def blame_before_the_steps_are_tried(patch):
    patch.setattr(choose, "has_step_left", lambda failure: False)
    patch.setattr(InstanceState, "is_safest_for", lambda self, fault: True)


def ignore_the_progress_of_a_busy_engine(patch):
    patch.setattr(HangDetector, "see_metrics", lambda self, sample: False)


def send_every_interrupted_request_again(patch):
    patch.setattr(PendingRequest, "can_move", True)


def count_a_failed_spare_as_a_fault(patch):
    patch.setattr(cold_retry, "spare_may_have_caused", lambda failure, before: False)


def hold_requests_after_an_isolation(patch):
    patch.setattr(AdmissionQueue, "end_reservation", lambda self, now: None)


def hold_requests_without_a_time_limit(patch):
    patch.setattr(Dispatcher, "_expire", lambda self, now: math.inf)


def hold_any_number_of_requests(patch):
    patch.setattr(AdmissionQueue, "has_room_for", lambda self, request: True)


def go_on_counting_a_request_that_has_ended(patch):
    patch.setattr(Dispatcher, "forget", lambda self, request: None)


def expire_the_cure_first(patch):
    patch.setattr(History, "next_trial", property(lambda self: next(reversed(self.rungs), None)))
    patch.setattr(History, "until_trial", lambda self, settings: 0 if self.rungs else None)


def forget_the_pins(patch):
    patch.setattr(History, "within", lambda self, settings: self.after_reset())


def compare_speeds_at_any_load(patch):
    patch.setattr(speed, "_level", lambda generation: 0)


def renew_a_standby_at_once(patch):
    patch.setattr(renewal, "is_fault_over", lambda service, now: service.active is service.primary)


def let_a_suspect_leave_again(patch):
    patch.setattr(Failover, "_mark", lambda self, fingerprint, mark: None)


def resume_on_any_model(patch):
    patch.setattr(Dispatcher, "_change_model", lambda self, is_first: None)
    patch.setattr(PendingRequest, "model", property(lambda _: ANY, lambda *_: None))


def store_a_reload_before_it_has_started(patch):
    patch.setattr(ServiceState, "setup", property(lambda self: self.primary.setup))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("bug", "violation"),
    [
        (blame_before_the_steps_are_tried, "is refused, but a step cures it"),
        (ignore_the_progress_of_a_busy_engine, "a healthy engine"),
        (send_every_interrupted_request_again, "got a wrong answer"),
        (count_a_failed_spare_as_a_fault, "restarts with the spare"),
        (hold_requests_after_an_isolation, "the run does not end"),
        (hold_requests_without_a_time_limit, "a hold was too long"),
        (hold_any_number_of_requests, "more than max-held"),
        (go_on_counting_a_request_that_has_ended, "still to be counted"),
        (expire_the_cure_first, "a planned start"),
        (forget_the_pins, "lacks a pinned step"),
        (compare_speeds_at_any_load, "the cost is wrong"),
        (renew_a_standby_at_once, "crashed the standby twice"),
        (let_a_suspect_leave_again, "one request broke"),
        (resume_on_any_model, "an answer from two models"),
        (store_a_reload_before_it_has_started, "a launch has old arguments"),
    ],
)
def test_a_bug_is_found_and_reported_with_its_seed(bug, violation, monkeypatch):
    bug(monkeypatch)
    # Other invariants mostly find this bug first, so its search begins near a seed where none does.
    first = 1015 if bug is count_a_failed_spare_as_a_fault else 0
    reports = ((seed, check(draw(seed)) or "") for seed in range(first, first + 1000))
    seed, report = next((seed, report) for seed, report in reports if violation in report)
    assert report.startswith(f"Seed {seed}: ")
    assert "supervisor: " in report
