"""What every adapter must give, with the real supervisor over that engine's scripted fake."""

import asyncio
import json
import signal

import pytest

from tests.adapters.conftest import EngineSite
from tests.proxy.conftest import many_descriptors  # noqa: F401
from tests.rig import Rig

STREAM = {"stream": True, "stream_options": {"include_usage": True}}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "temperature": 0}
COMPLETION = {"prompt": "Once", "max_tokens": 20, "temperature": 0}
REQUESTS = [CHAT | STREAM, COMPLETION | STREAM, CHAT]
HANG = "--supervisor-hang-timeout=2"


async def answer_to(site, body, **options):
    """Return the text and the usage, after checking that they came as one whole answer."""
    reply, data = await site.ask(body, **options)
    assert reply.status == 200, data
    if not body.get("stream"):
        return json.loads(data)["choices"], None
    *events, last = (line[6:] for line in data.decode().split("\n") if line.startswith("data: "))
    chunks = list(map(json.loads, events))
    assert not any("error" in chunk for chunk in chunks), chunks[-1]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert (last, len({chunk["id"] for chunk in chunks})) == ("[DONE]", 1)
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]
    text = "".join(c.get("text") or c.get("delta", {}).get("content") or "" for c in choices)
    return text, chunks[-1]["usage"]


async def assert_nobody_notices(site, blow, requests=REQUESTS):
    expected = [await answer_to(site, body) for body in REQUESTS]
    asked = asyncio.gather(*(answer_to(site, body | {"gate_at_token": 8}) for body in requests))
    await site.until(lambda: site.notes().count("at the gate") >= len(requests))
    await asyncio.to_thread(blow)
    await site.until(lambda: site.supervisor.status()["last_fault"])
    site.open_gate()
    assert await asked == [expected[REQUESTS.index(body)] for body in requests]


@pytest.mark.parametrize(
    ("blow", "kind"),
    [
        (signal.SIGUSR1, "device_fault"),
        pytest.param(signal.SIGKILL, "engine_crash", marks=pytest.mark.slow),
        pytest.param(signal.SIGWINCH, "engine_hang", marks=pytest.mark.slow),
    ],
)
async def test_no_client_notices_a_fault_and_its_cause_is_named(site, blow, kind):
    supervisor = site.start(HANG, "--supervisor-max-hang-timeout=4")
    await assert_nobody_notices(site, lambda: site.strike(blow))
    status = supervisor.serving(restarts=1)
    assert (status["engine"], status["last_fault"]["kind"]) == (site.engine.name, kind)
    assert [site.requests()[outcome] for outcome in ("resumed", "replayed", "failed")] == [2, 1, 0]
    report = site.rig.command("incidents", "last").stdout
    assert report.startswith(f"# {site.engine.name}: {kind}")


@pytest.mark.slow
@pytest.mark.usefixtures("many_descriptors")
async def test_more_than_a_thousand_streams_are_resumed(site):
    site.start()
    await assert_nobody_notices(site, lambda: site.strike(signal.SIGUSR1), REQUESTS[:2] * 550)
    assert site.requests()["resumed"] == 1100


async def test_a_step_cures_a_fault_with_the_engines_own_flag(site):
    site.break_every_launch(at_token=18, unless=site.engine.sync_flag)
    supervisor = site.start("--supervisor-ladder=sync_scheduling")
    await answer_to(site, CHAT)
    status = supervisor.status()
    assert (status["degraded"], status["changes"]) == (["sync_scheduling"], [site.engine.sync_flag])
    assert site.engine.sync_flag not in " ".join(status["last_fault"]["advice"])


@pytest.mark.slow
async def test_an_awake_standby_takes_over(site):
    site.start("--supervisor-standby=awake").standby()
    site.keep_down()
    await assert_nobody_notices(site, lambda: site.strike(signal.SIGUSR1))
    assert site.requests()["resumed"] == 2


@pytest.mark.slow
async def test_a_replica_takes_over(site):
    with Rig(fork=True) as second, Rig(fork=True) as third:
        replicas = [EngineSite(rig, site.session, site.engine) for rig in (second, third)]
        for replica in replicas:
            replica.open_gate()
            replica.start()
        site.start(f"--supervisor-failover={replicas[0].url},{replicas[1].url}").replicas(2)
        site.keep_down()
        await assert_nobody_notices(site, lambda: site.strike(signal.SIGUSR1))
        assert site.requests()["forwarded"] == 3


@pytest.mark.slow
async def test_a_reload_holds_requests_and_launches_the_new_arguments(site):
    supervisor = site.start()
    expected, before = await answer_to(site, REQUESTS[0]), supervisor.status()["engine_pid"]
    site.keep_down()
    words = "reload", "--", *site.arguments, site.engine.length_flag, "512"
    reloading = asyncio.create_task(asyncio.to_thread(site.order, *words))
    await site.until(lambda: supervisor.status()["engine_pid"] not in {before, None})
    asked = asyncio.create_task(answer_to(site, REQUESTS[0]))
    await site.until(lambda: supervisor.metric("held_requests"))
    site.keep_down(False)
    assert (await asked, await reloading) == (expected, None)


@pytest.mark.slow
async def test_the_key_is_needed_while_the_engine_is_down_and_is_never_shown(site):
    supervisor = site.start("--api-key", "a-key-for-tests")
    await answer_to(site, CHAT, headers={"Authorization": "Bearer a-key-for-tests"})
    site.keep_down()
    site.strike(signal.SIGUSR1)
    supervisor.until(state="starting")
    assert (await site.ask(CHAT))[0].status == 401
    shown = [supervisor.get("/status").text, json.dumps(site.last_incident())]
    assert "a-key-for-tests" not in "".join([*shown, supervisor.stderr.read_text()])
