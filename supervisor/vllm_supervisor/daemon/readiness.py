"""Takes an engine from its first answered probe to the moment at which it may get requests.

On the way it may be put to sleep and woken, and it gets the LoRA adapters that clients have loaded.
"""

import asyncio
from collections.abc import Awaitable, Callable
from enum import Enum, auto

from vllm_supervisor.daemon.proxy import Proxy
from vllm_supervisor.daemon.room import why_sleep_cannot_work
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.monitor import GpuMonitor
from vllm_supervisor.health.watch import LaunchWatch
from vllm_supervisor.model.names import ProbeResult, Reason
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import errors_logged


class _Stage(Enum):
    STARTING = auto()
    FALLING_ASLEEP = auto()
    ASLEEP = auto()
    WAKING = auto()
    AWAKE = auto()
    RESTORING = auto()
    READY = auto()


class Readiness:
    def __init__(
        self,
        spec: ServiceSpec,
        watch: LaunchWatch,
        gpus: GpuMonitor,
        proxy: Proxy | None,
        slot: int,
        on_asleep: Callable[[], None] | None,
    ) -> None:
        """With `on_asleep`, the engine is put to sleep first."""
        self._spec = spec
        self._watch = watch
        self._gpus = gpus
        self._proxy = proxy
        self._slot = slot
        self._on_asleep = on_asleep
        self._stage = _Stage.STARTING if on_asleep else _Stage.AWAKE
        self._task: asyncio.Task[None] | None = None
        self._timeout = spec.settings.startup_stall_timeout

    @property
    def is_moving_weights(self) -> bool:
        """The engine answers no probe meanwhile, and for a large model that takes minutes."""
        return self._stage in {_Stage.FALLING_ASLEEP, _Stage.WAKING}

    @property
    def takes_lora_changes(self) -> bool:
        return self._stage in {_Stage.RESTORING, _Stage.READY}

    def note_work(self) -> bool:
        """The engine has answered a probe. Return True if it may get requests now."""
        if self._stage is _Stage.STARTING:
            self._begin(_Stage.FALLING_ASLEEP, "the standby's sleep", self._sleep)
        elif self._stage is _Stage.AWAKE and self._proxy and self._proxy.loras.names:
            self._begin(_Stage.RESTORING, "the restoring of LoRA adapters", self._restore_loras)
        elif self._stage is _Stage.AWAKE:
            self._stage = _Stage.READY
        return self._stage is _Stage.READY

    def wake(self, timeout: float, on_fault: Callable[[Symptom], None]) -> None:
        async def wake() -> None:
            with errors_logged("could not wait for the devices"):
                await self._gpus.await_release()
            if problem := await self._wake(timeout):
                on_fault(Symptom(Reason.STARTUP_FAILED, f"the standby did not wake: {problem}"))
            else:
                self._stage = _Stage.AWAKE
                self._watch.observations.worked_since(0)

        self._begin(_Stage.WAKING, "the standby's waking", wake)

    def cancel(self) -> None:
        self._stage = _Stage.ASLEEP
        if self._task:
            self._task.cancel()

    def _begin(self, stage: _Stage, name: str, work: Callable[[], Awaitable[None]]) -> None:
        self._stage, self._task = stage, tasks.start(name, work)

    async def _sleep(self) -> None:
        prober = self._watch.prober
        assert prober is not None
        assert self._on_asleep is not None
        problem = await why_sleep_cannot_work(self._spec, self._gpus)
        if problem := problem or await prober.sleep(self._timeout):
            log.warning("sleep_failed", detail=f"the engine stays awake: {problem}")
            await prober.wake(self._timeout)  # It may have gone half the way.
            return self._go_on(_Stage.AWAKE)
        with errors_logged("could not measure the devices"):
            await self._gpus.measure()
        self._stage = _Stage.ASLEEP
        return self._on_asleep()

    async def _wake(self, timeout: float) -> str | None:
        prober = self._watch.prober
        assert prober is not None
        if problem := await prober.wake(timeout):
            return problem
        result = await prober.probe()
        is_good = result in {ProbeResult.PASSED, ProbeResult.SHALLOW}
        return None if is_good else f"the result of its first probe is `{result}`"

    async def _restore_loras(self) -> None:
        assert self._proxy is not None
        with errors_logged("could not restore the LoRA adapters"):
            await self._proxy.restore_loras(self._slot, self._spec)
        self._go_on(_Stage.READY)

    def _go_on(self, stage: _Stage) -> None:
        """The next step follows the next probe that passes, which is sent at once."""
        self._stage = stage
        self._watch.observations.alarm.set()
