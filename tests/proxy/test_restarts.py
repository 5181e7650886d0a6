"""A crash looks like a pause.

FAULTS sets how many the crowd lives through; `make test-kills` has 50.
"""

import asyncio
import json
import os
import random
import signal

import pytest

from tests.proxy.crowd import BLOWS, LENIENT, Crowd, assert_answered, body_of
from tests.streams import Received

FAULTS = int(os.environ.get("FAULTS", 4))
SLOW = {"prompt": "Hi", "max_tokens": 150, "pace": 0.01, "stream": True, "tag": "slow"}


@pytest.mark.timeout(60 + 15 * FAULTS)
async def test_a_crowd_gets_whole_answers_through_crashes_and_hangs(site):
    supervisor, crowd, chance = site.start(*LENIENT), Crowd(site, 64), random.Random(6)

    async def break_things():
        for count in range(FAULTS):
            await crowd.until_all_are_answered()
            await asyncio.sleep(chance.uniform(0, 0.4))
            site.strike(BLOWS[count % 4])
            await asyncio.to_thread(supervisor.serving, count + 1)

    await crowd.ask_during(break_things())
    crowd.assert_lost_nothing()


async def test_a_request_that_kills_the_engine_costs_three_restarts_and_no_rung(site):
    supervisor = site.start()
    poison = {"prompt": "private POISON", "max_tokens": 5}
    neighbours = [assert_answered(site, body_of(number)) for number in range(8)]
    *_, (reply, data) = await asyncio.gather(*neighbours, site.ask(poison))
    assert (reply.status, json.loads(data)["error"]["code"]) == (422, "request_crashes_engine")
    status = supervisor.serving(restarts=3)
    assert (status["degraded"], status["failures_in_a_row"]) == ([], 0)
    await site.until(lambda: "POST /v1/completions, 45 bytes" in str(site.rig.incidents()))
    assert "private" not in str(site.rig.incidents())

    assert (await site.ask(poison | {"user": "another"}))[0].status == 422
    assert supervisor.metric("requests_total", fate="refused") == 1
    site.rig.command("reset")
    again = asyncio.create_task(site.ask(poison))
    await site.until(lambda: supervisor.status()["restarts"] > 3)
    again.cancel()


async def test_a_request_that_hangs_the_engine_is_found_behind_a_long_innocent_one(site):
    supervisor = site.start(*LENIENT)
    long = asyncio.create_task(site.ask(SLOW | {"stream": False, "pace": 1}))
    await site.until(site.notes)
    reply, _ = await site.ask({"prompt": "POISON", "max_tokens": 5, "hangs": True})
    assert (reply.status, supervisor.serving(restarts=3)["degraded"]) == (422, [])
    await assert_answered(site, body_of(0))
    assert not long.done()
    long.cancel()


async def test_held_requests_go_in_order_and_the_rest_are_told_when_to_retry(site):
    supervisor = site.start("--supervisor-max-held=5", "--supervisor-proxy-buffer=30K")
    site.keep_down()
    site.strike(signal.SIGUSR1)
    supervisor.until(state="starting")
    reply, data = await site.ask(body_of(0, padding="x" * 20_000))
    assert (reply.status, b"no room" in data) == (503, True)
    held = []
    for number in range(5):
        held.append(asyncio.create_task(assert_answered(site, body_of(number, tag=number))))
        await site.until(lambda: site.requests()["waiting"] == len(held))
    reply, data = await site.ask(body_of(9))
    assert (reply.status, reply.headers["Retry-After"]) == (503, "15")
    assert json.loads(data)["error"]["code"] == "device_fault"
    site.keep_down(False)
    await asyncio.gather(*held)
    assert site.notes() == [f"began {number}" for number in range(5)]


async def broken_stream(site, body, blow=signal.SIGKILL):
    async with site.session.post(site.url + "/v1/completions", json=body) as reply:
        first = await reply.content.readuntil(b"\n\n")
        site.strike(blow)
        return first + await reply.read()


async def test_an_open_stream_is_kept_alive_until_its_wait_runs_out(site):
    site.start("--supervisor-hold-timeout=5.5")
    site.keep_down()
    data = await broken_stream(site, SLOW)
    assert b"\n\n: the engine is restarting\n\n" in data
    assert "in time" in Received.parse(data).error["message"]


async def test_structured_output_ends_in_an_error_instead_of_a_wrong_answer(site):
    site.start()
    data = await broken_stream(site, SLOW | {"response_format": {"type": "json_object"}})
    assert Received.parse(data).error["code"] == "cannot_continue"
    assert (site.notes(), site.requests()["failed"]) == (["began slow"], 1)


async def test_giving_up_answers_those_who_wait(site):
    supervisor = site.start("--supervisor-max-restarts=0")
    data = await broken_stream(site, SLOW, signal.SIGUSR1)
    assert (Received.parse(data).error["code"], supervisor.exit_code()) == ("device_fault", 1)


@pytest.mark.parametrize(
    ("how", "flags"), [("stop", ()), ("restart", ("--supervisor-drain-timeout=0",))]
)
async def test_a_stream_outlasts_a_stop_and_a_restart(site, how, flags):
    supervisor = site.start(*flags)
    body = SLOW | {"max_tokens": 400}
    asking = asyncio.create_task(assert_answered(site, body))
    await site.until(site.notes)
    supervisor.process.terminate() if how == "stop" else site.rig.command("restart")
    await asking
    assert supervisor.exit_code() == 0 if how == "stop" else site.requests()["resumed"] == 1


async def test_tokens_that_reach_clients_count_as_progress(site):
    supervisor = site.start("--supervisor-hang-timeout=1.5")
    await assert_answered(site, SLOW | {"max_tokens": 600, "starves_others": True})
    assert supervisor.metric("probes_total", outcome="unanswered") >= 2
    assert supervisor.status()["restarts"] == 0
