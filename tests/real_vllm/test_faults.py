"""Real faults in a real vLLM. One server lives through them all, since a start takes a minute."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.harness import http, is_alive, wait_for
from tests.real_vllm import broken_models
from vllm_supervisor.engines.vllm.metrics import parse_metrics

HANG_TIMEOUT = 8
KEY = "a-key-for-tests"
FATAL_TEXTS = (
    "torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
    "x\n(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] EngineCore encountered a fatal error.",
    "x\rvllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.",
    "torch.OutOfMemoryError: CUDA out of memory.",
)


@pytest.fixture(scope="module")
def switch(tmp_path_factory):
    return tmp_path_factory.mktemp("fault") / "armed"


@pytest.fixture(scope="module")
def server(real_server, switch):
    flags = f"-O0 --max-model-len 1024 --max-num-seqs 1 --served-model-name small --api-key {KEY}"
    flags += " --worker-cls faulty_worker.FaultyWorker --enable-log-requests"
    flags += f" --supervisor-hang-timeout {HANG_TIMEOUT} --supervisor-backoff 0.1"
    flags += " --supervisor-output-check-interval 10"
    environ = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_COMPUTE_NANS_IN_LOGITS": "1"}
    with real_server(*flags.split(), FAULT_SWITCH=str(switch), **environ) as server:
        yield server


def post(server, path, **body):
    url, headers = f"http://127.0.0.1:{server.port}{path}", {"Authorization": f"Bearer {KEY}"}
    return http.post(url, json=body, headers=headers, timeout=600)


def complete(server, tokens=4, **more):
    body = {"model": "small", "prompt": "Once", "max_tokens": tokens, "ignore_eos": True}
    return post(server, "/v1/completions", **body | more)


def forge(server):
    for text in FATAL_TEXTS:
        assert complete(server, model=text).status_code == 404
    # This one is logged unescaped, and so gets a whole line to itself.
    return complete(server, request_id="\n".join(["x", *FATAL_TEXTS]))


def named(server, title):
    (process,) = (p for p in server.descendants() if p.name().startswith(title))
    return process


def files_held(processes):
    held = {c.laddr for process in processes for c in process.net_connections("unix") if c.laddr}
    held |= {m.path for p in processes for m in p.memory_maps() if "/dev/shm/psm_" in m.path}
    return {Path(name) for name in held}


def assert_nothing_is_left(processes, files):
    assert [process for process in processes if process.is_running()] == []
    assert [path for path in files if path.exists()] == []


def test_the_dashboard_names_only_metrics_that_vllm_exports(server):
    server.until(state="serving")
    page = http.get(f"http://127.0.0.1:{server.port}/metrics").text
    store = (
        Path(__file__).parents[2] / "deploy/grafana/dashboards/vllm-supervisor.json"
    ).read_text()
    named_there = set(re.findall(r"\bvllm:\w+", store))
    assert named_there
    assert named_there <= set(re.findall(r"^vllm:\w+", page, re.M))


def test_a_reload_with_a_mistyped_flag_is_refused_by_vllms_own_parser(server):
    engine, address = server.serving()["engine_pid"], ("--host=127.0.0.1", f"--port={server.port}")
    with pytest.raises(subprocess.CalledProcessError):
        server.command("reload", "--", broken_models.MODEL, *address, "--max-num-sequences=4")
    status = server.serving()
    assert (status["engine_pid"], status["reload"]["state"]) == (engine, "refused")
    assert "--max-num-sequences" in status["reload"]["diagnosis"]["root_cause"]


def test_forged_text_causes_no_restart(server):
    restarts = server.until(state="serving")["restarts"]
    assert forge(server).status_code == 200
    server.await_probes(3)
    assert server.status()["restarts"] == restarts
    assert f"] {FATAL_TEXTS[0]}".encode() in server.stdout.read_bytes()


@pytest.mark.parametrize("with_forged_text", [False, True])
def test_a_queue_that_outlasts_the_timeout_causes_no_restart(server, with_forged_text):
    restarts = server.until(state="serving")["restarts"]

    def probes_without_an_answer():
        """While the counters move, a probe is sent only if something looks wrong."""
        if with_forged_text:
            return server.metric("probes_total", outcome="unanswered")
        return server.metric("probes_skipped_total")

    def keep_busy(number):
        waits = []
        while time.monotonic() < deadline:
            is_forger = with_forged_text and number == 0
            reply = forge(server) if is_forger else complete(server, tokens)
            assert reply.status_code == 200
            waits.append(reply.elapsed.total_seconds())
        return max(waits)

    # One request takes half a timeout, however fast this machine is.
    tokens = min(1000, int(HANG_TIMEOUT / 2 * 20 / complete(server, 20).elapsed.total_seconds()))
    before, deadline = probes_without_an_answer(), time.monotonic() + 4 * HANG_TIMEOUT
    with ThreadPoolExecutor(7) as clients:
        assert max(clients.map(keep_busy, range(7))) > HANG_TIMEOUT
    assert probes_without_an_answer() > before
    assert server.status().items() >= {"state": "serving", "restarts": restarts}.items()


def test_a_paused_engine_causes_no_restart(server):
    restarts = server.until(state="serving")["restarts"]
    assert post(server, "/pause").status_code == 200
    server.await_probes(HANG_TIMEOUT // 2, "asleep")
    assert post(server, "/resume").status_code == 200
    server.await_probes(1)
    assert server.status()["restarts"] == restarts


def test_nan_logits_are_reported_as_bad_output(server, switch):
    restarts = server.until(state="serving")["restarts"]
    assert not server.events("bad_output_seen")
    switch.with_name("nan").touch()
    fault = server.until(bad_output=True)["last_fault"]
    assert "used to get a good answer" in fault["root_cause"]
    page = http.get(f"http://127.0.0.1:{server.port}/metrics").text
    assert parse_metrics(page).corrupted > 0
    switch.with_name("nan").unlink()
    assert server.until(bad_output=False)["restarts"] == restarts


@pytest.mark.parametrize(
    ("victim", "blow", "kind", "cause"),
    [
        ("drill", "crash", "engine_crash", "died unexpectedly"),
        ("drill", "hang", "engine_hang", "no progress"),
        ("vllm", signal.SIGKILL, "engine_crash", "signal 9"),
    ],
    ids=["killed worker", "frozen worker", "killed API server"],
)
def test_a_fault_ends_with_a_serving_engine_and_no_leftovers(server, victim, blow, kind, cause):
    restarts = server.until(state="serving")["restarts"]
    processes = server.descendants()
    files = files_held(processes)
    assert len(processes) >= 4
    assert len(files) >= 4

    if victim == "drill":
        result = json.loads(server.command("drill", blow, "--yes", "--json"))
        print(result)
        assert result["outcome"] == "recovered"
    else:
        named(server, victim).send_signal(blow)
    server.until(restarts=restarts + 1)
    assert_nothing_is_left(processes, files)
    status = server.serving(restarts + 1)
    assert (status["last_fault"]["kind"], status["degraded"]) == (kind, [])
    assert cause in status["last_fault"]["root_cause"]
    assert complete(server).json()["usage"]["completion_tokens"] == 4
    report = server.command("incidents", status["incident"])
    assert KEY not in report
    if kind == "engine_hang" and os.getuid() == 0:  # Others may not be allowed to trace.
        assert "worker_busy_loop" in report


def test_a_cuda_error_ends_with_an_eager_engine(server, switch):
    restarts = server.until(state="serving")["restarts"]
    switch.touch()
    status = server.serving(restarts + 2)

    # Under -O0 there are no graphs to shrink, so two rungs are enough.
    assert status["degraded"] == ["sync_scheduling", "eager"]
    assert status["last_fault"]["root_cause"].startswith("torch.AcceleratorError: CUDA error: an")
    assert psutil.Process(status["engine_pid"]).cmdline()[-1] == "--enforce-eager"
    assert complete(server).status_code == 200
    assert server.metric("degraded", step="eager") == 1
    for phase in ("serving", "startup"):
        assert server.metric("faults_total", kind="device_fault", phase=phase) == 1


def test_a_killed_supervisor_comes_back_degraded_until_reset_and_restart(server, switch):
    switch.touch()
    server.until(state="serving", degraded=["sync_scheduling", "eager"])
    server.process.kill()
    server.process.wait()
    server.start()
    assert server.serving(restarts=0)["degraded"] == ["sync_scheduling", "eager"]

    switch.unlink()
    server.command("reset")
    server.command("restart")
    status = server.serving(restarts=1)
    assert status["degraded"] == []
    assert psutil.Process(status["engine_pid"]).cmdline()[-1] == "--enable-log-requests"


def test_sigterm_lets_a_stream_finish_and_stops_everything_with_0(server):
    server.until(state="serving")
    processes = server.descendants()
    files = files_held(processes)
    url, headers = (
        f"http://127.0.0.1:{server.port}/v1/completions",
        {"Authorization": f"Bearer {KEY}"},
    )
    body = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with http.stream("POST", url, json=body, headers=headers, timeout=60) as stream:
        lines = filter(None, stream.iter_lines())
        next(lines)
        server.process.terminate()
        *_, last_token, usage, done = (line.removeprefix("data: ") for line in lines)
    assert json.loads(last_token)["choices"][0]["finish_reason"] == "length"
    assert (json.loads(usage)["usage"]["completion_tokens"], done) == (100, "[DONE]")
    assert server.events("draining")
    assert server.exit_code() == 0
    assert_nothing_is_left(processes, files)
    assert KEY not in str(server.events())
    assert not server.events("checkpoint_problem")


def test_an_embedding_model_on_a_unix_socket_dies_with_its_supervisor(real_server):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with real_server("--enforce-eager", "--uds", "vllm.sock", model=model) as server:
        status = server.serving()
        assert status["probe"]["route"] == "/v1/embeddings"
        assert status["vllm_version"].startswith("0.32")
        processes = server.descendants()
        files = {server.stdout.parent / path for path in files_held(processes)}
        server.process.kill()
        wait_for(lambda: not any(is_alive(process.pid) for process in processes))
        assert_nothing_is_left(processes[1:], files)  # The shim is for init to reap.


def test_an_mlx_checkpoint_is_warned_of_and_stops_after_one_launch(real_server, tmp_path):
    with real_server("-O0", model=str(broken_models.mlx_style(tmp_path / "model"))) as server:
        assert server.exit_code() == 78
        names = [event["event"] for event in server.events()]
        assert ("checkpoint_problem" in names, "relaunched" in names) == (True, False)
        found = server.events()[-1]["diagnosis"]
        assert "exceeds dimension size (288)" in found["root_cause"]
        assert "6-bit weights" in found["explanation"]


def test_a_cache_too_small_prints_the_flag_and_serves_with_leave_to_shorten(real_server):
    flags = ["-O0", "--kv-cache-memory-bytes", "50M", "--gpu-memory-utilization", "0.3"]
    with real_server(*flags, VLLM_CPU_KVCACHE_SPACE=None) as server:
        assert (server.exit_code(), server.events("relaunched")) == (78, [])
        assert "--max-model-len 2048" in server.events()[-1]["diagnosis"]["advice"][0]
    with real_server(
        *flags, "--supervisor-min-model-len=1K", VLLM_CPU_KVCACHE_SPACE=None
    ) as server:
        assert server.serving(restarts=1)["changes"] == ["--max-model-len 2048"]
