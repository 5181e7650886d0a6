"""Random faults in the scripted engine, under load, with the proxy and the spare on."""

import asyncio
import os
import random
import signal
from collections import Counter

import psutil
import pytest

from tests.harness import is_alive, wait_for
from tests.proxy.conftest import ENGINE
from tests.proxy.crowd import LENIENT, Crowd
from tests.soak.footprint import Footprint

FAULTS = int(os.environ.get("FAULTS", 1000))
CLIENTS = 32
# Each has its victim, its blow and its weight. A freeze takes seconds, so it is the rarer.
KINDS = {
    "killed": ("engine", signal.SIGKILL, 3),
    "CUDA error": ("engine", signal.SIGUSR1, 3),
    "aborted": ("engine", signal.SIGUSR2, 2),
    "frozen": ("engine", signal.SIGSTOP, 1),
    "killed with its spare": ("both", signal.SIGKILL, 1),
}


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
        keepers = set(psutil.Process(supervisor.process.pid).children()) - set(launch)
        (spare,) = (child for keeper in keepers for child in keeper.children())
        spare.kill()
    engine.send_signal(blow)
    wait_for(lambda: supervisor.status()["restarts"] > before["restarts"])
    assert [process for process in launch if process.is_running()] == []
    supervisor.until(state="serving")


@pytest.mark.timeout(60 + 15 * FAULTS)
async def test_nothing_is_lost_left_or_leaked(site):
    site.rig.install_package(ENGINE)
    incidents = f"--supervisor-max-incidents={FAULTS // 10}"
    supervisor = site.start(*LENIENT, incidents, "--supervisor-spare", "--with-worker")
    crowd, chance, footprints = Crowd(site, CLIENTS), random.Random(7), []
    faults = chance.choices(list(KINDS), [weight for *_, weight in KINDS.values()], k=FAULTS)

    async def break_things():
        for fault in faults:
            await crowd.until_all_are_answered()
            footprints.append(Footprint.of(supervisor, site.rig.state))
            await asyncio.sleep(chance.uniform(0, 0.3))
            await asyncio.to_thread(strike, supervisor, *KINDS[fault][:2])

    await crowd.ask_during(break_things())
    fifth = FAULTS // 5
    floors = [Footprint.least(footprints[n * fifth : (n + 1) * fifth]) for n in range(5)]
    restarts, warm = supervisor.status()["restarts"], supervisor.metric("spare_launches_total")
    print(Counter(faults), f"{restarts} restarts, {warm:.0f} from a spare", *floors, sep="\n")
    crowd.assert_lost_nothing()
    floors[-1].assert_is_level_with(floors[1])  # The first fifth fills the store of incidents.
    assert processes_of(site.rig)
    supervisor.process.terminate()
    assert (supervisor.exit_code(), processes_of(site.rig)) == (0, [])
