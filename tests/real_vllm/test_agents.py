"""Every kind of request that agents make, through a killed worker and vLLM's real parsers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest

from tests.harness import http, wait_for
from tests.real_vllm.agent_clients import (
    CHAT_TOOLS,
    ERRORS,
    MESSAGE_TOOLS,
    RESPONSE_TOOLS,
    SCHEMA,
    Clients,
)
from tests.real_vllm.agent_model import FLAGS, agent_model, lora_adapter

KEY = "a-key-for-tests"
LONG = "It begins here PAUSE" + "".join(f" and goes on to step {n}" for n in range(14)) + "."
NOTE = json.dumps({"note": LONG})


def said(reasoning, text):
    return f"<think>\n{reasoning}\n</think>\n\n{text}"


def call(arguments):
    return f'<tool_call>\n{{"name": "save", "arguments": {arguments}}}\n</tool_call>'


SCRIPTS = {
    "text": [said("Let me see.", LONG)],
    "reasoning": [said(LONG, "Done.")],
    "json": [said("Let me see.", "").rstrip() + NOTE],
    "text, then a call": [said("Let me see.", LONG + call('{"note": "a"}'))],
    "call": [said("Let me see.", "Saving." + call(NOTE))],
    "forced": [
        said("Let me see.", "").rstrip() + text
        for text in (call(NOTE), f'[{{"name": "save", "parameters": {NOTE}}}]')
    ],
}
SCRIPTS |= {
    f"turn {turn}": [said("Next.", call(json.dumps({"note": f"{turn} {LONG}"})))]
    for turn in range(10)
}
SCRIPTS["turn 10"] = [said("That was all.", "Done.")]


@dataclass
class Kind:
    client: str
    script: str
    survives_strict: bool
    options: dict = field(default_factory=dict)
    answers: int = 1

    def ask(self, clients):
        history = [{"role": "user", "content": f"[[{self.script}]]"}]
        return getattr(clients, self.client)(history, **self.options)[0]


_JSON = {"type": "json_schema", "json_schema": {"name": "note", "schema": SCHEMA}}
_TOOLS = {"tools": CHAT_TOOLS}
KINDS = {
    "a plain chat": Kind("chat", "text", True),
    "tools, before a call": Kind("chat", "text, then a call", True, _TOOLS),
    "penalties of 0": Kind("chat", "text", True, {"presence_penalty": 0, "frequency_penalty": 0}),
    "repetition_penalty": Kind("chat", "text", True, {"extra_body": {"repetition_penalty": 1.1}}),
    "an unstreamed JSON schema": Kind("whole_chat", "json", True, {"response_format": _JSON}),
    "an unstreamed response": Kind("whole_response", "text", True, {"store": True}),
    "a raw response": Kind("raw_response", "text", True),
    "a response through the helper": Kind("response", "text", True),
    "a message": Kind("message", "text", True, {"system": "Be brief."}),
    "a JSON schema": Kind("chat", "json", False, {"response_format": _JSON}),
    "a required tool": Kind("chat", "forced", False, _TOOLS | {"tool_choice": "required"}),
    "tools with stop": Kind("chat", "text, then a call", True, _TOOLS | {"stop": ["never"]}),
    "n=2": Kind("chat", "text", True, {"n": 2}, answers=2),
    "a seed": Kind("chat", "text", False, {"seed": 7}),
    "a presence penalty": Kind("chat", "text", False, {"presence_penalty": 0.5}),
    "a frequency penalty": Kind("chat", "text", False, {"frequency_penalty": 0.5}),
    "a LoRA adapter": Kind("chat", "text", True, {"model": "tuned"}),
    "an unstreamed LoRA adapter": Kind("whole_chat", "text", True, {"model": "tuned"}),
    "a batch with logprobs": Kind("batch", "text", True, {"logprobs": 1}, answers=2),
    "reasoning in a chat": Kind("chat", "reasoning", True, {"logprobs": True}),
    "reasoning in a response": Kind("response", "reasoning", True),
    "reasoning in a message": Kind("message", "reasoning", True, {"stop_sequences": ["never"]}),
    "a call in a chat": Kind("chat", "call", False, _TOOLS),
    "a call in a response": Kind("response", "call", False, {"tools": RESPONSE_TOOLS}),
    "a call in a message": Kind("message", "call", False, {"tools": MESSAGE_TOOLS}),
    "a forced call in a message": Kind(
        "message", "forced", False, {"tools": MESSAGE_TOOLS, "tool_choice": {"type": "any"}}
    ),
    "a JSON schema in a response": Kind(
        "response",
        "json",
        False,
        {"text": {"format": {"type": "json_schema", **_JSON["json_schema"]}}},
    ),
}


class Site:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.url = f"http://127.0.0.1:{server.port}"
        self.clients = Clients(self.url, KEY)

    def hold_at(self, answers):
        (self.folder / "next-hold").write_text(str(answers))
        (self.folder / "next-hold").rename(self.folder / "hold")

    def kill_the_held_worker(self):
        wait_for((self.folder / "held").exists, 200)
        (self.folder / "held").unlink()
        self.clients.openai.models.list()  # The API server first passes on the tokens that it has.
        next(p for p in self.server.descendants() if p.name().startswith("VLLM::Worker")).kill()


@pytest.fixture(scope="module")
def start(real_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model, lora = agent_model(folder / "model"), lora_adapter(folder / "lora")
    (folder / "scripts.json").write_text(json.dumps(SCRIPTS))

    @contextmanager
    def start(mode):
        flags = [*FLAGS, f"--api-key={KEY}", "--supervisor-proxy", "--supervisor-spare"]
        environ = {"SCRIPTS": str(folder), "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
        flags += [f"--supervisor-resume={mode}", "--supervisor-backoff=0.1"]
        with real_server(*flags, model=str(model), **environ) as server:
            server.serving()
            site, body = Site(server, folder), {"lora_name": "tuned", "lora_path": str(lora)}
            headers = {"Authorization": f"Bearer {KEY}", "X-Forwarded-For": "203.0.113.9"}
            loaded = http.post(f"{site.url}/v1/load_lora_adapter", json=body, headers=headers)
            assert loaded.status_code == 200, loaded.text
            yield site

    return start


@pytest.fixture(scope="class")
def site(start):
    with start("complete") as site:
        yield site


def through_a_killed_worker(site):
    """Return the names of the kinds that fail. The rest must equal their unbroken answers."""
    with ThreadPoolExecutor(len(KINDS)) as pool:
        unbroken = list(pool.map(lambda kind: kind.ask(site.clients), KINDS.values()))
        site.hold_at(sum(kind.answers for kind in KINDS.values()))
        asked = [pool.submit(kind.ask, site.clients) for kind in KINDS.values()]
        site.kill_the_held_worker()
    failed = {}
    for (name, kind), expected, future in zip(KINDS.items(), unbroken, asked, strict=True):
        for answer in expected:
            assert LONG in "".join([answer.reasoning, answer.text, *map(str, answer.calls)]), name
        if isinstance(error := future.exception(), ERRORS):
            failed[name] = str(error)
            continue
        for got, answer in zip(future.result(), expected, strict=True):
            assert got == answer, name
            assert kind.script != "json" or json.loads(got.text) == {"note": LONG}
            assert all(json.loads(arguments)["note"] for _, arguments in got.calls)
    return failed


def result_of(client, turn, items):
    """Return the tool's result as the next turn gives it. It names the script of that turn."""
    text = f"[[turn {turn + 1}]]"
    if client == "chat":
        return {"role": "tool", "tool_call_id": items[0]["tool_calls"][0]["id"], "content": text}
    if client == "response":
        return {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": text}
    name = next(block["id"] for block in items[0]["content"] if block["type"] == "tool_use")
    return {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": name, "content": text}],
    }


class TestComplete:
    def test_every_kind_survives(self, site):
        assert through_a_killed_worker(site) == {}
        counts = site.server.status()["requests"]
        assert (counts["resumed"], counts["replayed"], counts["failed"]) == (len(KINDS) - 3, 3, 0)

    def test_vllm_logs_the_clients_own_address(self, site):
        lines = site.server.stdout.read_text().splitlines()
        loads = [line for line in lines if "POST /v1/load_lora_adapter" in line]
        assert loads
        assert all(" 127.0.0.1:" in line for line in loads)

    def test_ten_calls_in_each_protocol_finish_through_three_kills(self, site):
        tools = {"chat": CHAT_TOOLS, "response": RESPONSE_TOOLS, "message": MESSAGE_TOOLS}
        restarts = site.server.status()["restarts"]
        together = threading.Barrier(len(tools), lambda: site.hold_at(len(tools)), timeout=600)

        def loop(client):
            history, notes = [{"role": "user", "content": "[[turn 0]]"}], []
            for turn in range(11):
                if turn in {2, 5, 8}:
                    together.wait()
                (answer,), items = getattr(site.clients, client)(history, tools=tools[client])
                notes += (json.loads(arguments)["note"] for _, arguments in answer.calls)
                history += [*items, result_of(client, turn, items)] if answer.calls else []
            return notes, answer.text.strip()

        with ThreadPoolExecutor(len(tools)) as pool:
            loops = [pool.submit(loop, client) for client in tools]
            for _ in range(3):
                site.kill_the_held_worker()
        for each in loops:
            assert each.result() == ([f"{turn} {LONG}" for turn in range(10)], "Done.")
        assert site.server.status()["restarts"] == restarts + 3


def test_under_strict_the_rest_are_told_why_they_fail(start):
    with start("strict") as site:
        failed = through_a_killed_worker(site)
        assert set(failed) == {name for name, kind in KINDS.items() if not kind.survives_strict}
        assert all("resume setting is strict" in message for message in failed.values())
        assert site.server.status()["requests"]["failed"] == len(failed)
