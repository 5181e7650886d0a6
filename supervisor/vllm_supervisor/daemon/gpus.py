"""The engine's NVIDIA devices, across launches. Without NVML there are none, and nothing waits."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from vllm_supervisor.command.target import environ_of
from vllm_supervisor.core.devices import Device, still_held, used_by
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.host import nvml
from vllm_supervisor.host.children import Children
from vllm_supervisor.report.log import log
from vllm_supervisor.text import duration

# Without persistence mode, NVML takes about a second per idle device to begin.
_TIMEOUT_WHEN_IDLE = 10.0
_LOOK_EVERY = 0.25


class Gpus:
    def __init__(self, job: Job, children: Children) -> None:
        self._job = job
        self._children = children
        self._before: list[Device] = []
        """As they were before the last launch."""

    async def look(self, timeout: float) -> list[Device]:
        if not nvml.is_installed():
            return []
        try:
            devices = await nvml.read_devices(self._children, timeout)
        except OSError:  # No process to spare.
            return []
        visible = environ_of(self._job.command, self._job.environ).get("CUDA_VISIBLE_DEVICES")
        return used_by(self._job.command, visible, devices)

    async def await_release(self) -> None:
        """vLLM measures the free memory as it starts, and a driver is slow to free it."""
        clock, patience = asyncio.get_running_loop().time, self._job.settings.memory_timeout
        deadline = clock() + patience
        now = await self.look(_TIMEOUT_WHEN_IDLE)
        if held := still_held(self._before, now):
            detail = f"waiting up to {duration(patience)} for device memory. {_listed(held)}"
            log.warning("memory_wait", detail=detail)
        while held and clock() < deadline:
            await asyncio.sleep(_LOOK_EVERY)
            now = await self.look(_TIMEOUT_WHEN_IDLE)
            held = still_held(self._before, now)
        if held:
            log.warning("memory_held", detail=f"launching all the same. {_listed(held)}")
        self._before = now or self._before

    def hearing_xids(self, hear: Callable[[int], None]) -> AbstractContextManager[None]:
        def hear_if_ours(xid: int, index: int | None) -> None:
            if index is None or any(device.index == index for device in self._before):
                hear(xid)

        return nvml.hearing_xids(self._children, hear_if_ours) if self._before else nullcontext()


def _listed(devices: list[Device]) -> str:
    return "; ".join(map(str, devices))
