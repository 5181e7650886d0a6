"""The accelerators as the driver reports them, and what that says about a fault."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_supervisor.command import flags
from vllm_supervisor.command.recognise import Command
from vllm_supervisor.diagnosis.explain import plain
from vllm_supervisor.diagnosis.rules.device import APPLICATION_XIDS, HARDWARE_XIDS
from vllm_supervisor.vocabulary import Diagnosis, Kind

GIB = 2**30
FALLEN_OFF_THE_BUS = 79


@dataclass(frozen=True)
class Device:
    index: int
    uuid: str = ""
    name: str = ""
    total: int | None = None
    free: int | None = None
    is_unified: bool = False
    """It shares the host's memory, so the figures are the host's."""
    is_lost: bool = False
    holders: tuple[str, ...] = ()

    def __str__(self) -> str:
        state = "lost" if self.is_lost else "memory unknown"
        if self.free is not None and self.total is not None:
            state = f"{self.free / GIB:.1f} of {self.total / GIB:.1f} GiB free"
            state += " on the host" if self.is_unified else ""
        held = f", held by {', '.join(self.holders)}" if self.holders else ""
        return f"GPU {self.index} ({self.name or 'unnamed'}): {state}{held}"


def used_by(command: Command, visible: str | None, devices: Sequence[Device]) -> list[Device]:
    """vLLM takes the first of the devices that CUDA_VISIBLE_DEVICES shows it."""
    if visible is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        devices = [d for n in names for d in devices if n == str(d.index) or d.uuid.startswith(n)]
    if command.arguments is None:
        return list(devices)
    count = 1
    for flag in (
        flags.TENSOR_PARALLEL_SIZE,
        flags.PIPELINE_PARALLEL_SIZE,
        flags.DATA_PARALLEL_SIZE,
    ):
        count *= max(1, command.arguments.number(flag) or 1)
    return list(devices[:count])


def still_held(before: Sequence[Device], now: Sequence[Device]) -> list[Device]:
    """The devices that have clearly less free memory than they had before the last launch."""
    was_free = {device.index: device.free or 0 for device in before}
    return [
        device
        for device in now
        if device.free is not None
        and device.free + max(GIB, (device.total or 0) // 50) < was_free.get(device.index, 0)
    ]


def with_xids(found: Diagnosis, xids: Sequence[int]) -> Diagnosis:
    """Add the driver's word. Unlike the log, it cannot be forged."""
    if hardware := next((xid for xid in xids if xid in HARDWARE_XIDS), None):
        fault = plain(Kind.HARDWARE_FAULT, found.phase, found.root_cause, found.line)
        says = (
            f"The driver reported Xid {hardware}, a fault in the device, its memory or its links."
        )
        return replace(
            fault, explanation=says, curable=False, facts={**found.facts, "xid": hardware}
        )
    if not xids:
        return found
    says = f"The driver reported Xid {xids[0]}."
    is_unexplained = found.kind in {Kind.ENGINE_CRASH, Kind.ENGINE_HANG}
    if is_unexplained and "exception" not in found.facts and set(xids) & set(APPLICATION_XIDS):
        fault = plain(Kind.DEVICE_FAULT, found.phase, found.root_cause, found.line)
        found = replace(fault, facts=found.facts)
    return replace(found, explanation=f"{found.explanation} {says}")
