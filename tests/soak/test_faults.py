"""Random faults in the scripted engine, under load, with the proxy, TLS and the spare on."""

import asyncio
import itertools
import os
import random
import signal
from collections import Counter
from contextlib import suppress

import aiohttp
import psutil
import pytest

from tests.harness import is_alive, wait_for
from tests.proxy.conftest import ENGINE
from tests.proxy.crowd import LENIENT, Crowd, assert_answered, body_of
from tests.soak.footprint import Footprint

FAULTS = int(os.environ.get("FAULTS", 300))
CLIENTS, QUIET_CLIENTS, IMPATIENT_CLIENTS = 32, 1100, 4
WAVE_EVERY = 50
"""At each such fault, as many more streams as there are quiet clients are in mid-answer."""
# Each has its victim, its blow and its weight. A freeze takes seconds, so it is the rarer.
KINDS = {
    "killed": ("engine", signal.SIGKILL, 3),
    "CUDA error": ("engine", signal.SIGUSR1, 3),
    "aborted": ("engine", signal.SIGUSR2, 2),
    "frozen": ("engine", signal.SIGSTOP, 1),
    "killed with its spare": ("both", signal.SIGKILL, 1),
}
CURABLE = "cured only by eager"


def processes_of(rig):
    everyone = psutil.process_iter(["environ"])
    marked = (p for p in everyone if (p.info["environ"] or {}).get("FAKE_VLLM") == str(rig.folder))
    return [process for process in marked if is_alive(process.pid)]


def strike(supervisor, victim, blow):
    before = supervisor.until(state="serving")
    engine = psutil.Process(before["engine_pid"])
    launch = [engine.parent(), engine, *engine.children(recursive=True)]
    assert len(launch) >= 3
    if victim == "both":
        supervisor.spare()
        shims = set(psutil.Process(supervisor.process.pid).children()) - set(launch)
        (spare,) = (child for shim in shims for child in shim.children())
        spare.kill()
    engine.send_signal(blow)
    wait_for(lambda: supervisor.status()["restarts"] > before["restarts"])
    assert [process for process in launch if process.is_running()] == []
    supervisor.until(state="serving")


async def keep_connected(site):
    """One connection, which now and then asks for the models."""
    connector = aiohttp.TCPConnector(ssl=site.tls, keepalive_timeout=60)
    async with aiohttp.ClientSession(connector=connector) as session:
        while True:
            async with session.get(site.url + "/v1/models") as reply:
                assert reply.status == 200
                assert await reply.read()
            await asyncio.sleep(random.uniform(20, 40))


async def keep_leaving(site, numbers):
    for number in numbers:
        patience = aiohttp.ClientTimeout(total=random.uniform(0.01, 0.5))
        with suppress(asyncio.TimeoutError):
            await site.ask(body_of(number, max_tokens=200), timeout=patience)


async def meet_a_curable_fault(site, crowd):
    """From the operator's own flags, every answer crashes the engine until it is eager."""
    await asyncio.to_thread(site.order, "reset")
    site.break_every_launch(at_token=10, unless="--enforce-eager")
    await asyncio.to_thread(strike, site.supervisor, "engine", signal.SIGKILL)
    for _ in range(2):  # An answer may have been past that token already.
        await crowd.until_all_are_answered()
    assert "eager" in site.supervisor.status()["degraded"]
    site.break_every_launch()


async def meet_a_wave(site, numbers, kill_engine):
    (site.rig.folder / "notes").unlink(missing_ok=True)
    bodies = [body_of(n, max_tokens=6, pace=1, stream=True, tag=n) for n in numbers]
    wave = asyncio.gather(*(assert_answered(site, body) for body in bodies))
    await site.until(lambda: len(site.notes()) >= len(bodies))
    await asyncio.to_thread(kill_engine)
    await wave


@pytest.mark.timeout(60 + 15 * FAULTS)
async def test_nothing_is_lost_left_or_leaked(site, many_descriptors):
    site.rig.install_package(ENGINE)
    flags = [f"--supervisor-max-incidents={FAULTS // 10}", "--supervisor-max-held=4096"]
    supervisor = site.start(
        *LENIENT, *flags, *site.use_tls(), "--supervisor-spare", "--with-worker"
    )
    crowd, chance, footprints = Crowd(site, CLIENTS), random.Random(7), []
    weights = [weight for *_, weight in KINDS.values()]
    faults = chance.choices([*KINDS, CURABLE], [*weights, 0.5], k=FAULTS)
    numbers = itertools.count(10**9)
    others = asyncio.gather(
        *(keep_connected(site) for _ in range(QUIET_CLIENTS)),
        *(keep_leaving(site, numbers) for _ in range(IMPATIENT_CLIENTS)),
    )

    async def break_things():
        await site.until(lambda: Footprint.of(supervisor, site.rig.state).descriptors > 1100)
        for count, fault in enumerate(faults):
            await crowd.until_all_are_answered()
            assert not others.done(), others.exception()
            footprints.append(Footprint.of(supervisor, site.rig.state))
            await asyncio.sleep(chance.uniform(0, 0.3))
            if count % WAVE_EVERY == 0:
                wave = list(itertools.islice(numbers, QUIET_CLIENTS))
                await meet_a_wave(site, wave, lambda: strike(supervisor, "engine", signal.SIGKILL))
            elif fault == CURABLE:
                await meet_a_curable_fault(site, crowd)
            else:
                await asyncio.to_thread(strike, supervisor, *KINDS[fault][:2])

    await crowd.ask_during(break_things())
    others.cancel()
    await asyncio.gather(others, return_exceptions=True)
    fifth = FAULTS // 5
    floors = [Footprint.least(footprints[n * fifth : (n + 1) * fifth]) for n in range(5)]
    restarts, warm = supervisor.status()["restarts"], supervisor.metric("spare_launches_total")
    print(Counter(faults), f"{restarts} restarts, {warm:.0f} from a spare", *floors, sep="\n")
    crowd.assert_lost_nothing()
    assert min(floor.descriptors for floor in floors) > 1024
    assert supervisor.events("cure_confirmed") or CURABLE not in faults
    floors[-1].assert_is_level_with(floors[1])  # The first fifth fills the store of incidents.
    assert processes_of(site.rig)
    supervisor.process.terminate()
    assert supervisor.exit_code() == 0
    assert processes_of(site.rig) == []
