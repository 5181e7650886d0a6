"""A standby and replicas of a real vLLM."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import psutil
import pytest

from tests.harness import free_port, http, is_alive, wait_for
from tests.real_vllm.broken_models import MODEL
from tests.real_vllm.test_proxy import FLAGS, PROMPT, Customer, speller
from vllm_supervisor.engines.vllm.sleep import DEV_ROUTES

QUICK = (*FLAGS, "--dtype=float32", "--supervisor-proxy")
AWAKE = (*QUICK, "--supervisor-standby=awake")


def worker_of(server):
    engine = psutil.Process(server.status()["engine_pid"]).children(recursive=True)
    return next(process for process in engine if process.name().startswith("VLLM::Worker"))


def customers_of(server):
    return [Customer(f"http://127.0.0.1:{server.port}/v1", number) for number in range(8)]


def through(server, blow, spelling_server=None):
    """Eight clients get whole answers. Return the seconds until a stream went on."""
    customers = customers_of(server)
    streams = [customer for customer in customers if customer.streams]
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(customer.ask) for customer in customers]
        wait_for(lambda: all(len(stream.chunks) > 12 for stream in streams), 200)
        began, before = time.monotonic(), server.status()["requests"]["resumed"]
        blow()
        wait_for(lambda: server.status()["requests"]["resumed"] > before, 200)
        seconds = time.monotonic() - began
    assert [future.exception() for future in asked] == [None] * 8
    for customer in customers:
        customer.assert_has_one_whole_answer(speller(spelling_server or server))
    return seconds


def test_an_awake_standby_finishes_the_answers_of_a_killed_worker(real_server):
    with real_server(*AWAKE) as server:
        standby = server.standby()["pid"]
        through(server, worker_of(server).kill)
        status = server.status()
        assert (status["engine_pid"], status["requests"]["failed"]) == (standby, 0)
        assert status["last_fault"]["kind"] == "engine_crash"


@pytest.mark.long
def test_requests_leave_a_frozen_worker_and_a_restart_holds_nobody(real_server):
    with real_server(*AWAKE) as server:
        server.standby()
        worker = worker_of(server)
        print(f"the streams went on after {through(server, worker.suspend):.1f} s")
        assert server.status()["restarts"] == 0
        worker.resume()
        server.standby()
        assert server.events("stall_ended")
        assert server.status()["failover"]["after_seconds"] > 40

        old, before = server.status()["engine_pid"], server.status()["requests"]
        server.command("restart")
        while server.status()["restarts"] < 2 or server.status()["standby"]["state"] != "ready":
            customers_of(server)[0].ask()
        assert not is_alive(old)
        assert server.status()["requests"] == before


@pytest.mark.long
def test_a_fault_that_spares_probes_costs_a_standby_one_crash_and_no_rung(real_server):
    flags = ["--worker-cls=faulty_worker.LateFaultyWorker", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
    flags += ["--supervisor-ladder=smaller_graphs,sync_scheduling,eager", "--supervisor-spare"]
    with real_server(*AWAKE, *flags) as server:
        server.standby()
        customers = customers_of(server)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(Customer.ask, customers))
        for customer in customers:
            customer.assert_has_one_whole_answer(speller(server))
        steps = ["smaller_graphs", "sync_scheduling", "eager"]
        assert (server.status()["restarts"], server.status()["degraded"]) == (3, steps)
        assert server.standby()["degraded"] == steps
        assert (server.status()["restarts"], len(server.events("standby_failed"))) == (4, 1)


@pytest.mark.long
def test_a_sleeping_standby_wakes_and_no_client_reaches_dev_mode(real_server):
    with real_server(*QUICK, "--supervisor-standby=asleep") as server:
        server.serving()
        sleeper, url = server.standby()["pid"], f"http://127.0.0.1:{server.port}"
        assert set(DEV_ROUTES) <= set(http.get(f"{url}/openapi.json").json()["paths"])
        for route in (*DEV_ROUTES, "/sleep%0A", "/sleep/"):
            assert {http.get(url + route).status_code, http.post(url + route).status_code} == {404}
        print(f"the streams went on after {through(server, worker_of(server).kill):.1f} s")
        assert server.status()["engine_pid"] == sleeper
        assert server.standby()["pid"] != sleeper  # On a CPU there is room for a new one.


@pytest.mark.long
def test_one_of_three_replicas_serves_whatever_one_request_does(real_server):
    ports = [free_port() for _ in range(3)]
    flags = [f"--supervisor-failover={','.join(f'http://127.0.0.1:{port}' for port in ports)}"]
    flags += ["--worker-cls=faulty_worker.PoisonedWorker", "--supervisor-ladder=eager"]
    with ExitStack() as stack:
        first, *rest = fleet = [
            stack.enter_context(real_server(*QUICK, *flags, port=port)) for port in ports
        ]
        for server in fleet:
            server.replicas(2)
        through(first, worker_of(first).kill, spelling_server=rest[0])
        assert first.status()["requests"]["forwarded"] == 8
        first.serving(restarts=1)
        first.replicas(2)

        client, fewest = Customer(f"http://127.0.0.1:{first.port}/v1", 0).client, 3
        with ThreadPoolExecutor(1) as pool:
            asked = pool.submit(client.completions.create, model="small", prompt=PROMPT, seed=666)
            while not asked.done():
                fewest = min(fewest, sum(server.status()["ready"] for server in fleet))
                time.sleep(0.2)
        assert isinstance(asked.exception(), openai.UnprocessableEntityError)
        assert fewest == 1
        assert sorted(server.status()["restarts"] for server in rest) == [0, 1]
        print(json.dumps(first.status()["requests"]))


@pytest.mark.long
def test_an_answer_that_a_bare_replica_aborts_does_not_look_whole(rig, vllm_python):
    """Our own engine never starts, so each client must get an error."""
    port, messages = free_port(), [{"role": "user", "content": PROMPT}]
    bodies = {
        "/v1/messages": {"messages": messages, "max_tokens": 900},
        "/v1/responses": {"input": PROMPT, "max_output_tokens": 900},
    }

    def ask(route, is_stream):
        body = bodies[route] | {"model": MODEL, "stream": is_stream, "temperature": 0}
        reply = http.post(f"http://127.0.0.1:{rig.port}{route}", json=body, timeout=120)
        return reply.status_code == 200 and "error" not in reply.text.strip().split("\n\n")[-1]

    def running():
        page = http.get(f"http://127.0.0.1:{port}/metrics").text
        return float(re.search(r"^vllm:num_requests_running\S* (\S+)", page, re.M)[1])

    rig.use_engine("streaming.py")
    (rig.folder / "loading").touch()
    flags = ["--supervisor-proxy", f"--supervisor-failover=http://127.0.0.1:{port}"]
    server = rig.start("serve", MODEL, "--host=127.0.0.1", f"--port={rig.port}", *flags)
    server.patience = 400
    argv = [vllm_python.with_name("vllm"), "serve", MODEL, "--host=127.0.0.1", f"--port={port}"]
    with subprocess.Popen([*argv, "-O0", "--max-model-len=1024", "--dtype=float32"]) as bare:
        try:
            server.replicas(1)
            with ThreadPoolExecutor(4) as pool:
                asked = [
                    pool.submit(ask, route, each) for route in bodies for each in (True, False)
                ]
                wait_for(lambda: running() == 4, 60)
                bare.terminate()
        finally:
            bare.terminate()
    assert [future.result() for future in asked] == [False] * 4
    assert server.status()["requests"]["failed"] == 4
