"""Describes the accelerators as the driver reports them, and adds that to a diagnosis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_supervisor.logs.rules.device import (
    APPLICATION_XIDS,
    HARDWARE_XIDS,
    LINK_XIDS,
    RECOVERY_ACTION_CHANGED,
    RESET_ACTIONS,
)
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis, plain_diagnosis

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
    """True if the device shares the host's memory. Its figures are then the host's."""
    is_lost: bool = False
    is_unreachable: bool = False
    """True if NVML gives "Unknown Error". The device is lost only if it could be read earlier."""
    recovery_action: int | None = None
    """NVML's number for what the device needs: 0 for nothing, None if the driver does not say."""
    holders: tuple[str, ...] = ()

    def __str__(self) -> str:
        state = "lost" if self.is_lost else "memory unknown"
        if self.free is not None and self.total is not None:
            state = f"{self.free / GIB:.1f} of {self.total / GIB:.1f} GiB free"
            state += " on the host" if self.is_unified else ""
        held = f", held by {', '.join(self.holders)}" if self.holders else ""
        return f"GPU {self.index} ({self.name or 'unnamed'}): {state}{held}"


def recognised(now: Sequence[Device], known: Mapping[int, Device]) -> list[Device]:
    """A lost device tells nothing but its index, so take the rest from an earlier reading."""
    return [
        replace(device, uuid=old.uuid, name=old.name, is_lost=True)
        if (device.is_lost or device.is_unreachable) and (old := known.get(device.index))
        else device
        for device in now
    ]


def used_by(
    choose: Callable[[list[str]], list[str]], environ: Mapping[str, str], devices: Sequence[Device]
) -> list[Device] | None:
    """Return the devices that `choose` takes among the visible ones, or None if that is unknown."""
    visible = environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(device.index) for device in devices] if visible is None else split_names(visible)
    # CUDA numbers different models by a guess at their speed, which NVML does not show.
    is_mixed = len({device.name for device in devices if device.name}) > 1
    is_order_known = (
        not is_mixed
        or environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or not any(map(str.isdecimal, names))
    )
    used = [device for name in choose(names) for device in devices if _is_called(device, name)]
    return used if is_order_known or len(used) == len(devices) else None


def split_names(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _is_called(device: Device, name: str) -> bool:
    return name == str(device.index) or (bool(name) and device.uuid.startswith(name))


def still_held(before: Sequence[Device], now: Sequence[Device]) -> list[Device]:
    """Return the devices that have clearly less free memory than before the last launch."""
    was_free = {device.index: device.free or 0 for device in before}
    return [
        device
        for device in now
        if device.free is not None
        and device.free + max(GIB, (device.total or 0) // 50) < was_free.get(device.index, 0)
    ]


def with_freed(devices: Sequence[Device], freed: Mapping[int, int]) -> list[Device]:
    """Return the devices as they would be with this many more bytes free, by index."""
    return [
        device
        if device.free is None
        else replace(device, free=device.free + freed.get(device.index, 0))
        for device in devices
    ]


def taken_since(before: Sequence[Device], now: Sequence[Device]) -> dict[int, int]:
    was_free = {device.index: device.free or 0 for device in before}
    return {d.index: max(0, was_free.get(d.index, 0) - d.free) for d in now if d.free is not None}


def with_xids(found: Diagnosis, xids: Sequence[int], devices: Sequence[Device] = ()) -> Diagnosis:
    """Add what the driver reports. Unlike the log, it cannot be forged."""
    if any(device.is_lost for device in devices):
        xids = [FALLEN_OFF_THE_BUS, *xids]
    if fault := _hardware_fault(found, xids, devices):
        return fault
    if not xids:
        return found
    says = f"The driver reported Xid {xids[0]}."
    is_unexplained = found.kind.traits.is_unexplained
    if is_unexplained and "exception" not in found.facts and set(xids) & set(APPLICATION_XIDS):
        fault = plain_diagnosis(FaultKind.DEVICE_FAULT, found.phase, found.root_cause, found.line)
        found = replace(fault, facts=found.facts)
    return replace(found, explanation=f"{found.explanation} {says}")


def _hardware_fault(
    found: Diagnosis, xids: Sequence[int], devices: Sequence[Device]
) -> Diagnosis | None:
    """The recovery action decides where the driver has one. An event has only the Xid's number."""
    fault = plain_diagnosis(FaultKind.HARDWARE_FAULT, found.phase, found.root_cause, found.line)

    def final(xid: int, says: str) -> Diagnosis:
        return replace(fault, explanation=says, curable=False, facts={**found.facts, "xid": xid})

    actions = [device.recovery_action for device in devices]
    suspects = [xid for xid in xids if xid in HARDWARE_XIDS]
    is_certain = bool(suspects) and (FALLEN_OFF_THE_BUS in xids or not actions or None in actions)
    if any(actions):
        suspects += [xid for xid in xids if xid in {*LINK_XIDS, RECOVERY_ACTION_CHANGED}]
    for device in devices:
        if need := RESET_ACTIONS.get(device.recovery_action or 0):
            says = f"The driver reports that GPU {device.index} needs {need}."
            return final(suspects[0] if suspects else RECOVERY_ACTION_CHANGED, says)
    if not suspects:
        return None
    says = f"The driver reported Xid {suspects[0]}, a fault in the device, its memory or its links."
    if is_certain:
        return final(suspects[0], says)
    says += " It does not ask for an immediate reset, so a new launch may work."
    return replace(fault, explanation=says, facts=found.facts)
