"""What is particular to SGLang, with the real supervisor over its scripted fake."""

import asyncio
import signal
from pathlib import Path

import pytest

from tests.adapters.conftest import SGLANG, EngineSite
from tests.adapters.test_every_engine import COMPLETION, HANG, assert_nobody_notices
from tests.harness import free_port
from tests.rig import Rig


@pytest.mark.parametrize(
    "flags", [(), pytest.param(("--enable-metrics",), marks=pytest.mark.slow)], ids=str
)
async def test_a_slow_warm_up_and_a_long_queue_are_left_alone(sglang, flags):
    warming_up = sglang.rig.folder / "warming-up"
    warming_up.touch()
    supervisor = sglang.launch("--supervisor-hang-timeout=1", *flags)
    await sglang.until(lambda: "startup complete" in supervisor.stderr.read_text())
    slow = COMPLETION | {"pace": 0.1, "max_tokens": 25}
    assert (await sglang.ask(slow))[0].status == 200
    assert supervisor.status()["state"] == "starting"

    warming_up.unlink()
    supervisor.serving()
    assert (await sglang.ask(slow))[0].status == 200
    assert supervisor.serving()["last_fault"] is None


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--enable-metrics",)], ids=str)
async def test_a_hang_under_an_unstreamed_request_needs_only_the_hang_timeout(sglang, flags):
    sglang.start(HANG, *flags)
    await assert_nobody_notices(sglang, lambda: sglang.strike(signal.SIGWINCH))


@pytest.mark.slow
async def test_an_engine_in_a_checkpoint_is_left_alone(sglang):
    supervisor = sglang.start(HANG)
    (sglang.rig.folder / "checkpoint").touch()
    sglang.strike(signal.SIGWINCH)
    supervisor.await_probes(30, "asleep")
    assert supervisor.status()["last_fault"] is None


@pytest.mark.slow
async def test_the_files_of_a_killed_launch_are_removed(sglang):
    supervisor = sglang.start()
    files = [Path(name) for name in sglang.notes()[0].split()[1:]]
    assert [file.exists() for file in files] == [True, True]
    sglang.strike(signal.SIGUSR1)
    supervisor.serving(restarts=1)
    assert [file.exists() for file in files] == [False, False]


@pytest.mark.slow
async def test_two_nodes_restart_together_and_the_failed_one_is_named(sglang):
    group = "--nnodes=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    group += ("--supervisor-group-secret=the secret of two nodes",)
    with Rig(fork=True) as rig:
        second = EngineSite(rig, sglang.session, SGLANG)
        second.launch(*group, "--node-rank=1")
        leader = await asyncio.to_thread(sglang.start, *group)
        second.supervisor.serving()
        await assert_nobody_notices(sglang, lambda: second.strike(signal.SIGUSR1))
        fault = leader.serving(restarts=1)["last_fault"]
        assert (fault["kind"], fault["root_cause"][:8]) == ("device_fault", "node 1 (")
