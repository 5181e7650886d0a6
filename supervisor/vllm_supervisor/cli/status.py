"""The `status` command."""

import asyncio
import json
import sys

from vllm_supervisor import settings
from vllm_supervisor.cli.parser import Parser
from vllm_supervisor.client import Client, Reply
from vllm_supervisor.command.target import VLLM_PORT, Protocol, Target
from vllm_supervisor.report.status import summary
from vllm_supervisor.vocabulary import Address, ExitCode, UsageError

_NO_ANSWER = 1
_TIMEOUT = 5.0


def status(ours: dict[str, str], words: list[str]) -> int:
    parser = Parser(
        "status",
        "Ask a running supervisor how it is doing. Exits 1 if none answers.",
        epilog="If it was started with a `listen` setting, give the same one here.",
    )
    parser.add_argument("--host", default="127.0.0.1", help="the host on which vLLM serves")
    parser.add_argument("--port", type=int, default=VLLM_PORT, help="the port on which vLLM serves")
    options = parser.parse_args(words)

    engine = Target(Protocol.HTTP, Address(options.host, options.port))
    address = settings.load(ours).admin_address(engine.admin_address)
    supervisor = Target(Protocol.HTTP, address)
    if problem := engine.problem or supervisor.problem:
        raise UsageError(f"status: {problem}")
    reply = asyncio.run(_fetch(supervisor))
    document = reply.json()
    if "supervisor_version" not in document:
        hint = "name vLLM's port with --port, or the supervisor's with --supervisor-listen"
        print(f"vllm-supervisor: no supervisor at {address} ({reply}); {hint}", file=sys.stderr)
        return _NO_ANSWER
    print(json.dumps(document) if options.json else summary(document))
    return ExitCode.OK


async def _fetch(supervisor: Target) -> Reply:
    client = Client(supervisor)
    try:
        return await client.request("/status", _TIMEOUT)
    finally:
        await client.close()
