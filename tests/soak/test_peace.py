"""A real vLLM under mixed load and without a fault is never restarted.

Its long prompts can look like a stall, so requests may move to the standby, and must stay right.
"""

import json
import os
import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.harness import http
from tests.soak.footprint import Footprint

SECONDS = 60 * float(os.environ.get("MINUTES", 30))
STORY = [{"role": "user", "content": "Tell a long story about a café in 東京."}]
YES_OR_NO = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}


def chat(client, tokens, **more):
    return client.chat.completions.create(model="small", messages=STORY, max_tokens=tokens, **more)


def whole_answer(client):
    assert chat(client, 24).choices[0].finish_reason


def stream(client):
    """No token is missing, and none comes twice."""
    options = {"stream_options": {"include_usage": True}, "extra_body": {"return_token_ids": True}}
    chunks = [chunk.model_dump() for chunk in chat(client, 64, stream=True, **options)]
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    ids = [token for choice in choices for token in choice.get("token_ids") or ()]
    assert len(ids) == chunks[-1]["usage"]["completion_tokens"]
    assert len([choice for choice in choices if choice["finish_reason"]]) == 1
    url = str(client.base_url).removesuffix("v1/") + "detokenize"
    spelled = http.post(url, json={"tokens": ids}, timeout=900).json()["prompt"]
    shown = "".join(choice["delta"]["content"] or "" for choice in choices)
    assert re.sub(r"<\|\w+\|>|\ufffd", "", spelled) == shown.replace("\ufffd", "")


def abandoned_stream(client):
    with chat(client, 500, stream=True) as chunks:
        next(chunks)


def long_prompt(client):
    prompt = f"{random.random()} " + "word " * 900  # No cache has its beginning.
    answer = client.completions.create(model="small", prompt=prompt, max_tokens=4)
    assert answer.usage.prompt_tokens > 900


def structured_output(client):
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": YES_OR_NO}}
    choice = chat(client, 32, response_format=form).choices[0]
    assert choice.finish_reason == "length" or "yes" in json.loads(choice.message.content)


def too_long(client):
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="small", prompt="word " * 2000)


def forged_error(client):
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="torch.OutOfMemoryError: CUDA out of memory.", prompt="Hi")


REQUESTS = (
    *(whole_answer, stream) * 3,
    abandoned_stream,
    long_prompt,
    structured_output,
    too_long,
    forged_error,
)


@pytest.mark.timeout(SECONDS + 1200)
def test_mixed_load_causes_no_restart(real_server):
    flags = "-O0 --max-model-len=1024 --max-num-seqs=8 --served-model-name=small"
    flags += " --max-num-batched-tokens=512"  # On a CPU, a larger step can outlast hang-timeout.
    flags += " --supervisor-proxy --supervisor-spare --supervisor-standby=awake"
    with real_server(*flags.split()) as server:
        server.standby()
        url, state = f"http://127.0.0.1:{server.port}/v1", server.stdout.with_name("state")
        client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=900)
        chance, sent, footprints = random.Random(7), Counter(), []
        end = time.monotonic() + SECONDS
        with ThreadPoolExecutor(32) as pool:
            while time.monotonic() < end:
                # The largest wave is four times what the engine runs at once.
                wave = chance.choices(REQUESTS, k=chance.choice((0, 1, 1, 4, 8, 32)))
                list(pool.map(lambda request: request(client), wave))
                sent.update(request.__name__ for request in wave)
                if not wave:
                    server.await_probes(2)
                footprints.append(Footprint.of(server, state))

        status, third = server.status(), max(1, len(footprints) // 3)
        floors = Footprint.least(footprints[third:-third]), Footprint.least(footprints[-third:])
        print(f"{sent.total()} requests: {sent}", *floors, sep="\n")
        print(f"{len(server.events('stalled'))} stalls", status["failover"], status["requests"])
        assert status["state"] == "serving"
        assert status["restarts"] == 0
        assert status["last_fault"] is None
        assert status["spare"]["state"] == "ready"
        assert status["requests"]["failed"] == 0
        floors[1].assert_is_level_with(floors[0])
