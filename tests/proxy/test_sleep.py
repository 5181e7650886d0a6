"""A sleeping standby on a full device, with the scripted driver."""

import signal

import psutil
import pytest

from tests.harness import http, wait_for
from tests.process.test_gpus import IDLE, NVML, set_gpus
from tests.proxy.crowd import assert_answered, body_of
from tests.proxy.test_standby import at_the_gate

ASLEEP = ("--supervisor-standby=asleep", "--supervisor-stable-after=1")


def start(site, gib=70):
    site.rig.environ["PYTHONPATH"] = str(NVML)
    set_gpus(site.rig, [IDLE])
    return site.start(*ASLEEP, f"--device-gib={gib}")


async def test_the_standby_wakes_only_when_the_memory_is_free(site):
    supervisor = start(site)
    sleeper = supervisor.standby()["pid"]
    assert (
        psutil.Process(sleeper).create_time()
        < psutil.Process(supervisor.status()["engine_pid"]).create_time()
    )
    assert "--enable-sleep-mode" in psutil.Process(sleeper).cmdline()
    assert not supervisor.events("memory_wait")
    asking = await at_the_gate(site, 0)
    set_gpus(site.rig, [{"free": 9}])  # The driver is slow to free it.
    site.strike(signal.SIGKILL)
    supervisor.event("memory_wait")
    assert "wake_up" not in site.notes()
    set_gpus(site.rig, [IDLE])
    site.open_gate()
    await asking
    assert supervisor.serving(restarts=0)["engine_pid"] == sleeper
    assert site.rig.finished_incident()["outcome"] == "recovered"

    assert "too little free memory on GPU 0" in supervisor.event("standby_missing")["detail"]
    assert "The spare stands in" in supervisor.standby("none")["problem"]
    site.order("restart")
    supervisor.standby()
    await site.until(lambda: supervisor.status()["ready"])
    assert site.notes().count("sleep") == 2
    assert not supervisor.events("memory_held")


@pytest.mark.slow
async def test_the_standby_is_renewed_beside_the_engine_if_there_is_room(site):
    supervisor = start(site, gib=30)
    sleeper = supervisor.standby()["pid"]
    site.strike(signal.SIGKILL)
    await site.until(lambda: site.notes().count("sleep") == 2)
    supervisor.standby()
    assert supervisor.status()["engine_pid"] == sleeper
    assert not supervisor.events("memory_held")


@pytest.mark.slow
async def test_a_standby_that_does_not_wake_gives_way_to_a_launch(site):
    supervisor = start(site)
    (site.rig.folder / "cannot-wake_up").touch()
    asking = await at_the_gate(site, 0)
    site.strike(signal.SIGKILL)
    supervisor.event("standby_failed")
    site.open_gate()
    await asking
    assert supervisor.serving(restarts=1)["degraded"] == []


@pytest.mark.slow
async def test_an_engine_that_cannot_sleep_serves_without_a_standby(site):
    (site.rig.folder / "cannot-sleep").touch()
    supervisor = start(site)
    assert "/sleep gave status 500" in supervisor.event("sleep_failed")["detail"]
    await assert_answered(site, body_of(0))
    supervisor.event("standby_missing")


@pytest.mark.parametrize("dev_mode", [False, True])
def test_the_routes_of_dev_mode_are_blocked_unless_the_operator_turned_it_on(site, dev_mode):
    site.rig.environ |= {"VLLM_SERVER_DEV_MODE": "1"} if dev_mode else {}
    site.start(*ASLEEP)
    for route in ("/is_sleeping", "/is%5Fsleeping"):
        assert http.get(site.url + route).status_code == (200 if dev_mode else 404)
    if not dev_mode:
        assert http.post(site.url + "/sleep?level=2").status_code == 404
        assert site.notes() == ["sleep"]


def test_too_little_host_memory_for_the_weights_is_refused(rig):
    model = rig.folder / "model"
    model.mkdir()
    with (model / "model.safetensors").open("wb") as weights:
        weights.truncate(2 * psutil.virtual_memory().total)  # The file is sparse.
    result = rig.command("serve", model, "--port", rig.port, "--supervisor-proxy", *ASLEEP)
    assert result.returncode == 2
    assert "too little free host memory: the weights need" in result.stderr


def test_a_gpu_that_shares_the_hosts_memory_is_refused(rig):
    rig.environ["PYTHONPATH"] = str(NVML)
    set_gpus(rig, [{}])
    supervisor = rig.serve("--supervisor-proxy", *ASLEEP)
    assert supervisor.exit_code() == 2
    assert wait_for(lambda: "frees nothing" in supervisor.stderr.read_text())
