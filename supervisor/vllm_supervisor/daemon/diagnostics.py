"""Asks the log, the machine and the driver why a launch failed, before anything is killed."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vllm_supervisor.checkpoint import reader
from vllm_supervisor.checkpoint.rules import sharpen
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.devices import Device, with_xids
from vllm_supervisor.gpu.monitor import GpuMonitor
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.logs.explain import without_secrets
from vllm_supervisor.logs.relevance import relevance_of
from vllm_supervisor.logs.sharing import has_cache_shrunk
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Relevance
from vllm_supervisor.model.names import STALLS, Phase, Reason, StartupPhase
from vllm_supervisor.model.records import Diagnosis, Symptom, plain_diagnosis
from vllm_supervisor.process import activity, holders, memory, stacks
from vllm_supervisor.process.children import Children
from vllm_supervisor.process.engine import EngineProcess
from vllm_supervisor.report.incident import Evidence
from vllm_supervisor.util.files import fresh_tail
from vllm_supervisor.util.log import log
from vllm_supervisor.util.socket_file import is_missing
from vllm_supervisor.util.tasks import errors_logged
from vllm_supervisor.util.waiting import in_thread, within

_DIAGNOSIS_TIMEOUT = 20.0
_CHECKPOINT_TIMEOUT = 5.0
_DRIVER_TIMEOUT = 2.0
_PROC_TIMEOUT = 1.0


class Collected(NamedTuple):
    diagnosis: Diagnosis
    relevance: Relevance
    evidence: Evidence | None = None


class Diagnostics:
    def __init__(self, spec: ServiceSpec, gpus: GpuMonitor, children: Children) -> None:
        self._spec = spec
        self._gpus = gpus
        self._children = children
        self._checkpoint_problem: Diagnosis | None = None
        self._cache_tokens = 0

    async def check_checkpoint(self) -> None:
        """Call this before a new command's launch. It only warns: plugins can load odd formats."""
        with errors_logged("could not check the checkpoint"):
            found = await within(
                _CHECKPOINT_TIMEOUT, in_thread(partial(checkpoint_problem, self._spec))
            )
            if found:
                self._checkpoint_problem = found
                detail = f"{found.root_cause}. {found.explanation} Launching anyway."
                log.warning("checkpoint_problem", detail=detail, kind=found.kind)

    def check_cache_size(self, observations: Observations) -> None:
        """Call this when a launch begins to serve."""
        tokens, earlier = observations.log.facts.get("kv_cache_tokens"), self._cache_tokens
        if not isinstance(tokens, int):
            return
        self._cache_tokens = tokens
        if has_cache_shrunk(earlier, tokens):
            detail = (
                f"The KV cache holds {tokens:,} tokens, and it held {earlier:,} last time. "
                "Unless a step has lowered it, look for another process that uses the device, and "
                "then run `vllm-supervisor restart`."
            )
            log.warning("kv_cache_shrank", detail=detail)

    async def collect(
        self, observations: Observations, process: EngineProcess, symptom: Symptom
    ) -> Collected:
        """If the diagnosis fails, recovery goes on with what the symptom alone tells."""
        with errors_logged("the diagnosis failed"):
            work = self._collect(observations, process, symptom)
            if result := await within(_DIAGNOSIS_TIMEOUT, work):
                return result
        kind = FaultKind.ENGINE_HANG if symptom.reason in STALLS else FaultKind.ENGINE_CRASH
        found = plain_diagnosis(kind, observations.phase, symptom.detail)
        return Collected(found, relevance_of(found, None, symptom))

    async def _collect(
        self, observations: Observations, process: EngineProcess, symptom: Symptom
    ) -> Collected:
        spec = self._spec
        devices, _ = await asyncio.gather(self._gpus.look(_DRIVER_TIMEOUT), observations.settle())
        exit_status = process.ending if process.exited.is_set() else None
        if exit_status and symptom.reason is Reason.REFUSED:
            symptom = Symptom(Reason.EXITED, exit_status)  # The exit status says more.
        found = with_xids(await self._read_log(observations, symptom), observations.xids, devices)
        if held := await self._find_holders(found, devices):
            found = replace(found, explanation=f"{found.explanation} {held}.")

        relevance = relevance_of(found, observations.log.cause(has_failed=True), symptom)
        if spec.membership and not relevance.blames_node and (stopped := await _stopped(process)):
            found, relevance = replace(stopped, phase=found.phase), Relevance.CAUSE

        dumps = {}
        if process.was_started and (
            found.kind is FaultKind.ENGINE_HANG or symptom.reason in STALLS
        ):
            title = spec.adapter.footprint.title_prefix
            dumps = await stacks.dump(self._children, process.shim_pid, spec.command.program, title)
        excerpt = observations.excerpt(found.line)
        if symptom.reason is Reason.REFUSED and not observations.log.alarmed:
            found = await self._find_removed_socket() or found
        gathered = Evidence(exit_status, excerpt, dumps, tuple(map(str, devices)))
        return Collected(without_secrets(found, spec.secrets), relevance, gathered)

    async def _read_log(self, observations: Observations, symptom: Symptom) -> Diagnosis:
        symptom = replace(symptom, oom_killed=memory.oom_kills() > observations.oom_kills)
        found = replace(observations.reader.diagnose(symptom), phase=observations.phase)
        was_loading = observations.log.startup_phase is StartupPhase.LOADING_WEIGHTS
        found = sharpen(found, self._checkpoint_problem, was_loading)
        # Once the engine serves, a client could have put any path into the log.
        if (path := found.facts.get("compiler_log")) and not observations.log.serving:
            read = partial(fresh_tail, str(path), observations.launched_at)
            found = replace(found, attachment=await within(_PROC_TIMEOUT, in_thread(read)))
        return found

    async def _find_holders(self, found: Diagnosis, devices: list[Device]) -> str | None:
        if found.kind is FaultKind.PORT_IN_USE:
            target = self._spec.public_target
            names = await within(_PROC_TIMEOUT, in_thread(partial(holders.of_address, target)))
            address = target.uds or f"Port {target.address.port}"
            return f"{address} is held by {', '.join(names)}" if names else None
        if found.kind is not FaultKind.GPU_MEMORY_BUSY and "device_shared" not in found.facts:
            return None
        if any(device.holders for device in devices):
            return ". ".join(map(str, devices))
        names = await within(_PROC_TIMEOUT, in_thread(holders.of_accelerators))
        return f"These have a device open: {', '.join(names)}" if names else None

    async def _find_removed_socket(self) -> Diagnosis | None:
        """Without the proxy, clients need the socket's file, and only a new launch makes it."""
        file = self._spec.target.uds
        if not file or self._spec.has_proxy or not await is_missing(file):
            return None
        cause = f"the engine's socket file {file} was removed"
        return replace(
            plain_diagnosis(FaultKind.ENVIRONMENT, Phase.SERVING, cause),
            explanation="The engine was healthy, but no client could reach it any more.",
            advice=("Put the socket in a folder that no cleaner empties, such as one in /run.",),
            curable=True,
        )


async def _stopped(process: EngineProcess) -> Diagnosis | None:
    """All nodes of a hung group wait alike, so a stopped process is the only sign of the cause."""
    find = partial(activity.stopped_process, process.shim_pid)
    if not process.was_started or (name := await within(_PROC_TIMEOUT, in_thread(find))) is None:
        return None
    return plain_diagnosis(
        FaultKind.ENGINE_HANG, None, f"{name} was stopped by a signal or a debugger"
    )


def checkpoint_problem(spec: ServiceSpec) -> Diagnosis | None:
    """This reads the checkpoint's files, so it may block."""
    if (source := spec.adapter.checkpoint(spec.command)) is None:
        return None
    model = source.model
    path = reader.locate(model, spec.environ, source.revision or "main", source.cache)
    if path is None or (found := reader.check(path)).kind is FaultKind.NONE:
        return None
    # The engine will download what a cached snapshot lacks.
    is_cached = path.parent.name == "snapshots" and str(path) != model.rstrip("/")
    if is_cached and (found.root_cause or "").endswith(("missing", "no weights")):
        return None
    is_overridden = found.kind is FaultKind.WEIGHT_MISMATCH and source.is_config_overridden
    return None if is_overridden else found
