"""Reloads of a real vLLM, under load. CLIENTS sets the number of clients, up to 8."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import psutil
import pytest

from tests.real_vllm.broken_models import MODEL, unknown_architecture
from tests.real_vllm.test_failover import AWAKE, QUICK, customers_of
from tests.real_vllm.test_proxy import speller

pytestmark = pytest.mark.long
CLIENTS = int(os.environ.get("CLIENTS", 8))


class TimedChunks(list):
    """Notes when a client asked, and when it got each chunk."""

    def __init__(self):
        super().__init__()
        self.times = [time.monotonic()]

    def append(self, chunk):
        self.times.append(time.monotonic())
        super().append(chunk)


def under_load(server, operate):
    """The clients keep asking, and get whole answers. Return the longest pause of a stream."""
    done, answered = threading.Event(), []

    def keep_asking(number):
        while not done.is_set():
            customer = customers_of(server)[number]
            customer.chunks = TimedChunks()
            customer.ask()
            answered.append(customer)

    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(keep_asking, number) for number in range(CLIENTS)]
        try:
            operate()
        finally:
            done.set()
    assert [client.exception() for client in clients] == [None] * CLIENTS
    for customer in answered:
        customer.assert_has_one_whole_answer(speller(server))
    pauses = [b - a for c in answered if c.streams for a, b in pairwise(c.chunks.times)]
    print(
        f"{len(answered)} answers, longest pause {max(pauses):.2f} s: {server.status()['requests']}"
    )
    return max(pauses)


@pytest.mark.parametrize("flags", [(*QUICK, "--supervisor-spare"), AWAKE], ids=["held", "standby"])
def test_no_request_is_lost_in_a_reload_or_in_its_rollback(real_server, tmp_path, flags):
    broken = str(unknown_architecture(tmp_path / "model"))
    with real_server(*flags) as server:

        def reload(model, *words):
            address = ("--host", "127.0.0.1", "--port", str(server.port))
            server.command("reload", "--", model, *address, *flags, *words)

        def reload_a_broken_model():
            with pytest.raises(subprocess.CalledProcessError):
                reload(broken)

        server.standby() if flags == AWAKE else server.spare()
        under_load(server, lambda: time.sleep(10))  # This prints the pauses without a reload.
        under_load(server, lambda: reload(MODEL, "--max-num-seqs=12"))
        under_load(server, reload_a_broken_model)

        status = server.status()
        assert server.metric("spare_fallbacks_total", reason="launch_failed") == 0
        assert b"is used by process" not in server.stdout.read_bytes() + server.stderr.read_bytes()
        assert status["reload"]["state"] == "rolled_back"
        assert "NewForCausalLM" in status["reload"]["diagnosis"]["root_cause"]
        assert "--max-num-seqs=12" in psutil.Process(status["engine_pid"]).cmdline()
        assert (status["requests"]["failed"], status["requests"]["refused"]) == (0, 0)
        assert (status["requests"]["held"] == 0) == (flags == AWAKE)
