"""An awake standby takes the requests at a fault, a stall or a restart."""

import asyncio
import os
import signal

import psutil
import pytest

from tests.harness import is_alive, wait_for
from tests.proxy.crowd import LENIENT, Crowd, assert_answered, body_of
from tests.streams import Received

AWAKE = ("--supervisor-standby=awake", "--supervisor-stable-after=1")


def start(site, *flags):
    supervisor = site.start(*AWAKE, *flags)
    supervisor.standby()
    return supervisor


async def at_the_gate(site, *numbers, **more):
    """Return the work of requests that stand in the middle of their answers."""
    bodies = [body_of(number, gate_at_token=10, **more) for number in numbers]
    asking = asyncio.gather(*(assert_answered(site, body) for body in bodies))
    await site.until(lambda: site.notes().count("at the gate") >= len(bodies))
    return asking


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGUSR1])
async def test_the_standby_finishes_the_answers_while_the_engine_cannot_start(site, blow):
    supervisor = start(site, "--supervisor-standby-env=CUDA_VISIBLE_DEVICES=2,3")
    standby = supervisor.standby()["pid"]
    assert psutil.Process(standby).environ()["CUDA_VISIBLE_DEVICES"] == "2,3"
    asking = await at_the_gate(site, 0, 1, 2)
    site.keep_down()
    site.strike(blow)
    supervisor.event("failed_over")
    site.open_gate()
    await asking

    supervisor.standby("starting")
    status = supervisor.status()
    assert (status["state"], status["engine_pid"], status["restarts"]) == ("serving", standby, 1)
    assert (status["requests"]["resumed"], status["requests"]["replayed"]) == (2, 1)
    (incident,) = site.rig.incidents()
    assert incident["outcome"] is None
    downtime = site.last_incident()["downtime_seconds"]

    site.keep_down(False)
    renewed = supervisor.standby()
    assert renewed["failovers"] == supervisor.metric("failovers_total") == 1
    incident = site.rig.finished_incident()
    assert incident["downtime_seconds"] == pytest.approx(downtime, abs=0.01)
    assert supervisor.status()["downtime_seconds"] == pytest.approx(downtime, abs=0.2)


@pytest.mark.slow
async def test_a_fault_that_repeats_crashes_the_standby_once_and_adds_no_rung(site):
    supervisor = start(site, "--supervisor-ladder=sync_scheduling,eager")
    site.break_every_launch(at_token=20, unless="--enforce-eager")
    await assert_answered(site, body_of(0, stop=None))
    supervisor.event("cure_confirmed")
    assert supervisor.standby()["degraded"] == ["sync_scheduling", "eager"]
    assert supervisor.status()["restarts"] == 3  # Two rungs, and the standby's renewal.
    assert len(supervisor.events("standby_failed")) == 1
    assert len(supervisor.events("degrade")) == 2


@pytest.mark.slow
async def test_a_poison_request_takes_the_standby_down_only_once(site):
    supervisor = start(site, "--supervisor-ladder=eager")
    reply, _ = await site.ask(body_of(2, fault={"at_token": 5}))
    assert reply.status == 422
    assert supervisor.standby()["degraded"] == []
    assert len(supervisor.events("standby_failed")) == 1


@pytest.mark.slow
async def test_a_poison_request_that_cannot_be_resumed_is_refused_too(site):
    supervisor = start(site, "--enforce-eager", "--supervisor-ladder=eager")
    poison = body_of(0, presence_penalty=1, fault={"at_token": 5})
    for _ in range(3):
        await site.ask(poison)
        await asyncio.to_thread(supervisor.standby)
        await site.until(lambda: "take over" in supervisor.status()["next"])
    assert (await site.ask(poison))[0].status == 422


@pytest.mark.slow
async def test_the_incident_of_a_hang_begins_at_its_stall(site):
    supervisor = start(site, "--supervisor-failover-after=2", "--supervisor-hang-timeout=5")
    asking = await at_the_gate(site, 0)
    site.strike(signal.SIGSTOP)
    site.open_gate()
    await asking
    incident = site.rig.finished_incident()
    assert [entry["event"] for entry in incident["timeline"]][:3] == [
        "stalled",
        "failed_over",
        "hung",
    ]
    assert incident["requests"] == {"resumed": 1}
    downtime = supervisor.status()["downtime_seconds"]
    assert incident["downtime_seconds"] == pytest.approx(downtime, abs=0.3)
    assert downtime >= 2


@pytest.mark.slow
async def test_requests_that_a_fault_has_moved_to_a_frozen_standby_move_on(site):
    supervisor = start(site, "--supervisor-failover-after=3")
    asking = await at_the_gate(site, 0, 2)
    os.kill(supervisor.standby()["pid"], signal.SIGSTOP)
    site.strike(signal.SIGKILL)
    site.open_gate()
    await asking


@pytest.mark.slow
async def test_a_request_moves_for_one_stall_only_and_a_pause_lets_a_stall_end(site):
    supervisor = start(site, "--supervisor-failover-after=1")
    first, second = supervisor.status()["engine_pid"], supervisor.standby()["pid"]
    asking = await at_the_gate(site, 0)
    os.kill(first, signal.SIGSTOP)
    await site.until(lambda: site.notes().count("at the gate") == 2)
    site.order("pause")
    os.kill(first, signal.SIGCONT)
    supervisor.standby()
    site.order("resume")
    os.kill(second, signal.SIGSTOP)
    await site.until(lambda: len(supervisor.events("failed_over")) >= 2)
    os.kill(second, signal.SIGCONT)
    site.open_gate()
    await asking
    assert site.notes().count("at the gate") == 2


@pytest.mark.slow
async def test_a_fault_of_the_standby_changes_nothing_for_the_engine(site):
    supervisor = start(site)
    engine = supervisor.status()["engine_pid"]
    for faults in (1, 2):
        os.kill(supervisor.standby()["pid"], signal.SIGUSR1)
        await site.until(lambda n=faults: len(supervisor.events("standby_ready")) > n)
    status = supervisor.status()
    assert (status["engine_pid"], status["degraded"]) == (engine, [])
    assert (status["failures_in_a_row"], status["downtime_seconds"]) == (0, 0)
    assert [incident["down_since"] for incident in site.rig.incidents()] == [None, None]


@pytest.mark.slow
async def test_a_restart_replaces_both_engines_and_holds_no_request(site):
    supervisor = start(site)
    old = {supervisor.status()["engine_pid"], supervisor.standby()["pid"]}
    asking = await at_the_gate(site, 0, presence_penalty=1)  # It could not be resumed.
    await asyncio.to_thread(site.order, "restart")
    await assert_answered(site, body_of(1))
    site.open_gate()
    await asking

    async def until_both_are_new():
        await site.until(lambda: supervisor.status()["restarts"] == 2)
        await asyncio.to_thread(supervisor.standby)

    await Crowd(site, 8).ask_during(until_both_are_new())
    assert not any(map(is_alive, old))
    assert not any(site.requests().values())


async def test_requests_leave_a_stalled_engine_which_is_kept_if_it_wakes(site):
    supervisor = start(site, "--supervisor-failover-after=2", "--supervisor-hang-timeout=30")
    engine, asking = supervisor.status()["engine_pid"], await at_the_gate(site, 0, 2)
    os.kill(engine, signal.SIGSTOP)
    site.open_gate()
    await asking
    assert supervisor.standby("none")["problem"] == "it makes no progress"
    os.kill(engine, signal.SIGCONT)
    assert supervisor.standby()["pid"] == engine
    assert supervisor.status()["restarts"] == 0
    assert site.rig.incidents() == []


@pytest.mark.slow
async def test_a_wrong_suspicion_lengthens_the_timeout_and_that_is_remembered(site):
    supervisor = site.start()
    assert supervisor.status()["failover"]["after_seconds"] == 10
    site.strike(signal.SIGSTOP)
    supervisor.event("stalled")
    site.strike(signal.SIGCONT)
    supervisor.event("stall_ended")
    assert (learned := supervisor.status()["failover"]["after_seconds"]) >= 35
    supervisor.process.terminate()
    assert supervisor.exit_code() == 0
    assert site.start().status()["failover"]["after_seconds"] == learned


@pytest.mark.slow
async def test_a_pause_in_a_stream_is_learned(site):
    supervisor = site.start()
    _, data = await site.ask(body_of(4, max_tokens=2, pace=2.2, stream=True))
    Received.parse(data).assert_is_one_answer()
    assert await site.until(lambda: supervisor.metric("longest_gap_seconds")) >= 2.2
    assert supervisor.metric("failover_after_seconds") >= 11


@pytest.mark.slow
async def test_with_nowhere_to_move_a_stall_prepares_the_next_launch(site):
    site.rig.install_package(site.engine)
    supervisor = site.start("--supervisor-failover-after=0.3", "--supervisor-hang-timeout=4")
    assert supervisor.status()["spare"]["state"] == "off"
    site.strike(signal.SIGSTOP)
    supervisor.serving(restarts=1)
    assert supervisor.metric("spare_launches_total") == 1
    supervisor.spare("off")


@pytest.mark.slow
async def test_the_standby_has_the_adapters_that_clients_have_loaded(site):
    supervisor = start(site)
    await site.load_lora("lora-a")
    site.keep_down()
    site.strike(signal.SIGKILL)
    supervisor.event("failed_over")
    await assert_answered(site, body_of(0, model="lora-a"))


@pytest.mark.slow
async def test_a_crowd_loses_nothing_when_either_engine_or_both_fail(site):
    supervisor, crowd = start(site, *LENIENT, "--with-worker"), Crowd(site, 32)

    async def break_things():
        for victims in (["engine"], ["standby"], ["engine", "standby"], ["engine"]):
            await crowd.until_all_are_answered()
            standby = (await asyncio.to_thread(supervisor.standby))["pid"]
            pids = {"standby": standby, "engine": supervisor.status()["engine_pid"]}
            for victim in victims:
                os.kill(pids[victim], signal.SIGKILL)
            await site.until(lambda old=standby: supervisor.status()["standby"]["pid"] != old)

    await crowd.ask_during(break_things())
    crowd.assert_lost_nothing()
    supervisor.standby()
    processes = supervisor.descendants()
    supervisor.process.terminate()
    assert supervisor.exit_code() == 0
    assert not any(is_alive(process.pid) for process in processes)
    assert supervisor.events()[-1]["event"] == "stopped"


@pytest.mark.slow
def test_a_later_supervisor_ends_both_engines_of_a_killed_one(site):
    supervisor = start(site)
    engines = [supervisor.status()["engine_pid"], supervisor.standby()["pid"]]
    second = site.rig.state / "processes-2.json"
    wait_for(lambda: second.exists() and str(engines[1]) in second.read_text())
    supervisor.kill_with_shim()
    site.start()
    assert not any(map(is_alive, engines))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--supervisor-standby=awake"], "standby needs the proxy"),
        (["--supervisor-failover=http://127.0.0.1:1"], "failover needs the proxy"),
        ([*AWAKE, "--supervisor-proxy", "--nnodes=2"], "one node of several"),
        ([*AWAKE, "--supervisor-proxy", "--supervisor-max-restarts=0"], "max-restarts is 0"),
        ([*AWAKE, "--supervisor-proxy", "--supervisor-standby-env=VLLM_API_KEY=k"], "API key"),
        (["--supervisor-standby-env=1,2"], "expected variables"),
        (["--supervisor-failover-after=soon"], "expected auto, off or a duration"),
    ],
)
def test_what_cannot_work_is_refused(rig, flags, message):
    result = rig.command("serve", "fake", "--port", rig.port, *flags)
    assert result.returncode == 2
    assert message in result.stderr
