"""Clients of a real vLLM, through a killed worker and through a fault that only eager cures."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.harness import http, wait_for

TOKENS = 80
PROMPT = "Tell a long story about a café in 東京."


class Customer:
    def __init__(self, url, number, prompt=PROMPT):
        self.prompt = prompt
        self.is_chat, self.streams = number % 2 == 0, number < 6
        self.wants_ids = number in {0, 1, 2, 3}
        self.stop = ["never said 🙂"] if number in {2, 3} else None
        self.client = openai.OpenAI(
            base_url=url, api_key="a-key-for-tests", max_retries=0, timeout=600
        )
        self.chunks = []

    def ask(self):
        options = {"model": "small", "max_tokens": TOKENS, "temperature": 0, "stop": self.stop}
        # Were it to write the end of a turn, that token would have no text to compare.
        options["logit_bias"] = {"0": -100, "1": -100, "2": -100}
        options["extra_body"] = {"return_token_ids": self.wants_ids}
        if self.streams:
            options |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.is_chat:
            messages = [{"role": "user", "content": self.prompt}]
            answer = self.client.chat.completions.create(messages=messages, **options)
        else:
            answer = self.client.completions.create(prompt=self.prompt, **options)
        for chunk in answer if self.streams else [answer]:
            self.chunks.append(chunk.model_dump())

    @property
    def choices(self):
        return [choice for chunk in self.chunks for choice in chunk["choices"]]

    def assert_has_one_whole_answer(self, detokenize):
        assert self.chunks[-1]["usage"]["completion_tokens"] == TOKENS
        assert len({chunk["id"] for chunk in self.chunks}) == 1
        assert [c["finish_reason"] for c in self.choices if c["finish_reason"]] == ["length"]
        if not self.streams:
            return
        deltas = [choice.get("delta") or {"content": choice["text"]} for choice in self.choices]
        assert sum(bool(delta.get("role")) for delta in deltas) == self.is_chat
        ids = [token for choice in self.choices for token in choice.get("token_ids") or ()]
        assert len(ids) == TOKENS * self.wants_ids
        if self.wants_ids:
            assert "".join(delta["content"] or "" for delta in deltas) == detokenize(ids)


def through_a_killed_worker(server):
    server.serving()
    customers = [Customer(f"http://127.0.0.1:{server.port}/v1", number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        asked = [pool.submit(customer.ask) for customer in customers]
        wait_for(lambda: all(len(c.chunks) > 12 for c in customers if c.streams), 200)
        next(p for p in server.descendants() if p.name().startswith("VLLM::Worker")).kill()
    return customers, [future.exception() for future in asked]


def shape_of(server):
    api = psutil.Process(server.status()["engine_pid"])
    family = [(p.name(), p.parent().name(), p.nice()) for p in api.children(recursive=True)]
    return api.name(), list(filter(None, api.cmdline())), api.nice(), sorted(family)


FLAGS = ("-O0", "--max-model-len=1024", "--served-model-name=small", "--api-key=a-key-for-tests")


def speller(server):
    url = f"http://127.0.0.1:{server.port}/detokenize"
    return lambda ids: http.post(url, json={"tokens": ids}).json()["prompt"]


def test_with_the_proxy_no_client_notices_and_the_spare_is_the_same_server(real_server):
    with real_server(*FLAGS, "--supervisor-proxy", "--supervisor-spare") as server:
        server.spare()
        cold = shape_of(server)
        customers, errors = through_a_killed_worker(server)
        assert errors == [None] * 8
        for customer in customers:
            customer.assert_has_one_whole_answer(speller(server))
        prompts = {(c.is_chat, c.chunks[-1]["usage"]["prompt_tokens"]) for c in customers}
        assert len(prompts) == 2
        outcomes = server.status()["requests"]
        assert (outcomes["resumed"], outcomes["replayed"], outcomes["failed"]) == (6, 2, 0)

        assert (server.metric("spare_launches_total"), shape_of(server)) == (1, cold)
        assert b"starts cold" not in server.stderr.read_bytes()
        assert server.spare()["problem"] is None
        assert server.metric("spare_cold_children_total") == 0


@pytest.mark.skipif(
    "WITHOUT_PROXY" not in os.environ, reason="it tests vLLM, not us, and takes a minute"
)
def test_without_it_every_client_does(real_server):
    with real_server(*FLAGS) as server:
        _, errors = through_a_killed_worker(server)
        assert all(isinstance(error, openai.APIError) for error in errors)


@pytest.fixture(scope="module")
def faulty_server(real_server):
    """On a CPU, these flags make three rungs that each change the launch."""
    flags = [*FLAGS, "--supervisor-proxy", "--supervisor-spare"]
    flags += ["--worker-cls=faulty_worker.LateFaultyWorker", "-cc.cudagraph_mode=FULL_DECODE_ONLY"]
    with real_server(*flags, "--supervisor-ladder=smaller_graphs,sync_scheduling,eager") as server:
        yield server


def return_to_the_original_flags(server):
    server.spare()
    if (status := server.status())["degraded"]:
        server.command("reset")
        server.command("restart")
        server.serving(status["restarts"] + 1)
        server.spare()


@pytest.mark.parametrize(
    "askers",
    [
        pytest.param([(0, PROMPT)], marks=pytest.mark.long),
        pytest.param([(0, PROMPT)] * 8, marks=pytest.mark.long),
        [(number, f"{number}. {PROMPT}") for number in range(8)],
    ],
    ids=["one prompt", "eight identical ones", "eight different ones"],
)
def test_a_fault_that_spares_probes_is_cured_in_three_restarts(faulty_server, askers):
    server = faulty_server
    return_to_the_original_flags(server)
    restarts, cures = server.status()["restarts"], len(server.events("cure_confirmed"))
    from_spares = server.metric("spare_launches_total")

    customers = [Customer(f"http://127.0.0.1:{server.port}/v1", *asker) for asker in askers]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(Customer.ask, customers))
    for customer in customers:
        customer.assert_has_one_whole_answer(speller(server))
    status = server.status()
    assert status["restarts"] - restarts == 3
    assert status["degraded"] == ["smaller_graphs", "sync_scheduling", "eager"]
    assert status["cure"]["steps"] == ["eager"]
    assert status["cure"]["did_not_help"] == ["smaller_graphs", "sync_scheduling"]
    assert status["cure"]["permanent"] == ["--enforce-eager"]
    assert (status["requests"]["failed"], status["requests"]["refused"]) == (0, 0)
    assert len(server.events("cure_confirmed")) == cures + 1
    assert server.metric("spare_launches_total") - from_spares == 3
    # The cases share one server, so the problem also has the incidents of the earlier ones.
    (problem,) = json.loads(server.command("incidents", "--json"))["problems"]
    assert problem["fault_count"] == len(server.events("degrade"))
    assert problem["timeline"][-1]["response"] == "restarting with eager"
    assert server.command("incidents").count("device_fault") == 1
    assert "--enforce-eager" not in " ".join(status["last_fault"]["advice"])


@pytest.mark.long
def test_after_three_restarts_the_cost_is_measured_if_traffic_ran_well_before(faulty_server):
    server = faulty_server
    return_to_the_original_flags(server)
    client = Customer(f"http://127.0.0.1:{server.port}/v1", 1).client

    def short_answer():
        """It ends before the token at which the worker faults."""
        options = {"max_tokens": 50, "extra_body": {"ignore_eos": True}}
        return client.completions.create(model="small", prompt="Once", **options).usage

    # The speed is read every 15 s, so the last part of this traffic may not be counted.
    tokens, enough_at = 0, time.monotonic() + 45
    while tokens < 600 or time.monotonic() < enough_at:
        tokens += short_answer().completion_tokens
    assert server.status()["cost"] is None

    Customer(f"http://127.0.0.1:{server.port}/v1", 0).ask()
    wait_for(lambda: short_answer() and server.status()["cost"]["speed_ratio"], 200)
    cost, shown = server.status()["cost"], server.command("status")
    print(shown)
    assert cost["requests_at_once"] == 1
    assert 0.2 < cost["speed_ratio"] < 5  # On a CPU, eager mode changes little.
    assert 0.2 < server.metric("speed_ratio") < 5
    assert "eager cured the device_fault" in shown
    wait_for(lambda: "tokens a second" in server.command("incidents", "last"))
