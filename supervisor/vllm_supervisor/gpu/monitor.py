"""Watches the engine's NVIDIA devices across launches.

Without NVML, the monitor finds no devices and never delays a launch.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from vllm_supervisor.gpu import nvml
from vllm_supervisor.gpu.devices import (
    Device,
    recognised,
    still_held,
    taken_since,
    used_by,
    with_freed,
)
from vllm_supervisor.model.text import duration
from vllm_supervisor.process.children import Children
from vllm_supervisor.util.log import log

# Without persistence mode, NVML takes about a second to initialise each idle device.
_TIMEOUT_WHEN_IDLE = 10.0
_POLL_EVERY = 0.25
_MIXED_MODELS = (
    "the GPUs are not watched, because they are of different models and CUDA's order is unknown; "
    "set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name them by UUID in CUDA_VISIBLE_DEVICES"
)


class GpuMonitor:
    def __init__(
        self, memory_timeout: Callable[[], float], children: Children, ours: list[Counter[int]]
    ) -> None:
        """The monitors of one supervisor share `ours`, and each adds its `taken` to it."""
        self.taken: Counter[int] = Counter()
        """The bytes that the engine held on each device when it was measured."""
        self._ours = ours
        ours.append(self.taken)
        self._choose: Callable[[list[str]], list[str]] = list
        self._environ: Mapping[str, str] = {}
        self._memory_timeout = memory_timeout
        self._children = children
        self._before: list[Device] = []
        """These are the devices as they were before the last launch, without the other engine."""
        self._known: dict[int, Device] = {}
        self._has_warned_of_order = False

    def select(self, choose: Callable[[list[str]], list[str]], environ: Mapping[str, str]) -> None:
        """`choose` takes the names of the visible devices, and returns those of the engine."""
        self._choose, self._environ = choose, environ

    async def look(self, timeout: float) -> list[Device]:
        """Read the current state of the devices that the engine uses."""
        if not nvml.is_installed():
            return []
        try:
            devices = await nvml.read_devices(self._children, timeout)
        except OSError:  # The helper process cannot be started.
            return []
        devices = recognised(devices, self._known)
        self._known |= {device.index: device for device in devices if device.uuid}
        # A reading that timed out lacks some devices. That must not renumber the others.
        read = {device.index: device for device in devices}
        every = [device for _, device in sorted((self._known | read).items())]
        used = used_by(self._choose, self._environ, every)
        if used is None and not self._has_warned_of_order:
            self._has_warned_of_order = True
            log.warning("caveat", detail=_MIXED_MODELS)
        return [device for device in used or () if device.index in read]

    async def measure(self) -> None:
        """Call this when the engine has started, fallen asleep or woken."""
        now = await self.look(_TIMEOUT_WHEN_IDLE)
        self.taken.clear()
        self.taken.update(taken_since(self._before, self._without_ours(now)))

    async def await_release(self) -> None:
        """Wait until the driver has freed the device memory of the launches that have ended.

        vLLM measures the free memory when it starts, and a driver can be slow to free it.
        """
        clock, timeout = asyncio.get_running_loop().time, self._memory_timeout()
        deadline = clock() + timeout
        now = await self.look(_TIMEOUT_WHEN_IDLE)
        if held := self._still_held(now):
            detail = f"waiting up to {duration(timeout)} for device memory. {_describe(held)}"
            log.warning("memory_wait", detail=detail)
        while held and clock() < deadline:
            await asyncio.sleep(_POLL_EVERY)
            now = await self.look(_TIMEOUT_WHEN_IDLE)
            held = self._still_held(now)
        if held:
            log.warning(
                "memory_held",
                detail=f"going on although device memory is still in use. {_describe(held)}",
            )
        self._before = self._without_ours(now) or self._before

    def _without_ours(self, devices: list[Device]) -> list[Device]:
        return with_freed(devices, sum(self._ours, Counter()))

    def _still_held(self, now: list[Device]) -> list[Device]:
        held = {device.index for device in still_held(self._before, self._without_ours(now))}
        return [device for device in now if device.index in held]

    def listening_for_xids(self, on_xid: Callable[[int], None]) -> AbstractContextManager[None]:
        """While the context is open, call `on_xid` with each Xid error of the engine's devices."""

        def report_if_ours(xid: int, index: int | None) -> None:
            if index is None or any(device.index == index for device in self._before):
                on_xid(xid)

        return (
            nvml.listening_for_xids(self._children, report_if_ours)
            if self._before
            else nullcontext()
        )


def _describe(devices: list[Device]) -> str:
    return "; ".join(map(str, devices))
