"""Cure first, blame last: a request is refused only when no setting cures what it does."""

import asyncio
import json
import signal
import time
from contextlib import suppress

import aiohttp
import pytest

from tests.marks import slow
from tests.proxy.crowd import LENIENT, assert_answered, body_of

RUNGS = 3
"""The default ladder has this many rungs that change the scripted engine's command."""
SAFEST = ("--enforce-eager", "--no-async-scheduling")
EAGER = "--enforce-eager"
HANGS = ("--supervisor-hang-timeout=2", "--supervisor-max-hang-timeout=2")


def poison(name="private", **fault):
    return {"prompt": name, "max_tokens": 9999, "pace": 0.01, "fault": fault}


async def assert_refused(site, body):
    reply, data = await site.ask(body)
    assert reply.status == 422
    assert json.loads(data)["error"]["code"] == "request_crashes_engine"


async def begin_long_ones(site, count, seconds):
    """Half of them stream. Each needs `seconds` without a restart, or in all if it streams."""
    bodies = [body_of(n, max_tokens=10 * seconds, pace=0.1, stop=None, tag=n) for n in range(count)]
    asking = asyncio.gather(*(assert_answered(site, body) for body in bodies))
    await site.until(lambda: len(site.notes()) >= count)
    return asking


@pytest.mark.parametrize(
    "numbers",
    [[0], slow([2]), slow([0] * 8), slow(range(8))],
    ids=["stream", "whole", "identical", "different"],
)
async def test_a_fault_that_every_answer_meets_is_cured_as_fast_as_without_the_proxy(site, numbers):
    site.break_every_launch(at_token=20, unless=EAGER)
    supervisor = site.start()
    await asyncio.gather(*(assert_answered(site, body_of(n, stop=None)) for n in numbers))
    assert "eager cured a reproducible device_fault" in supervisor.event("cure_confirmed")["detail"]
    status = supervisor.serving(restarts=RUNGS)
    assert [rung["confirmed"] for rung in status["rungs"]] == [False, False, True]
    assert status["refusals"] == []


@pytest.mark.slow
async def test_a_fault_that_comes_with_time_is_not_held_against_a_long_request(site):
    site.break_every_launch(after_launch=2, unless=EAGER)
    supervisor = site.start()
    await assert_answered(site, body_of(2, max_tokens=300))
    assert "eager" in supervisor.serving(restarts=RUNGS)["degraded"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [{"at_token": 20}, {"after_launch": 1.5}], ids=str)
async def test_nobody_is_refused_if_no_other_request_would_complete_either(site, fault):
    site.break_every_launch(**fault)
    supervisor = site.start(*SAFEST, "--supervisor-max-restarts=5")
    reply, _ = await site.ask(body_of(2, max_tokens=300))
    assert reply.status == 503
    assert supervisor.exit_code() == 1
    assert not supervisor.events("request_blamed")


@pytest.mark.parametrize(
    ("fault", "flags", "most_restarts"),
    [
        # A busy machine can cost one more restart. test_suspects.py has the bound on a fake clock.
        ({"after": 0.05}, (), RUNGS + 2),
        slow({"after": 1.8}, (), RUNGS + 2),
        slow({"after": 0.5, "how": "exit"}, (), RUNGS + 2),
        slow({"after": 0.5}, SAFEST, 2 + 1),  # The refusal comes at the crash before the last one.
    ],
    ids=["at once", "after 1.8 s", "a plain crash", "with no rung"],
)
async def test_a_request_that_crashes_any_settings_is_found_among_long_ones(
    site, fault, flags, most_restarts
):
    supervisor = site.start(*flags)
    long_ones = await begin_long_ones(site, 120, seconds=8)
    began = time.monotonic()
    await site.until(lambda: time.monotonic() > began + 2.5)  # They are older than the culprit.
    refused, waits = asyncio.create_task(assert_refused(site, poison(**fault))), []
    while not refused.done():
        began = time.monotonic()
        await assert_answered(site, body_of(1000 + len(waits)))
        waits.append(time.monotonic() - began)
    await asyncio.gather(refused, long_ones)
    status = supervisor.until(state="serving")
    print(f"{status['restarts']} restarts; a new request waited up to {max(waits):.1f} s")
    assert status["restarts"] <= most_restarts
    assert max(waits) < 60
    assert status["degraded"] == []
    assert status["failures_in_a_row"] == 0
    assert not supervisor.events("cure_confirmed")


@pytest.mark.slow
async def test_it_is_found_although_all_came_at_the_same_moment(site):
    supervisor = site.start()
    bodies = [body_of(n, max_tokens=50, pace=0.1, stop=None) for n in range(120)]
    asking = [assert_answered(site, body) for body in bodies]
    asking.insert(70, assert_refused(site, poison(after=1)))
    await asyncio.gather(*asking)
    status = supervisor.until(state="serving", degraded=[])
    assert status["restarts"] <= RUNGS + 2


@pytest.mark.slow
async def test_a_request_that_strikes_late_is_found(site):
    supervisor = site.start(*SAFEST)
    long_ones = await begin_long_ones(site, 8, seconds=8)
    await assert_refused(site, poison(after=6))
    await long_ones
    assert supervisor.until(state="serving")["failures_in_a_row"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("pause", [0, 2.5], ids=["at once", "after the restart"])
async def test_a_request_that_hangs_the_engine_is_found_although_its_client_leaves(site, pause):
    supervisor = site.start(*HANGS, "--supervisor-ladder=eager")
    long_ones = await begin_long_ones(site, 16, seconds=12)
    body, impatient = poison(after=0.05, how="hang"), aiohttp.ClientTimeout(total=0.8)
    while not supervisor.status()["refusals"]:
        with suppress(asyncio.TimeoutError):
            await site.ask(body, timeout=impatient)
        await asyncio.sleep(pause)  # The client's backoff.
    await assert_refused(site, body)
    await long_ones
    assert supervisor.until(state="serving", degraded=[])["failures_in_a_row"] == 0


async def begin_a_trial(site, probes_per_crash):
    """Crash the engine twice under one long request, and return that request once it is tried."""
    asking = asyncio.create_task(site.ask(body_of(2, max_tokens=9999, tag="suspect")))
    for launch in (1, 2, 3):
        await site.until(lambda: site.notes().count("began suspect") == launch)  # noqa: B023
        if launch < 3:
            await asyncio.to_thread(site.supervisor.await_probes, probes_per_crash)
            site.strike(signal.SIGKILL)
    return asking


@pytest.mark.slow
async def test_a_request_that_is_only_passed_through_waits_for_a_trial(site):
    site.start()
    asking = await begin_a_trial(site, probes_per_crash=20)
    change = asyncio.ensure_future(site.session.post(site.url + "/v1/mirror"))
    load = asyncio.ensure_future(site.load_lora("lora-a"))
    await asyncio.to_thread(site.supervisor.await_probes, 3)
    assert not change.done()
    assert not load.done()
    assert (await change).status == 207
    await load
    asking.cancel()


@pytest.mark.slow
async def test_a_trial_ends_when_its_suspect_has_left(site):
    supervisor = site.start(*SAFEST)
    (await begin_a_trial(site, probes_per_crash=30)).cancel()
    probes = supervisor.metric("probes_total", outcome="passed")
    await assert_answered(site, body_of(0, max_tokens=1))
    assert supervisor.metric("probes_total", outcome="passed") < probes + 30


@pytest.mark.slow
async def test_a_health_check_that_meets_unrelated_crashes_is_no_suspect(site):
    supervisor = site.start(*LENIENT, *SAFEST)
    check = {"prompt": "Are you there?", "max_tokens": 9999, "pace": 0.01, "stream": True}
    for crash in range(4):
        for is_unlucky in [False] * 5 + [True]:
            async with site.session.post(site.url + "/v1/completions", json=check) as reply:
                assert b"choices" in await reply.content.readuntil(b"\n\n")
                if is_unlucky:
                    site.strike(signal.SIGKILL)
                    await site.until(lambda: supervisor.status()["restarts"] > crash)  # noqa: B023
    assert supervisor.serving(restarts=4)["refusals"] == []


async def test_a_refusal_names_no_text_and_can_be_lifted_without_forgetting_a_cure(site):
    supervisor = site.start("--supervisor-ladder=eager")
    await assert_answered(site, body_of(0, fault={"at_token": 5, "unless": EAGER}))
    await assert_refused(site, poison(after=0.05))
    status = supervisor.until(state="serving")
    assert status["degraded"] == ["eager"]
    assert status["refusals"][0]["request"].startswith("POST /v1/completions, 81 bytes")
    await site.until(lambda: "POST /v1/completions, 81 bytes" in str(site.rig.incidents()))
    assert "private" not in f"{status} {site.rig.incidents()} {supervisor.events()}"
    await assert_refused(site, poison(after=0.05) | {"user": "another"})
    assert supervisor.metric("refusals") == 1
    assert "reset --refusals" in site.rig.command("status").stdout

    site.order("reset", "--refusals")
    status = supervisor.status()
    assert status["refusals"] == []
    assert status["degraded"] == ["eager"]
    again = asyncio.create_task(site.ask(poison(after=0.05)))
    await site.until(lambda: supervisor.status()["restarts"] > status["restarts"])
    again.cancel()
    assert supervisor.until(state="serving")["degraded"] == ["eager"]


@pytest.mark.slow
async def test_a_refusal_ends_when_the_engines_version_changes(site):
    version = site.rig.folder / "version"
    version.write_text("0.32.0")
    supervisor = site.start(*SAFEST)
    await assert_refused(site, poison(after=0.05))
    restarts = supervisor.until(state="serving")["restarts"]
    version.write_text("0.33.0")
    site.order("restart")
    assert supervisor.serving(restarts + 1)["refusals"] == []


@pytest.mark.slow
async def test_the_third_culprit_in_an_hour_leaves_the_rungs_in_force(site):
    supervisor, degraded = site.start("--supervisor-ladder=eager"), []
    for name in "abc":
        await assert_refused(site, poison(name, after=0.05))
        degraded.append(supervisor.until(state="serving")["degraded"])
    assert degraded == [[], [], ["eager"]]
