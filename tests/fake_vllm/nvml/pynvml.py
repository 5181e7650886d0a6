"""A scripted stand-in for nvidia-ml-py. `gpus.json` lists the devices, and a file
`xid-NUMBER-INDEX` is an event. A file `holds-PID` has the GiB that a process holds on device 0."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(os.environ["FAKE_VLLM"])


class NVMLError(Exception):
    pass


NVMLError_NotSupported, NVMLError_GpuIsLost, NVMLError_Timeout, NVMLError_Unknown = (
    type(name, (NVMLError,), {}) for name in ("NotSupported", "GpuIsLost", "Timeout", "Unknown")
)
NVML_SUCCESS, NVML_ERROR_NOT_SUPPORTED = 0, 3
nvmlEventTypeXidCriticalError = 8


def gpus():
    return json.loads((FOLDER / "gpus.json").read_text())


def nvmlInit():
    while gpus() == "stuck":
        time.sleep(0.05)


def nvmlDeviceGetCount():
    return len(gpus())


def nvmlDeviceGetHandleByIndex(index):
    if gpus()[index].get("lost"):
        raise NVMLError_GpuIsLost
    if gpus()[index].get("unknown_error"):
        raise NVMLError_Unknown
    return index


def nvmlDeviceGetIndex(handle):
    return handle


def nvmlDeviceGetUUID(handle):
    return f"GPU-{handle}"


def nvmlDeviceGetName(handle):
    return gpus()[handle].get("name", "Scripted GPU")


def nvmlDeviceGetFieldValues(handle, fields):
    assert fields == [230]
    action = gpus()[handle].get("action")
    result = NVML_ERROR_NOT_SUPPORTED if action is None else NVML_SUCCESS
    return [SimpleNamespace(nvmlReturn=result, value=SimpleNamespace(uiVal=action or 0))]


def nvmlDeviceGetMemoryInfo(handle):
    if "free" not in gpus()[handle]:
        raise NVMLError_NotSupported
    holders = (p for p in FOLDER.glob("holds-*") if Path("/proc", p.name[6:]).exists())
    free = gpus()[handle]["free"] - sum(int(path.read_text()) for path in holders if not handle)
    return SimpleNamespace(total=80 * 2**30, free=free * 2**30)


def nvmlDeviceGetComputeRunningProcesses(handle):
    return [SimpleNamespace(pid=pid, usedGpuMemory=2**35) for pid in gpus()[handle].get("pids", [])]


def nvmlEventSetCreate():
    (FOLDER / "did-1-listen").touch()


def nvmlDeviceRegisterEvents(handle, kinds, events):
    pass


def nvmlEventSetWait(events, milliseconds):
    for path in FOLDER.glob("xid-*"):
        path.unlink()
        _, xid, index = path.name.split("-")
        return SimpleNamespace(eventData=int(xid), device=int(index))
    time.sleep(0.02)
    raise NVMLError_Timeout
