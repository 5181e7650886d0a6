"""Random faults in the scripted engine, under load, with a standby and with replicas."""

import asyncio
import itertools
import os
import random
import signal
from collections import Counter

import psutil
import pytest

from tests.harness import wait_for
from tests.proxy.crowd import LENIENT, Crowd
from tests.proxy.test_replicas import others, start_fleet  # noqa: F401
from tests.soak.footprint import Footprint
from tests.soak.test_faults import (
    CLIENTS,
    IMPATIENT_CLIENTS,
    QUIET_CLIENTS,
    WAVE_EVERY,
    keep_connected,
    keep_leaving,
    meet_a_wave,
    processes_of,
)

FAULTS = int(os.environ.get("FAULTS", 100))
BLOWS = (*[signal.SIGKILL, signal.SIGUSR1] * 3, signal.SIGUSR2, signal.SIGSTOP)
FLAGS = (
    *LENIENT,
    *("--supervisor-hang-timeout=4", "--supervisor-max-hang-timeout=4", "--with-worker"),
    *("--supervisor-failover-after=2", "--supervisor-stable-after=1"),
    *("--supervisor-max-held=4096", f"--supervisor-max-incidents={FAULTS // 10}"),
)


def strike(pids, blow):
    """Return once every process of these launches is gone."""
    engines = [psutil.Process(pid) for pid in pids]
    launches = [
        process for e in engines for process in (e.parent(), e, *e.children(recursive=True))
    ]
    for engine in engines:
        engine.send_signal(blow)
    wait_for(lambda: not any(process.is_running() for process in launches), 60)


async def soak(site, sites, choose_victims):
    crowd, chance, footprints, done = Crowd(site, CLIENTS), random.Random(7), [], Counter()
    numbers = itertools.count(10**9)
    quiet = asyncio.gather(
        *(keep_connected(site) for _ in range(QUIET_CLIENTS)),
        *(keep_leaving(site, numbers) for _ in range(IMPATIENT_CLIENTS)),
    )

    def strike_at_random():
        name, pids = choose_victims(chance)
        done[name] += 1
        strike(pids, chance.choice(BLOWS))

    async def break_things():
        await site.until(lambda: Footprint.of(site.supervisor, site.rig.state).descriptors > 1100)
        for count in range(FAULTS):
            await crowd.until_all_are_answered()
            assert not quiet.done(), quiet.exception()
            await asyncio.to_thread(choose_victims, chance)  # This waits until all are back.
            footprints.append(Footprint.of(site.supervisor, site.rig.state))
            if count % WAVE_EVERY == 0:
                wave = list(itertools.islice(numbers, QUIET_CLIENTS))
                await meet_a_wave(site, wave, lambda: strike([engine_of(site)], signal.SIGKILL))
            else:
                await asyncio.to_thread(strike_at_random)

    await crowd.ask_during(break_things())
    quiet.cancel()
    await asyncio.gather(quiet, return_exceptions=True)
    fifth = FAULTS // 5
    floors = [Footprint.least(footprints[n * fifth : (n + 1) * fifth]) for n in range(5)]
    print(done, *floors, sep="\n")
    crowd.assert_lost_nothing()
    floors[-1].assert_is_level_with(floors[-2])  # The last wave came before these two.
    for each in sites:
        assert processes_of(each.rig)
        each.supervisor.process.terminate()
        assert each.supervisor.exit_code() == 0
        assert processes_of(each.rig) == []


def engine_of(site):
    return site.supervisor.until(state="serving")["engine_pid"]


@pytest.mark.timeout(120 + 20 * FAULTS)
@pytest.mark.parametrize("mode", ["awake", "asleep"])
async def test_with_a_standby(site, many_descriptors, mode):
    site.rig.install_package(site.engine)
    site.start(*FLAGS, *site.use_tls(), "--supervisor-spare", f"--supervisor-standby={mode}")

    def choose_victims(chance):
        def are_both_ready():
            status = site.supervisor.status()
            return status if status["ready"] and status["standby"]["state"] == "ready" else None

        status = wait_for(are_both_ready, 60)
        engine, standby = status["engine_pid"], status["standby"]["pid"]
        victims = {"engine": [engine], "standby": [standby], "both": [engine, standby]}
        name = chance.choice(["engine", *victims])
        return name, victims[name]

    await soak(site, [site], choose_victims)


@pytest.mark.timeout(120 + 20 * FAULTS)
async def test_with_three_replicas(site, many_descriptors, others):  # noqa: F811
    fleet = [site, *others(2)]
    start_fleet(fleet, *FLAGS)

    def choose_victims(chance):
        site.supervisor.replicas(2)
        count = chance.choice([1, 1, 2, 3])
        return f"{count} of 3", [engine_of(each) for each in fleet][:count]

    await soak(site, fleet, choose_victims)
