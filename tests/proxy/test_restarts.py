"""A crash looks like a pause.

FAULTS sets how many the crowd lives through; `make test-kills` has 50.
"""

import asyncio
import json
import os
import random
import shutil
import signal

import aiohttp
import pytest

from tests.marks import slow
from tests.proxy.crowd import BLOWS, LENIENT, Crowd, assert_answered, body_of
from tests.streams import Answer, Received

FAULTS = int(os.environ.get("FAULTS", 4))
STREAM = {"prompt": "Hi", "max_tokens": 150, "pace": 0.01, "stream": True, "tag": "stream"}
GATED_STREAM = STREAM | {"gate_at_token": 5}
GATED_RESPONSE = {"max_tokens": 40, "pace": 0.01, "gate_at_token": 5, "tag": "response"}
GATED_RESPONSE |= {"messages": [{"role": "user", "content": "say:xxxxxxxx"}]}
GATED_RESPONSE |= {"input": "say:xxxxxxxx", "max_output_tokens": 40}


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


async def test_held_requests_go_in_order_and_the_rest_are_told_when_to_retry(site):
    supervisor = site.start("--supervisor-max-held=5", "--supervisor-proxy-buffer=30K")
    site.keep_down()
    site.strike(signal.SIGUSR1)
    supervisor.until(state="starting")
    reply, data = await site.ask(body_of(0, padding="x" * 20_000))
    assert reply.status == 503
    assert b"no room" in data
    held = []
    for number in range(5):
        held.append(asyncio.create_task(assert_answered(site, body_of(number, tag=number))))
        await site.until(lambda: site.requests()["waiting"] == len(held))
    reply, data = await site.ask(body_of(9))
    assert reply.status == 503
    assert reply.headers["Retry-After"] == "15"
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
    site.start("--supervisor-hold-timeout=1")
    site.keep_down()
    data = await broken_stream(site, GATED_STREAM)
    assert b"\n\n: the engine is restarting\n\n" in data
    assert "in time" in Received.parse(data).error["message"]


async def test_structured_output_ends_in_an_error_instead_of_a_wrong_answer(site):
    site.start()
    data = await broken_stream(site, GATED_STREAM | {"response_format": {"type": "json_object"}})
    assert Received.parse(data).error["code"] == "cannot_continue"
    assert site.notes() == ["began stream"]
    assert site.requests()["failed"] == 1


async def test_giving_up_answers_those_who_wait(site):
    supervisor = site.start("--supervisor-max-restarts=0")
    data = await broken_stream(site, GATED_STREAM, signal.SIGUSR1)
    assert Received.parse(data).error["code"] == "device_fault"
    assert supervisor.exit_code() == 1


async def test_a_stop_waits_for_an_open_stream(site):
    supervisor = site.start()
    asking = asyncio.create_task(assert_answered(site, GATED_STREAM))
    await site.until(site.notes)
    supervisor.process.terminate()
    await site.until(lambda: supervisor.events("stop_asked"))
    site.open_gate()
    await asking
    assert supervisor.exit_code() == 0


async def test_a_stream_is_resumed_after_a_restart_command(site):
    supervisor = site.start("--supervisor-drain-timeout=0")
    asking = asyncio.create_task(assert_answered(site, GATED_STREAM))
    await site.until(site.notes)
    site.order("restart")
    supervisor.serving(restarts=1)
    site.open_gate()
    await asking
    assert site.requests()["resumed"] == 1


@pytest.mark.slow
async def test_tokens_that_reach_clients_count_as_progress(site):
    supervisor = site.start("--supervisor-hang-timeout=1.5")
    await assert_answered(site, STREAM | {"max_tokens": 600, "starves_others": True})
    assert supervisor.status()["restarts"] == 0


@pytest.mark.parametrize("path", ["/v1/messages", slow("/v1/responses")])
@pytest.mark.parametrize("by", ["restart", "SIGTERM to the engine"])
async def test_an_abort_that_looks_like_an_answer_is_replayed(site, path, by):
    supervisor = site.start("--supervisor-drain-timeout=0")
    asking = asyncio.ensure_future(site.session.post(site.url + path, json=GATED_RESPONSE))
    await site.until(site.notes)
    if by == "restart":
        await asyncio.to_thread(site.order, "restart")
    else:
        site.strike(signal.SIGTERM)
    supervisor.serving(restarts=1)
    site.open_gate()
    assert (await (await asking).json())["text"] == "xxxxxxxx"
    assert site.requests()["replayed"] == 1


@pytest.mark.parametrize("grace", [0, slow(2)])
async def test_an_aborted_stream_of_responses_does_not_pass_for_a_whole_one(site, grace):
    site.start(f"--shutdown-timeout={grace}")
    body = GATED_RESPONSE | {"stream": True}
    async with site.session.post(site.url + "/v1/responses", json=body) as reply:
        first = await reply.content.readuntil(b"delta")
        site.strike(signal.SIGTERM)
        await asyncio.to_thread(site.supervisor.serving, 1)
        site.open_gate()
        assert Answer.parse("/v1/responses", first + await reply.read()).text == "xxxxxxxx"


async def test_events_that_come_before_any_token_do_not_hide_a_hang(site):
    supervisor = site.start("--supervisor-hang-timeout=1.5", "--supervisor-max-hang-timeout=3")
    site.strike(signal.SIGWINCH)
    for _ in range(150):
        async with site.session.post(
            site.url + "/v1/responses", json=GATED_RESPONSE | {"stream": True}
        ) as reply:
            await reply.content.readany()
        if supervisor.events("hung"):
            return
        await asyncio.sleep(0.1)  # The pace of the clients is the load under test.
    pytest.fail("the hang was not noticed")


async def test_a_browsers_preflight_waits_for_the_engine(site):
    supervisor = site.start("--api-key=the-key")
    site.keep_down()
    site.strike(signal.SIGKILL)
    supervisor.until(state="starting")
    preflight = asyncio.ensure_future(site.session.options(site.url + "/v1/completions"))
    await site.until(lambda: site.requests()["waiting"] == 1)
    site.keep_down(False)
    assert (await preflight).headers["Access-Control-Allow-Origin"] == "*"


@pytest.mark.slow
async def test_an_engine_whose_socket_file_is_removed_goes_on_serving(site):
    supervisor = site.start()
    for restarts in (0, 1):
        supervisor.serving(restarts)
        (socket_file,) = site.rig.runtime_root.glob("*/engine.sock")
        shutil.rmtree(socket_file.parent)
        await asyncio.to_thread(supervisor.await_probes, 3)
        await assert_answered(site, body_of(0))
        assert supervisor.status()["restarts"] == restarts
        site.order("restart")


async def test_the_proxys_own_socket_file_is_made_again(site):
    file = site.rig.folder / "front.sock"
    supervisor = site.start("--uds", file)
    file.unlink()
    await site.until(lambda: supervisor.events("socket_removed"))
    async with aiohttp.ClientSession(connector=aiohttp.UnixConnector(str(file))) as session:
        assert (await session.get("http://localhost/v1/models")).status == 200
