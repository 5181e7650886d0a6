"""Finds out whether the machine has the memory for a second engine."""

from functools import partial
from typing import NamedTuple

from vllm_supervisor.checkpoint import reader
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.devices import GIB
from vllm_supervisor.gpu.monitor import GpuMonitor
from vllm_supervisor.process import activity, holders, memory
from vllm_supervisor.util.waiting import in_thread, within

_DRIVER_TIMEOUT = 10.0
_FILE_TIMEOUT = 5.0


class RunningEngine(NamedTuple):
    shim: int
    gpus: GpuMonitor


async def why_sleep_cannot_work(spec: ServiceSpec, gpus: GpuMonitor) -> str | None:
    """Sleep moves the weights from the devices to host memory."""
    if any(device.is_unified for device in await gpus.look(_DRIVER_TIMEOUT)):
        return "the GPU shares the host's memory, so moving the weights there frees nothing"
    weights = await within(_FILE_TIMEOUT, in_thread(partial(_size_of_weights, spec))) or 0
    return _too_little("host memory", await in_thread(memory.headroom), weights, "the weights need")


async def shortage(spec: ServiceSpec, active: RunningEngine, gpus: GpuMonitor) -> str | None:
    """Return what a launch on the devices of `gpus` would lack, if it takes as much as `active`."""
    await active.gpus.measure()
    devices, needs = await gpus.look(_DRIVER_TIMEOUT), "an engine needs"
    for device in (device for device in devices if device.free is not None):
        what, taken = f"memory on GPU {device.index}", active.gpus.taken[device.index]
        if problem := _too_little(what, device.free or 0, taken, needs):
            return problem
    is_unmeasured = not devices and spec.settings.standby == "asleep"
    if is_unmeasured and await in_thread(partial(holders.has_accelerator, active.shim)):
        return "the free memory of the devices is unknown, so they count as full"
    private = await in_thread(partial(activity.private_memory, active.shim))
    return _too_little("host memory", await in_thread(memory.headroom), private, needs)


def _size_of_weights(spec: ServiceSpec) -> int:
    source = spec.adapter.checkpoint(spec.command)
    revision = (source and source.revision) or "main"
    path = source and reader.locate(source.model, spec.environ, revision, source.cache)
    return reader.size_of_weights(path) if path else 0


def _too_little(what: str, free: int, needed: int, who_needs: str) -> str | None:
    if free >= needed:
        return None
    return f"there is too little free {what}: {who_needs} {needed / GIB:.1f} GiB"
