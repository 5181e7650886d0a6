"""Two nodes of a real vLLM on one machine, in each parallel mode."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.harness import free_port, is_alive, wait_for
from tests.real_vllm import two_nodes
from tests.real_vllm.test_proxy import FLAGS, Customer, speller

KILL_SECOND, KILL_FIRST, FREEZE_SECOND = (1, "kill"), (0, "kill"), (1, "suspend")


@pytest.fixture
def real_pair(real_server):
    @contextmanager
    def start(mode, *words, **environ_of_second):
        port, model = free_port(), two_nodes.MODELS[mode]
        environ = two_nodes.ENVIRON | {"VLLM_SUPERVISOR_GROUP_SECRET": "the secret of two nodes"}
        first, second = (
            (*FLAGS, *two_nodes.flags(mode, rank, port), "--supervisor-proxy", *words)
            for rank in (0, 1)
        )
        with (
            real_server(*second, model=model, **environ, **environ_of_second) as follower,
            real_server(*first, model=model, **environ) as leader,
        ):
            follower.serving()
            yield leader, follower

    return start


def engine_of(node):
    return [process for process in node.descendants() if process.name().startswith("VLLM::")]


def assert_nobody_notices(nodes, blow):
    """Only one of the models has a chat template, so the clients ask for completions."""
    leader, processes = nodes[0], [process for node in nodes for process in engine_of(node)]
    known = {each["id"] for each in leader.status()["recent_incidents"]}
    customers = [Customer(f"http://127.0.0.1:{leader.port}/v1", n) for n in (1, 3, 5, 7) * 2]
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(customer.ask) for customer in customers]
        wait_for(lambda: all(len(c.chunks) > 4 for c in customers if c.streams), 200)
        blow()
    assert [future.exception() for future in asked] == [None] * 8
    for customer in customers:
        customer.assert_has_one_whole_answer(speller(leader))
    nodes[1].until(state="serving")
    assert not any(is_alive(process.pid) for process in processes)
    (incident,) = (each for each in leader.status()["recent_incidents"] if each["id"] not in known)
    assert nodes[1].status()["recent_incidents"] == []
    return incident


@pytest.mark.parametrize(
    ("mode", "faults"),
    [
        ("pipeline", [KILL_SECOND]),
        pytest.param("pipeline", [KILL_FIRST, FREEZE_SECOND], marks=pytest.mark.long),
        pytest.param("tensor", [KILL_SECOND, KILL_FIRST, FREEZE_SECOND], marks=pytest.mark.long),
        pytest.param("data", [KILL_SECOND, KILL_FIRST, FREEZE_SECOND], marks=pytest.mark.long),
    ],
)
def test_both_nodes_restart_and_one_incident_names_the_right_one(real_pair, mode, faults):
    # A crash that repeats would otherwise take steps, which is not what this test is about.
    with real_pair(
        mode, "--supervisor-hang-timeout=30", "--supervisor-rare-fault-after=1"
    ) as nodes:
        for rank, blow in faults:
            worker = next(p for p in engine_of(nodes[rank]) if "Worker" in p.name())
            incident = assert_nobody_notices(nodes, getattr(worker, blow))
            assert incident["root_cause"].startswith(f"node {rank} (")
            assert incident["fault_count"] == 1
            assert ("died" if blow == "kill" else "was stopped") in incident["root_cause"]


@pytest.mark.long
def test_a_fault_of_the_second_node_is_cured_on_both_from_their_spares(real_pair, tmp_path):
    switch, flags = tmp_path / "armed", ("--supervisor-ladder=eager", "--supervisor-spare")
    with real_pair("pipeline", *flags, FAULT_SWITCH=str(switch)) as nodes:
        for node in nodes:
            node.spare()
        incident = assert_nobody_notices(nodes, switch.touch)
        assert (incident["kind"], incident["root_cause"][:8]) == ("device_fault", "node 1 (")
        for node in nodes:
            assert node.status()["changes"] == ["--enforce-eager"]
            assert node.metric("spare_launches_total") > 0
