"""Clients of the scripted engine that check every answer, and the blows that it takes."""

import asyncio
import itertools
import json
import signal

from tests.fake_vllm import generation
from tests.streams import Received

BLOWS = (signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2, signal.SIGSTOP)
LENIENT = (
    "--supervisor-hang-timeout=2",
    "--supervisor-max-hang-timeout=2",
    "--supervisor-max-restarts=9999",
    "--supervisor-max-backoff=0.05",
)


def body_of(number, **more):
    text = f"request {number}"
    prompt = {"messages": [{"role": "user", "content": text}]} if number % 2 else {"prompt": text}
    stop = {"stop": ["nearer, néa"]} if number % 3 == 0 else {}
    return prompt | stop | {"max_tokens": 40, "pace": 0.01, "stream": number % 4 < 2} | more


async def assert_answered(site, body):
    reply, data = await site.ask(body)
    assert reply.status == 200, data
    if body["stream"]:
        Received.parse(data).assert_is_one_answer()
    text = Received.parse(data).text if body["stream"] else json.loads(data)["choices"][0]["text"]
    assert text == generation.whole_text(body)


class Crowd:
    def __init__(self, site, size):
        self._site = site
        self._numbers = itertools.count()
        self.answered = [0] * size

    async def ask_during(self, trouble):
        trouble = asyncio.create_task(trouble)

        async def client(index):
            while not trouble.done():
                number = next(self._numbers)
                # With equal lengths, a fault could find all clients between two answers.
                await assert_answered(self._site, body_of(number, max_tokens=25 + number * 7 % 31))
                self.answered[index] += 1

        await asyncio.gather(trouble, *map(client, range(len(self.answered))))

    async def until_all_are_answered(self):
        """A request that is in flight at fault after fault would be taken for their cause."""
        before = list(self.answered)
        await self._site.until(lambda: all(map(int.__gt__, self.answered, before)))

    def assert_lost_nothing(self):
        outcomes = self._site.requests()
        print(f"{sum(self.answered)} answers: {outcomes}")
        assert outcomes["failed"] == 0
        assert outcomes["refused"] == 0
        assert outcomes["waiting"] == 0
        assert min(outcomes["replayed"], outcomes["resumed"]) > 0
