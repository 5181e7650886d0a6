"""The official client, through the faults of a real SGLang."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.harness import free_port, http, is_alive, wait_for
from tests.real_vllm import two_nodes
from tests.real_vllm.test_proxy import Customer

KEY = {"Authorization": "Bearer a-key-for-tests"}
PROXY = ("--supervisor-proxy", "--supervisor-hang-timeout=20")


def customers_of(server, numbers=range(8)):
    customers = [Customer(f"http://127.0.0.1:{server.port}/v1", n) for n in numbers]
    for customer in customers:
        customer.wants_ids &= not customer.is_chat  # SGLang refuses them in a streamed chat.
    return customers


def scheduler_of(server):
    return next(p for p in server.descendants() if p.name().startswith("sglang::sched"))


def files_of(server):
    """An empty file that SGLang makes and never opens again cannot be told from another's."""
    held = (file.path for process in server.descendants() for file in process.open_files())
    files = [Path(name) for name in held if name.endswith((".shm", ".db"))]
    return files + [path for path in server.folder.glob("tmp*") if path.is_socket()]


def assert_nobody_notices(server, blow, numbers=range(8)):
    def detokenize(ids):
        url = f"http://127.0.0.1:{server.port}/detokenize"
        return http.post(url, json={"tokens": ids}, headers=KEY).json()["text"]

    customers = customers_of(server, numbers)
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(customer.ask) for customer in customers]
        wait_for(lambda: all(len(c.chunks) > 12 for c in customers if c.streams), 200)
        blow()
    assert [future.exception() for future in asked] == [None] * 8
    for customer in customers:
        customer.assert_has_one_whole_answer(detokenize)
    prompts = {(c.is_chat, c.chunks[-1]["usage"]["prompt_tokens"]) for c in customers}
    assert len(prompts) == len(dict(prompts))
    return server.status()["last_fault"]


@pytest.fixture(scope="module")
def server(real_server):
    # A crash that repeats would otherwise take steps.
    with real_server(*PROXY, "--enable-metrics", "--supervisor-rare-fault-after=1") as server:
        yield server


@pytest.mark.parametrize(
    ("blow", "kind", "cause"),
    [
        ("kill", "engine_crash", "crashed with exit code -9"),
        ("suspend", "engine_hang", "no answer to a probe"),
        ("raise", "engine_crash", "RuntimeError: the table is torn"),
    ],
    ids=["killed", "frozen", "raises"],
)
def test_a_fault_of_the_scheduler_is_named_and_leaves_nothing(server, blow, kind, cause):
    restarts = server.until(state="serving")["restarts"]
    scheduler, files = scheduler_of(server), files_of(server)
    processes = [scheduler.parent(), *scheduler.parent().children(recursive=True)]
    assert {".shm", ".db", ""} == {file.suffix for file in files}

    def strike():
        if blow == "raise":
            return (server.folder / "raise-once").write_text("the table is torn")
        return getattr(scheduler, blow)()

    fault = assert_nobody_notices(server, strike)
    assert (fault["kind"], server.status()["restarts"]) == (kind, restarts + 1)
    assert cause in fault["root_cause"]
    assert not any(is_alive(process.pid) for process in processes)
    assert not any(file.exists() for file in files)


def test_the_dashboard_names_only_metrics_that_sglang_exports(server):
    server.until(state="serving")
    customers_of(server)[1].ask()
    page = http.get(f"http://127.0.0.1:{server.port}/metrics").text
    dashboard = Path(__file__).parents[2] / "deploy/grafana/dashboards/vllm-supervisor.json"
    named_there = set(re.findall(r"\bsglang:\w+", dashboard.read_text()))
    assert set() < named_there <= set(re.findall(r"^sglang:\w+", page, re.M))


def test_a_fault_that_only_a_step_cures_is_cured_and_a_wrong_reload_is_refused(real_server):
    with real_server(*PROXY) as server:
        server.serving()
        fault = assert_nobody_notices(server, (server.folder / "needs-sync").touch)
        status = server.status()
        assert (fault["kind"], status["changes"]) == (
            "device_fault",
            ["--disable-overlap-schedule"],
        )
        with pytest.raises(Exception, match="non-zero"):
            server.command("reload", "--", "model", f"--port={server.port}", "--no-such-flag")
        assert "--no-such-flag" in server.stderr.read_text()
        assert server.status()["engine_pid"] == status["engine_pid"]


def test_a_slow_warm_up_under_load_is_left_alone(real_server):
    flags = "--supervisor-hang-timeout=5", "--max-running-requests=1"
    with real_server(*flags) as server, ThreadPoolExecutor(2) as pool:
        (hold := server.folder / "slow-start").touch()
        wait_for(lambda: "startup complete" in server.stderr.read_text(), 400)
        asked = [pool.submit(customer.ask) for customer in customers_of(server)[6:]]
        goal = server.status()["seconds_in_state"] + 30
        wait_for(lambda: (now := server.status())["seconds_in_state"] > goal or now["restarts"], 60)
        assert server.status()["state"] == "starting"
        hold.unlink()
        assert [future.exception() for future in asked] == [None] * 2
        assert server.serving()["last_fault"] is None


def test_an_awake_standby_takes_over(real_server):
    with real_server(*PROXY, "--supervisor-standby=awake") as server:
        server.serving()
        scheduler = scheduler_of(server)
        server.standby()
        assert_nobody_notices(server, scheduler.kill)
        assert server.status()["requests"]["resumed"] == 6


def test_two_nodes_restart_together_and_the_failed_one_is_named(real_server):
    flags = *PROXY, "--nnodes=2", "--tp-size=2", f"--dist-init-addr=127.0.0.1:{free_port()}"
    environ = {"VLLM_SUPERVISOR_GROUP_SECRET": "the secret of two nodes"}
    environ["SGLANG_CPU_OMP_THREADS_BIND"] = "0|1"
    model = two_nodes.MODELS["tensor"]  # It has no chat template, so clients ask for completions.
    with (
        real_server(*flags, "--node-rank=1", model=model, **environ) as follower,
        real_server(*flags, model=model, **environ) as leader,
    ):
        follower.serving()
        fault = assert_nobody_notices(leader, scheduler_of(follower).kill, (1, 3, 5, 7) * 2)
        assert fault["root_cause"].startswith("node 1 (")
        follower.serving(restarts=1)
