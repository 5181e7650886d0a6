"""The nodes of one launch fail, restart and stop together."""

import asyncio
import signal

import pytest

from tests.group.nodes import SECRET
from tests.harness import wait_for
from tests.marks import slow
from tests.proxy.crowd import LENIENT, Crowd

ECC_ERROR = "RuntimeError: CUDA error: uncorrectable ECC error encountered"


@pytest.mark.parametrize(
    ("rank", "blow", "kind"),
    [
        (1, signal.SIGKILL, "engine_crash"),
        slow(0, signal.SIGKILL, "engine_crash"),
        slow(0, signal.SIGUSR1, "device_fault"),
        slow(2, signal.SIGUSR1, "device_fault"),
        slow(2, signal.SIGSTOP, "engine_hang"),
    ],
)
async def test_a_fault_on_one_node_restarts_all_and_one_incident_names_it(
    new_group, rank, blow, kind
):
    group = new_group(3)
    group.start("--supervisor-hang-timeout=3")
    crowd = Crowd(group.site, 16)

    async def trouble():
        await crowd.until_all_are_answered()
        group.strike(rank, blow)
        await asyncio.to_thread(group.serving, 2)
        await crowd.until_all_are_answered()

    await crowd.ask_during(trouble())
    assert group.site.requests()["failed"] == 0
    assert group.processes() == [node["pid"] for node in group.meetings()[1]]
    (fault,) = group.rigs[0].finished_incident()["faults"]
    assert fault["diagnosis"]["kind"] == kind
    assert fault["diagnosis"]["root_cause"].startswith(f"node {rank} (")
    assert [len(list(r.folder.glob("state/*/incidents/*"))) for r in group.rigs] == [1, 0, 0]


@pytest.mark.slow
async def test_an_error_on_another_node_is_judged_long_before_the_hang_timeout(pair):
    pair.start("--supervisor-hang-timeout=10m")
    pair.strike(1, signal.SIGUSR1)
    assert "a rank has logged an error" in pair.leader.event("hung")["detail"]
    pair.serving(2)


@pytest.mark.slow
async def test_an_error_that_the_engine_has_outlived_is_not_blamed_for_a_later_fault(pair):
    pair.start()
    pair.strike(1, signal.SIGUSR2)
    pair.leader.await_probes(60)
    pair.strike(0)
    pair.serving(2)
    fault = pair.leader.status()["last_fault"]
    assert (fault["kind"], fault["facts"]["node"]) == ("engine_crash", 0)


@pytest.mark.slow
async def test_without_a_group_a_collective_error_is_judged_as_promptly(pair):
    for rig in pair.rigs:
        del rig.environ["VLLM_SUPERVISOR_GROUP_SECRET"]
    follower = pair.start_node(1)
    follower.until(state="starting")
    wait_for(lambda: follower.status()["starting_seconds"] > 3)
    pair.start_node(0, "--supervisor-hang-timeout=10m")
    pair.serving()
    pair.strike(1)
    assert (pair.leader.exit_code(), follower.exit_code()) == (1, 1)
    assert pair.leader.events()[-1]["diagnosis"]["kind"] == "collective_failure"


async def test_a_fault_of_the_second_node_is_cured_on_both_and_the_leader_remembers(pair):
    pair.break_node(1, unless="--enforce-eager")
    flags = (*LENIENT, "--supervisor-ladder=fresh_compile_cache,eager")
    pair.start_node(1, *flags)
    pair.start_node(0, *flags).until(state="serving", degraded=["fresh_compile_cache", "eager"])
    pair.serving()
    for rig, node in zip(pair.rigs, pair.meetings()[-1], strict=True):
        assert "--enforce-eager" in node["argv"]
        assert node["environ"]["TRITON_CACHE_DIR"].startswith(str(rig.folder))
        assert SECRET not in str(node)

    meetings = len(pair.meetings())
    for rank in (0, 1):
        pair.nodes[rank].process.kill()
    wait_for(lambda: not pair.processes())
    pair.start(*flags)
    assert len(pair.meetings()) == meetings + 1
    assert all("--enforce-eager" in node["argv"] for node in pair.meetings()[-1])
    files = (f for rig in pair.rigs for f in rig.folder.rglob("*") if f.is_file())
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []


@pytest.mark.parametrize(
    ("error", "code"),
    [(ECC_ERROR, 69), slow("ValueError: Model architectures ['X'] are not supported for now.", 78)],
)
async def test_a_fault_without_a_cure_stops_every_node_alike(new_group, error, code):
    group = new_group(3)
    group.break_node(2, error=error)
    for rank in range(3):
        group.start_node(rank)
    assert [node.exit_code() for node in group.nodes.values()] == [code] * 3
    for node in group.nodes.values():
        diagnosis = node.events("gave_up")[-1]["diagnosis"]
        assert diagnosis["root_cause"].count("node 2 (") == 1
        assert ("replace it" in diagnosis["advice"][0]) == (error == ECC_ERROR)
    assert group.processes() == []


async def test_commands_on_the_leader_act_on_the_group_and_a_follower_refuses_them(pair):
    pair.start()
    refused = pair.rigs[1].command("restart")
    assert (refused.returncode, "run it on node 0" in refused.stderr) == (1, True)
    new = ("fake", "--host=127.0.0.1", f"--port={pair.rigs[0].port}", "--nnodes=2")
    assert "in a group" in pair.rigs[0].command("reload", "--", *new).stderr

    pair.site.order("pin", "eager")
    pair.site.order("restart")
    pair.serving(2)
    assert pair.nodes[1].status()["degraded"] == ["eager"]
    text = pair.rigs[1].command("status").stdout
    assert "leader: serving" in text
    assert "this node: serving" in text
    assert "left to the leader" in text
    assert "one of: headless-" in pair.rigs[1].command("restart", "--port", "1").stderr

    pair.site.order("pause")
    pair.nodes[1].until(paused=True)
    pair.strike(1)
    pair.leader.until(reason="restart")
    assert len(pair.processes()) == 1
    pair.site.order("resume")
    pair.serving(3)

    pair.site.order("stop")
    assert [node.exit_code() for node in pair.nodes.values()] == [0, 0]
    assert pair.processes() == []


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", ["kill", "kill with shim", "terminate"])
async def test_a_supervisor_that_is_replaced_rejoins(pair, rank, how):
    pair.start(*LENIENT)
    old = pair.nodes[rank]
    old.kill_with_shim() if how == "kill with shim" else getattr(old.process, how)()
    old.exit_code()
    wait_for(lambda: pair.problem_of(rank, seen_by=1 - rank))
    pair.start_node(rank, *LENIENT)
    pair.serving(2)
    assert pair.processes() == [node["pid"] for node in pair.meetings()[1]]


@pytest.mark.slow
@pytest.mark.usefixtures("many_descriptors")
async def test_clients_lose_nothing_while_a_follower_is_stopped_and_started(pair):
    pair.start("--supervisor-max-held=2000")
    crowd = Crowd(pair.site, 1100)

    async def trouble():
        await crowd.until_all_are_answered()
        pair.nodes[1].process.terminate()
        assert await asyncio.to_thread(pair.nodes[1].exit_code) == 0
        await asyncio.to_thread(pair.start_node, 1)
        await asyncio.to_thread(pair.serving, 2)
        await crowd.until_all_are_answered()

    await crowd.ask_during(trouble())
    assert pair.site.requests()["failed"] == 0
    assert pair.rigs[0].incidents() == []


@pytest.mark.parametrize("rank", [0, 1])
async def test_a_node_that_waits_in_vain_names_the_other_and_exits(pair, rank):
    node = pair.start_node(rank, "--supervisor-group-timeout=2")
    assert node.exit_code() == 1
    diagnosis = node.events("gave_up")[-1]["diagnosis"]
    assert diagnosis["kind"] == "node_lost"
    assert diagnosis["root_cause"].startswith(f"node {1 - rank}: ")
    assert pair.meetings() == []


async def test_nodes_whose_arguments_differ_say_so_and_do_not_launch(pair):
    pair.start_node(0, "--dtype", "float16", "--max-model-len=4096", "--enable-log-requests")
    pair.start_node(1, "--max-model-len", "4096")
    for seen_by in (0, 1):
        wait_for(lambda by=seen_by: pair.problem_of(1, by) == "it differs from node 0 in --dtype")
    assert pair.leader.metric("group_node_missing", rank="1") == 1
    assert [node.status()["launches"] for node in pair.nodes.values()] == [0, 0]
