"""Supervises a command that no other adapter knows.

Such a command often starts vLLM from a script, or a server with the same routes and the same
PyTorch errors. So this adapter uses vLLM's probes and log rules. It has no steps and no proxy.
"""

from collections.abc import Callable, Collection, Sequence

from vllm_supervisor.engines.adapter import Adapter, Environ
from vllm_supervisor.engines.generic.command import GenericCommand
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.installation import FOOTPRINT
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.engines.vllm.probes import VllmProber
from vllm_supervisor.engines.vllm.target import secrets_among, secrets_of, target_of, unprobed_ranks
from vllm_supervisor.health.core.progress import Sample
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.model.target import DEFAULT_PORT, Address, Target, WireProtocol
from vllm_supervisor.model.text import redact
from vllm_supervisor.util.client import Client

MetricsReader = Callable[[str], Sample | None]


class _AnyProber(VllmProber):
    def __init__(
        self, client: Client, target: Target, timeout: float, readers: Sequence[MetricsReader]
    ) -> None:
        super().__init__(client, target, timeout)
        self._readers = readers

    def _parse(self, page: str) -> Sample:
        return next(filter(None, (read(page) for read in self._readers)), super()._parse(page))


class GenericAdapter(Adapter[GenericCommand]):
    name = "vLLM"
    logs = VLLM_LOGS
    footprint = FOOTPRINT
    default_address = Address("127.0.0.1", DEFAULT_PORT)

    def __init__(self, other_metrics: Sequence[MetricsReader] = ()) -> None:
        """A script may start any engine, so its /metrics page is also given to these readers."""
        self._other_metrics = other_metrics

    def recognise(self, argv: Sequence[str], environ: Environ) -> GenericCommand | None:
        return GenericCommand(tuple(argv))

    def target(self, command: GenericCommand, environ: Environ) -> Target:
        return target_of(command, command.hints, environ, self.default_address)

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
            unknown = f"{self._unknown}, so it is restarted but not rewritten"
            caveats[:0] = filter(None, [unknown, command.wrapped_vllm_hint])
        return caveats

    def why_no_proxy(self, command: GenericCommand) -> str | None:
        hint = command.wrapped_vllm_hint
        return self._unknown + (f"; {hint}" if hint else "")

    @property
    def _unknown(self) -> str:
        return f"the command is not recognisably {self.name}"

    def shutdown_timeout(self, command: GenericCommand) -> float:
        return command.hints.number(flags.SHUTDOWN_TIMEOUT) or 0

    def prober(self, client: Client, target: Target, timeout: float) -> Prober:
        return _AnyProber(client, target, timeout, self._other_metrics)
