"""An engine that scales or is checkpointed is left alone, and is watched again afterwards."""

import time

import pytest

from tests.harness import wait_for
from tests.marks import slow

HANG = "--supervisor-hang-timeout=2s"
SLEEP_MODE = "--enable-sleep-mode"


def assert_left_alone(supervisor, outcome="asleep"):
    """Follow its probes for longer than every timeout that these tests set."""
    end = time.monotonic() + 3
    while time.monotonic() < end:
        supervisor.await_probes(1, outcome)
    assert supervisor.status().items() >= {"state": "serving", "restarts": 0}.items()


def assert_watched_again(rig, supervisor, hang="frozen", engines=1):
    rig.set_mode("ok")
    # A fatal line is forgotten once every engine has answered and the next round has begun.
    # One more probe may have been sent before the line was read.
    supervisor.await_probes(engines + 2)
    rig.set_mode(hang)
    assert supervisor.serving(restarts=1)["last_fault"]["kind"] == "engine_hang"


def set_engines(rig, count):
    (rig.folder / "next-engines").write_text(str(count))
    (rig.folder / "next-engines").rename(rig.folder / "engines")


@pytest.mark.parametrize(
    ("mode", "health_while_scaling"),
    [("scaling", False), slow("scaling", True), slow("retired", True)],
)
def test_scaling_is_no_fault_even_after_a_fatal_line(rig, mode, health_while_scaling):
    rig.script({"health_while_scaling": health_while_scaling})
    supervisor = rig.serve(HANG)
    supervisor.serving()
    rig.set_mode(mode)
    assert_left_alone(supervisor)
    assert_watched_again(rig, supervisor)


@pytest.mark.slow
def test_scaling_is_no_fault_where_only_health_is_asked(rig):
    rig.script({"api_key": "set-in-a-script"})
    supervisor = rig.serve(HANG)
    supervisor.serving()
    rig.set_mode("scaling")
    assert_left_alone(supervisor)
    rig.set_mode("dead")
    supervisor.serving(restarts=1)


@pytest.mark.slow
def test_an_engine_that_scaling_adds_is_probed(rig):
    rig.script({"engines": 2})
    supervisor = rig.serve(HANG)
    supervisor.serving()
    rig.set_mode("scaling")
    wait_for(lambda: rig.did("scaling"))
    supervisor.await_probes(1, "asleep")
    set_engines(rig, 3)
    assert_watched_again(rig, supervisor, hang="frozen_2", engines=3)


@pytest.mark.slow
def test_an_engine_that_scaling_removes_is_not_taken_for_hung(rig):
    rig.script({"engines": 3, "running": 1})
    supervisor = rig.serve(HANG)
    supervisor.serving()
    set_engines(rig, 2)
    supervisor.await_probes(4)
    rig.set_mode("queue")
    wait_for(lambda: supervisor.metric("probes_skipped_total") >= 40)
    assert supervisor.status()["restarts"] == 0
    assert_watched_again(rig, supervisor, hang="frozen_1", engines=2)


@pytest.mark.slow
def test_no_stage_of_a_checkpoint_is_a_hang(rig):
    supervisor = rig.serve(HANG, SLEEP_MODE)
    supervisor.serving()
    for mode in ("checkpoint_preparing", "checkpoint_prepared", "captured", "checkpoint_restoring"):
        rig.set_mode(mode)
        assert_left_alone(supervisor)
    assert_watched_again(rig, supervisor)


@pytest.mark.slow
def test_an_engine_that_starts_prepared_has_not_stalled(rig):
    rig.script({"mode": "checkpoint_prepared"}, {})
    supervisor = rig.serve(HANG, SLEEP_MODE, "--supervisor-startup-stall-timeout=2s")
    supervisor.serving()
    assert_left_alone(supervisor)
    assert not any(path.startswith("/v1") for path in rig.requests())
    assert_watched_again(rig, supervisor)


@pytest.mark.parametrize("mode", ["checkpoint_failed", slow("dead")])
def test_an_engine_that_does_not_survive_its_checkpoint_is_restarted(rig, mode):
    rig.script({"health_generate": True})
    supervisor = rig.serve(HANG, SLEEP_MODE)
    supervisor.serving()
    rig.set_mode("checkpoint_prepared")
    supervisor.await_probes(1, "asleep")
    rig.set_mode(mode)
    supervisor.serving(restarts=1)


def test_an_engine_that_answers_is_not_asked_about_checkpoints(rig):
    supervisor = rig.serve(SLEEP_MODE)
    supervisor.serving()
    wait_for(lambda: rig.requests().count("/v1/chat/completions") > 5)
    assert rig.requests().count("/checkpoint/status") == 1
