"""Supervises a command that no other adapter knows.

Such a command often starts vLLM from a script, or a server with the same routes and the same
PyTorch errors. So this adapter uses vLLM's probes and log rules. It has no steps and no proxy.
"""

from collections.abc import Collection, Sequence

from vllm_supervisor.engines.adapter import Adapter, Environ
from vllm_supervisor.engines.generic.command import GenericCommand
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.installation import FOOTPRINT
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.engines.vllm.probes import VllmProber
from vllm_supervisor.engines.vllm.target import secrets_among, secrets_of, target_of, unprobed_ranks
from vllm_supervisor.model.target import DEFAULT_PORT, Address, Target, WireProtocol
from vllm_supervisor.model.text import redact
from vllm_supervisor.util.client import Client

_SGLANG_PORT = 30000


class GenericAdapter(Adapter[GenericCommand]):
    logs = VLLM_LOGS
    footprint = FOOTPRINT

    def recognise(self, argv: Sequence[str], environ: Environ) -> GenericCommand:
        return GenericCommand(tuple(argv))

    def target(self, command: GenericCommand, environ: Environ) -> Target:
        is_sglang = any("sglang" in word for word in command.program[:3])
        default = Address("127.0.0.1", _SGLANG_PORT if is_sglang else DEFAULT_PORT)
        return target_of(command, command.hints, environ, default)

    def secrets(self, command: GenericCommand, environ: Environ) -> frozenset[str]:
        return secrets_of(command, command.hints, environ)

    def secrets_in_flags(self, words: Sequence[str]) -> Collection[str]:
        return secrets_among(GenericCommand(("", *words)).hints)

    def identity(self, command: GenericCommand) -> str:
        return redact(" ".join(command.program))

    def caveats(self, command: GenericCommand, target: Target) -> list[str]:
        caveats = unprobed_ranks(command.hints, target)
        if target.protocol is WireProtocol.HTTP:
            caveats.insert(0, f"probing {target}; if it serves elsewhere, set engine-url")
        if not command.spans_nodes:
            unknown = "the command is not recognisably vLLM, so it is restarted but not rewritten"
            caveats[:0] = filter(None, [unknown, command.wrapped_vllm_hint])
        return caveats

    def why_no_proxy(self, command: GenericCommand) -> str | None:
        hint = command.wrapped_vllm_hint
        return "the command is not recognisably vLLM" + (f"; {hint}" if hint else "")

    def shutdown_timeout(self, command: GenericCommand) -> float:
        return command.hints.number(flags.SHUTDOWN_TIMEOUT) or 0

    def prober(self, client: Client, target: Target, timeout: float) -> VllmProber:
        return VllmProber(client, target, timeout)
