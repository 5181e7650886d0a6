"""A reload under load: the requests wait, or go on, and never mix two models."""

import asyncio
import json
import signal

import psutil
import pytest

from tests.harness import is_alive, wait_for
from tests.proxy.crowd import Crowd, assert_answered, body_of
from tests.proxy.test_standby import AWAKE, at_the_gate
from tests.streams import Received


def words(site, *flags, model="fake"):
    return "--", model, "--host", "127.0.0.1", "--port", site.rig.port, *flags


async def reload(site, *flags, model="fake"):
    return await asyncio.to_thread(site.rig.command, "reload", *words(site, *flags, model=model))


def arguments_of(site):
    return psutil.Process(site.supervisor.status()["engine_pid"]).cmdline()


def start(site, *flags):
    supervisor = site.start(*flags)
    if any("standby" in flag for flag in flags):
        supervisor.standby()
    return supervisor


@pytest.mark.parametrize(
    "flags",
    [
        (),
        pytest.param(AWAKE, marks=pytest.mark.slow),
        pytest.param(("--supervisor-standby=asleep",), marks=pytest.mark.slow),
    ],
)
async def test_no_request_is_lost_in_a_reload_or_in_its_rollback(site, flags):
    supervisor, crowd = start(site, "--supervisor-drain-timeout=0.1", *flags), Crowd(site, 12)

    async def operate():
        await crowd.until_all_are_answered()
        outlasting_the_drain = await at_the_gate(site, 0, 2)
        assert (await reload(site, "--max-num-seqs=7")).returncode == 0
        site.open_gate()
        await outlasting_the_drain
        await crowd.until_all_are_answered()
        failed = await reload(site, "--cannot-load")
        assert failed.returncode == 1
        assert "NewForCausalLM" in "".join(failed.stderr.splitlines()[-5:])
        await crowd.until_all_are_answered()

    await crowd.ask_during(operate())
    crowd.assert_lost_nothing()
    assert "--max-num-seqs=7" in arguments_of(site)
    assert supervisor.metric("reloads_total", outcome="done") == 1
    assert supervisor.metric("reloads_total", outcome="rolled_back") == 1
    assert supervisor.status()["failures_in_a_row"] == 0
    if flags == AWAKE:
        assert supervisor.status()["downtime_seconds"] == 0
        assert "--max-num-seqs=7" in psutil.Process(supervisor.standby()["pid"]).cmdline()


async def test_a_stream_is_ended_and_not_resumed_on_another_model(site):
    start(site, "--supervisor-drain-timeout=0")
    whole = await at_the_gate(site, 2)
    stream = asyncio.create_task(site.ask(body_of(0, gate_at_token=10)))
    await site.until(lambda: site.notes().count("at the gate") == 2)
    assert (await reload(site, model="other")).returncode == 0
    site.open_gate()
    await whole
    assert "another model" in Received.parse((await stream)[1]).error["message"]


@pytest.mark.slow
async def test_a_stream_goes_on_when_the_other_model_is_rolled_back(site):
    start(site, "--supervisor-drain-timeout=0")
    asking = await at_the_gate(site, 0)
    assert (await reload(site, "--cannot-load", model="other")).returncode == 1
    site.open_gate()
    await asking


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fake/weights.bin", "template"])
async def test_a_rollback_resumes_no_stream_on_files_that_were_replaced(site, name):
    (file := site.rig.folder / name).parent.mkdir(exist_ok=True)
    file.write_text("old")
    start(site, "--supervisor-drain-timeout=0", "--chat-template=template")
    stream = asyncio.create_task(site.ask(body_of(0, gate_at_token=10)))
    await site.until(lambda: "at the gate" in site.notes())
    file.write_text("newer")
    failed = await asyncio.to_thread(
        site.rig.command, "reload", "--force", *words(site, "--cannot-load")
    )
    assert "NewForCausalLM" in failed.stderr
    assert "another model" in Received.parse((await stream)[1]).error["message"]


@pytest.mark.slow
async def test_with_a_standby_the_engine_is_untouched_until_the_new_one_serves(site):
    supervisor = start(site, *AWAKE)
    old, asking = supervisor.status()["engine_pid"], await at_the_gate(site, 0)
    site.keep_down()
    reloading = asyncio.create_task(reload(site, model="other"))
    await asyncio.to_thread(supervisor.standby, "starting")
    await assert_answered(site, body_of(1))
    assert supervisor.status()["engine_pid"] == old
    assert "reload is in progress" in site.rig.command("restart").stderr

    site.keep_down(False)
    assert (await reloading).returncode == 0
    assert (supervisor.status()["model"], "other" in arguments_of(site)) == ("other", True)
    site.open_gate()
    await asking  # It has drained on the old model.
    await site.until(lambda: not is_alive(old))
    assert not any(site.requests().values())


@pytest.mark.slow
async def test_requests_wait_for_the_new_engine_if_the_old_one_fails_meanwhile(site):
    supervisor = start(site, *AWAKE)
    asking = await at_the_gate(site, 0, 2)
    site.keep_down()
    reloading = asyncio.create_task(reload(site, "--max-num-seqs=7"))
    await asyncio.to_thread(supervisor.standby, "starting")
    site.strike(signal.SIGKILL)
    await site.until(lambda: site.requests()["waiting"] == 2)
    site.keep_down(False)
    site.open_gate()
    await asking
    assert (await reloading).returncode == 0
    assert supervisor.standby()["degraded"] == []


async def test_a_reload_that_takes_too_long_can_be_cancelled_while_requests_wait(site):
    supervisor = start(site)
    site.keep_down()
    reloading = asyncio.create_task(reload(site, "--max-num-seqs=7"))
    await asyncio.to_thread(supervisor.until, state="starting", restarts=1)
    asking = asyncio.create_task(assert_answered(site, body_of(0)))
    assert (supervisor.get("/readyz").status_code, supervisor.status()["accepting"]) == (503, True)
    site.order("reload", "--cancel")
    site.keep_down(False)
    await asking
    assert (await reloading).returncode == 1
    assert "--max-num-seqs=7" not in arguments_of(site)


@pytest.mark.slow
async def test_a_new_key_is_demanded_and_both_keys_stay_hidden(site):
    supervisor = start(site, "--api-key", "first-key")
    site.session.headers["Authorization"] = "Bearer first-key"
    await site.load_lora("lora-a")
    assert (await reload(site, "--api-key", "second-key")).returncode == 0
    for key, expected in (("first-key", 401), ("second-key", 200)):
        reply, _ = await site.ask(
            body_of(2, model="lora-a"), headers={"Authorization": f"Bearer {key}"}
        )
        assert reply.status == expected
    assert supervisor.status()["command"]["differs"]
    shown = json.dumps([site.rig.command("status").stdout, supervisor.events()])
    assert "first-key" not in shown
    assert "second-key" not in shown


async def test_a_new_limit_holds_at_once_and_a_cordon_turns_no_request_away(site):
    supervisor = start(site)
    site.order("reload", "--", "--supervisor-max-held=0")
    site.order("cordon")
    async with site.session.get(site.url + "/health") as reply:
        assert reply.status == 503
    await assert_answered(site, body_of(0))
    site.keep_down()
    site.strike(signal.SIGKILL)
    wait_for(lambda: not supervisor.status()["ready"])
    assert (await site.ask(body_of(2)))[0].status == 503


@pytest.mark.slow
async def test_more_than_a_thousand_streams_go_on_through_a_reload(site, many_descriptors):
    start(site, "--supervisor-drain-timeout=0")
    asking = await at_the_gate(site, *range(0, 4400, 4))
    assert (await reload(site, "--max-num-seqs=7")).returncode == 0
    site.open_gate()
    await asking
    assert (site.requests()["resumed"], site.requests()["failed"]) == (1100, 0)
