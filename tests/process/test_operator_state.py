"""A cordon, and a pause with a deadline, outlast the supervisor. A plain pause does not."""

import math

import pytest


def killed_and_started_again(rig, supervisor):
    supervisor.process.kill()
    supervisor.process.wait()
    again = rig.serve()
    again.serving()
    return again


def test_a_cordon_and_a_timed_pause_outlast_a_kill(rig):
    supervisor = rig.serve()
    supervisor.serving()
    rig.command("cordon")
    rig.command("pause", "--for", "1h")
    supervisor = killed_and_started_again(rig, supervisor)
    assert (supervisor.metric("cordoned"), supervisor.metric("paused")) == (1, 1)
    assert 3500 < supervisor.metric("pause_remaining_seconds") < 3600

    rig.command("uncordon")
    rig.command("pause")
    supervisor = killed_and_started_again(rig, supervisor)
    assert (supervisor.metric("cordoned"), supervisor.metric("paused")) == (0, 0)
    assert math.isnan(supervisor.metric("pause_remaining_seconds"))


@pytest.mark.slow
def test_recovery_goes_on_at_the_deadline_of_a_pause(rig):
    supervisor = rig.serve()
    supervisor.serving()
    rig.command("pause", "--for", "5s")
    rig.set_mode("exit")
    supervisor.serving(restarts=1)
    names = [event["event"] for event in supervisor.events()]
    assert names.index("resumed") < names.index("relaunched")
