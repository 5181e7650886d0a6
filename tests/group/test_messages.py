"""Only a new message with the right signature has any effect."""

import asyncio
import random
import socket
from contextlib import suppress

import pytest

from tests.group.nodes import SECRET
from tests.harness import free_port, wait_for


class Recorder:
    """Passes a follower's connections on to the leader, and keeps the bytes."""

    def __init__(self, port):
        self.requests, self.replies, self._port = [], [], port
        self.canned_reply = None

    async def carry(self, reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError):
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.lower().partition(b"content-length: ")[2].split()[0])
            self.requests.append(request := head + await reader.readexactly(length))
            self.replies.append(self.canned_reply or await self.send(request))
            writer.write(self.replies[-1])
        writer.close()

    async def send(self, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request)
        try:
            return await reader.read()
        finally:
            writer.close()


def assert_undisturbed(pair, meetings=1):
    wait_for(lambda: not (pair.problem_of(1) or pair.problem_of(0, seen_by=1)))
    assert len(pair.meetings()) == meetings
    assert [node.status()["launches"] for node in pair.nodes.values()] == [meetings] * 2
    assert [node.status()["state"] for node in pair.nodes.values()] == ["serving"] * 2


async def test_a_node_with_a_wrong_secret_is_told_so_and_does_not_count(pair):
    pair.rigs[1].environ["VLLM_SUPERVISOR_GROUP_SECRET"] = "another secret of the right length"
    pair.start_node(0)
    pair.start_node(1)
    wait_for(lambda: "group-secret is not the same" in pair.problem_of(0, seen_by=1))
    assert pair.problem_of(1) == "it has not connected yet"
    assert pair.leader.metric("group_rejected_messages_total", reason="not_signed") > 0
    assert "group-secret" in pair.leader.event("group_message_rejected")["detail"]


@pytest.mark.slow
async def test_recorded_messages_change_nothing_when_they_are_sent_again(pair):
    recorder, port = Recorder(pair.port), free_port()
    async with await asyncio.start_server(recorder.carry, "127.0.0.1", port):
        pair.start_node(0)
        pair.start_node(1, f"--supervisor-group-port={port}")
        await asyncio.to_thread(pair.serving)
        pair.strike(1)
        await asyncio.to_thread(pair.serving, 2)
        assert SECRET.encode() not in b"".join(recorder.requests + recorder.replies)

        for request in reversed(recorder.requests[:-1]):
            assert b'\\"order\\":{' not in await recorder.send(request)
        assert pair.leader.metric("group_rejected_messages_total", reason="replayed") > 0

        recorder.canned_reply = next(r for r in recorder.replies if b'\\"diagnose\\"' in r)
        await pair.site.until(lambda: "does not have the" in pair.problem_of(0, seen_by=1))
        recorder.canned_reply = None
        await asyncio.to_thread(assert_undisturbed, pair, 2)


@pytest.mark.slow
@pytest.mark.usefixtures("many_descriptors")
async def test_garbage_and_idle_connections_change_nothing(pair):
    pair.start()
    rng, head = random.Random(0), b"POST /group/v1 HTTP/1.1\r\nHost: a\r\n"
    bodies = [b"", b"[]", b"{}", b"[" * 100_000, b"x" * 2**21, rng.randbytes(500)]
    bodies += [
        b'{"message": 1, "signature": "\\ud800"}',
        b'{"message": "\\ud800", "signature": ""}',
    ]
    garbage = [head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body) for body in bodies]
    garbage += [
        head + b"Content-Length: 99\r\n\r\n{",
        head + b"Transfer-Encoding: chunked\r\n\r\nz",
    ]
    garbage += [b"GET / HTTP/1.1\r\n\r\n", *(rng.randbytes(rng.randrange(2000)) for _ in range(50))]
    for data in garbage:
        with socket.create_connection(("127.0.0.1", pair.port), 15) as sender, suppress(OSError):
            sender.sendall(data)
            sender.shutdown(socket.SHUT_WR)
            assert not sender.recv(100).startswith((b"HTTP/1.1 2", b"HTTP/1.1 5"))
    idle = [socket.create_connection(("127.0.0.1", pair.port)) for _ in range(1100)]
    try:
        assert_undisturbed(pair)
        pair.strike(1)
        pair.serving(2)
    finally:
        for connection in idle:
            connection.close()
    assert len(pair.leader.events("group_message_rejected")) == 1


@pytest.mark.slow
async def test_a_second_supervisor_with_the_same_rank_is_refused(pair, rig):
    pair.start()
    rig.use_engine("node.py")
    rig.environ["VLLM_SUPERVISOR_GROUP_SECRET"] = SECRET
    flags = ["--nnodes=2", "--node-rank=1", "--headless", f"--master-port={pair.master_port}"]
    twin = rig.serve(*flags, "--supervisor-group-timeout=3")
    assert twin.exit_code() == 1
    assert "another supervisor is node 1" in twin.events("gave_up")[-1]["diagnosis"]["root_cause"]
    assert_undisturbed(pair)
