"""Requests go to other replicas while no engine serves here."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
import trustme

from tests.harness import http
from tests.proxy.conftest import Site
from tests.proxy.crowd import LENIENT, Crowd, assert_answered, body_of
from tests.proxy.test_standby import at_the_gate
from tests.rig import Rig


@pytest.fixture
def others(site):
    """Makes further sites, each with its own folder."""
    with ExitStack() as rigs:
        yield lambda count: [
            Site(rigs.enter_context(Rig(fork=True)), site.session) for _ in range(count)
        ]


def start_fleet(sites, *flags):
    """Each lists all, itself too, as the name of a headless Service does."""
    listed = f"--supervisor-failover={','.join(each.url for each in sites)}"
    for each in sites:
        each.supervisor = each.rig.serve("--supervisor-proxy", listed, *flags)
    for each in sites:
        each.supervisor.serving()
        each.supervisor.replicas(len(sites) - 1)


def began(site):
    return [note for note in site.notes() if note.startswith("began")]


async def test_with_three_replicas_interrupted_requests_go_on_at_one_of_them(site, others):
    rest = others(2)
    start_fleet([site, *rest], "--api-key=secret-key")
    site.session.headers["Authorization"] = "Bearer secret-key"
    await assert_answered(site, body_of(5, tag="at home"))
    bodies = [body_of(number, gate_at_token=10, tag=number) for number in range(4)]
    asking = asyncio.gather(*(assert_answered(site, body) for body in bodies))
    await site.until(lambda: len(began(site)) == 5)
    assert not any(map(began, rest))
    site.keep_down()
    site.strike(signal.SIGUSR1)
    for each in rest:
        each.open_gate()
    await asking
    assert sorted(len(began(each)) for each in rest) == [0, 4]
    await asyncio.gather(*(assert_answered(site, body_of(n, tag=n)) for n in range(10, 30)))
    assert all(map(began, rest))
    assert (site.requests()["forwarded"], site.requests()["held"]) == (24, 0)
    assert http.get(site.url + "/health").status_code == 503


@pytest.mark.slow
async def test_with_two_replicas_only_new_requests_leave_unless_it_was_a_drill(site, others):
    (other,) = others(1)
    start_fleet([site, other])
    other.open_gate()
    asking = await at_the_gate(site, 0)
    site.keep_down()
    site.strike(signal.SIGKILL)
    await site.until(lambda: site.requests()["waiting"] == 1)
    await assert_answered(site, body_of(1))
    assert (site.requests()["waiting"], site.requests()["forwarded"]) == (1, 1)
    site.keep_down(False)
    await site.until(lambda: site.notes().count("at the gate") == 2)

    site.keep_down()
    fresh = asyncio.create_task(assert_answered(site, body_of(4, gate_at_token=10)))
    await site.until(lambda: site.notes().count("at the gate") == 3)
    drill = asyncio.create_task(asyncio.to_thread(site.order, "drill", "crash", "--yes"))
    await fresh
    site.open_gate()
    site.keep_down(False)
    await asyncio.gather(asking, drill)


@pytest.mark.slow
async def test_a_poison_request_leaves_one_of_three_replicas_serving(site, others):
    rest = others(2)
    start_fleet([site, *rest], "--supervisor-ladder=eager")
    poison = body_of(2, fault={"at_token": 5})
    replies = await asyncio.gather(*(site.ask(poison) for _ in range(4)))
    assert [reply.status for reply, _ in replies] == [422] * 4
    assert (await site.ask(poison))[0].status == 422
    assert sorted(each.supervisor.status()["restarts"] for each in rest) == [0, 1]


@pytest.mark.slow
async def test_a_request_is_forwarded_once_and_comes_home_if_its_replica_fails(site, others):
    second, third = others(2)
    third.start()
    second.start(f"--supervisor-failover={third.url}").replicas(1)
    site.start(f"--supervisor-failover={second.url}").replicas(1)
    go_down(site)
    asking = asyncio.create_task(assert_answered(site, body_of(0, gate_at_token=10)))
    await site.until(second.notes)
    second.keep_down()
    second.strike(signal.SIGUSR1)
    await site.until(lambda: site.requests()["waiting"] == 1)
    site.open_gate()
    site.keep_down(False)
    await asking
    assert second.requests()["forwarded"] == second.requests()["waiting"] == 0


@pytest.fixture
def bare(site, others):
    """Starts a scripted engine without a supervisor. Its site has the engine as `process`."""

    def start(model="fake"):
        (other,) = others(1)
        argv = [sys.executable, site.engine, "serve", model, f"--port={other.rig.port}"]
        other.process = engines.enter_context(subprocess.Popen(argv, env=other.rig.environ))
        engines.callback(other.process.kill)
        return other

    with ExitStack() as engines:
        yield start


def go_down(site):
    site.keep_down()
    site.strike(signal.SIGKILL)
    site.supervisor.until(state="starting")


@pytest.mark.slow
async def test_a_bare_engine_is_used_only_if_it_serves_the_same_model(site, bare):
    urls = [bare(model).url.replace("127.0.0.1", "localhost") for model in ("fake", "other")]
    site.start(f"--supervisor-failover={','.join(urls)}").replicas(1)
    await site.until(lambda: "its fake is other" in site.rig.command("status").stdout)
    go_down(site)
    await assert_answered(site, body_of(0))
    asking = asyncio.create_task(site.ask(body_of(2, model="lora-a")))  # It lacks that one.
    await site.until(lambda: site.requests()["waiting"] == 1)
    site.keep_down(False)
    assert (await asking)[0].status == 404


@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGWINCH])
@pytest.mark.slow
async def test_an_answer_that_a_bare_engine_aborts_or_never_gives_is_made_here(site, bare, blow):
    other = bare()
    site.start(f"--supervisor-failover={other.url}", "--supervisor-hang-timeout=2").replicas(1)
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "gate_at_token": 5}

    async def ask():
        async with site.session.post(site.url + "/v1/messages", json=body) as reply:
            return reply.status, await reply.json()

    site.open_gate()
    whole = await ask()
    go_down(site)
    asking = asyncio.create_task(ask())
    await site.until(other.notes)
    other.process.send_signal(blow)
    site.keep_down(False)
    assert await asking == whole
    assert site.requests()["replayed"] == 1


@pytest.mark.parametrize("is_trusted", [True, False])
@pytest.mark.slow
async def test_a_replicas_certificate_is_verified(site, others, is_trusted):
    (other,), authority = others(1), trustme.CA()
    file = other.rig.folder / "server.pem"
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(file)
    other.start(f"--ssl-certfile={file}", f"--ssl-keyfile={file}")
    if is_trusted:
        site.rig.environ["SSL_CERT_FILE"] = str(site.rig.folder / "authority.pem")
        authority.cert_pem.write_to_path(site.rig.environ["SSL_CERT_FILE"])
    site.keep_down()  # Even its first start sends requests on.
    site.supervisor = site.rig.serve(
        "--supervisor-proxy", f"--supervisor-failover=https://localhost:{other.rig.port}"
    )
    if is_trusted:
        site.supervisor.replicas(1)
        await assert_answered(site, body_of(0))
    else:
        await site.until(lambda: "certificate is not trusted" in str(site.supervisor.status()))
        assert (await site.ask(body_of(0)))[0].status == 503


@pytest.mark.slow
async def test_requests_leave_a_stalled_engine_long_before_it_is_ended(site, others):
    rest = others(2)
    for each in rest:
        each.start()
    listed = f"--supervisor-failover={','.join(each.url for each in rest)}"
    site.start(listed, "--supervisor-failover-after=1").replicas(2)
    asking = await at_the_gate(site, 0, 2)
    site.strike(signal.SIGWINCH)
    for each in rest:
        each.open_gate()
    await asking
    await assert_answered(site, body_of(1))
    assert site.supervisor.serving(restarts=0)["failover"]["stalled"]


@pytest.mark.slow
async def test_a_stop_waits_for_the_answers_from_a_replica(site, others):
    (other,) = others(1)
    start_fleet([site, other])
    go_down(site)
    asking = asyncio.create_task(assert_answered(site, body_of(0, gate_at_token=10)))
    await site.until(other.notes)
    site.supervisor.process.terminate()
    site.supervisor.event("stopped")
    other.open_gate()
    await asking
    assert site.supervisor.exit_code() == 0


@pytest.mark.slow
async def test_a_crowd_loses_nothing_while_replicas_fail_in_turn(site, others):
    fleet, crowd = [site, *others(2)], Crowd(site, 32)
    start_fleet(fleet, *LENIENT)

    async def break_things():
        for restarts, victims in enumerate([fleet[:1], fleet[:2], fleet], 1):
            await crowd.until_all_are_answered()
            for victim in victims:
                await site.until(lambda each=victim: each.supervisor.status()["ready"])
                victim.strike(signal.SIGKILL)
            await asyncio.to_thread(site.supervisor.serving, restarts)

    await crowd.ask_during(break_things())
    crowd.assert_lost_nothing()
    assert site.requests()["forwarded"] > 0
