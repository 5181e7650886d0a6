"""What vLLM's log lines mean.

Patterns are anchored to the start of a message wherever they can be, because a client's text
gets into the middle of one.
"""

import re
from enum import Enum, auto

from vllm_supervisor.diagnosis.lines import Record
from vllm_supervisor.vocabulary import StartupPhase


class Role(Enum):
    DEVICE_FAULT = auto()
    EXCEPTION = auto()
    DEATH = auto()
    """A process is gone, and the line cannot say why."""
    ALARM = auto()
    """Announces a failure, or wraps its cause."""
    START_FAILED = auto()


VERSION = re.compile(
    r"(?:vLLM API server version |Initializing a V1 LLM engine \(v|[▄▀█ ]+version )(\d[\w.+]{2,60})"
)

STARTUP_MARKERS = {
    StartupPhase.CONFIGURING: "non-default args|Resolved architecture",
    StartupPhase.STARTING_ENGINE: "Initializing a V1 LLM engine",
    StartupPhase.LOADING_WEIGHTS: "Starting to load model|Loading model from scratch",
    StartupPhase.COMPILING: "Using cache directory|Dynamo bytecode transform|Directly load",
    StartupPhase.ALLOCATING_CACHE: r"Available KV cache memory|\w+ KV cache size",
    StartupPhase.CAPTURING_GRAPHS: "Capturing CUDA graph",
    StartupPhase.STARTING_SERVER: r"init engine \(|Starting vLLM (?:API )?server",
}
STARTUP_MARKER = re.compile("|".join(f"(?P<{p.name}>{m})" for p, m in STARTUP_MARKERS.items()))

_EXCEPTION = re.compile(r"(?:[\w.]*(?:Error|Exception)|\s*what\(\))(?::|$)")
_DEVICE_ERROR = re.compile(
    r"(?:CUDA|HIP|CUDA driver|cuDNN)(?: runtime)? error(?: at [^ ]+| \([^)]*\))?: "
    r"|Triton Error \[(?:CUDA|HIP)\]: |CUDA_ERROR_[A-Z_]+|CUBLAS_STATUS_EXECUTION_FAILED"
    r"|an illegal (?:memory access|instruction) was encountered|device-side assert triggered"
    r"|ACL stream synchronize failed|UR_RESULT_ERROR_DEVICE_LOST",
    re.IGNORECASE,
)
# The driver reports these the same way, but they are no fault of a kernel.
_OTHER_DEVICE_ERROR = re.compile(
    r"out.of.memory|ALLOC_FAILED|no kernel image|invalid device|driver version|initiali[sz]"
    r"|no CUDA-capable|busy or unavailable|\bECC\b|NVLink|unsupported (?:PTX|toolchain)",
    re.IGNORECASE,
)
_NATIVE_FAULT = re.compile(
    r"Memory access fault by GPU|:\d+:rocdevice\.cpp.{0,200}HSA_STATUS_ERROR"
    r"|.{0,250}watchdog thread terminated with exception: (?:CUDA|HIP) error"
)
_START_FAILED = re.compile(r"(?:EngineCore|WorkerProc) failed to start")
_ALARM = re.compile(
    r"EngineCore encountered a fatal error|WorkerProc hit an exception"
    r"|AsyncLLM output_handler failed|[\w.]*Engine(?:Dead|Generate)Error"
    r"|\w*(?:Error|Exception): (?:Engine core initialization failed"
    r"|WorkerProc initialization failed|Executor failed|cancelled$)"
)
_DEATH = re.compile(
    r"(?:Worker|Engine core) proc \S+ died unexpectedly|.{0,40}engine core exited unexpectedly"
    r"|Fatal Python error: "
)


def role_of(record: Record) -> Role | None:
    message = record.message
    if record.level in {"DEBUG", "INFO"}:
        return None
    if _DEATH.match(message) and (record.level or message.startswith("Fatal")):
        return Role.DEATH
    if record.level == "WARNING":
        return None
    if _START_FAILED.match(message):
        return Role.START_FAILED
    if _ALARM.match(message):
        return Role.ALARM
    is_exception = bool(_EXCEPTION.match(message))
    # The API server runs no kernels. A device error in its own exception is a quotation.
    quoted = record.process.lower().startswith("apiserver")
    on_device = _NATIVE_FAULT.match(message) or (is_exception and _DEVICE_ERROR.search(message))
    if on_device and not quoted and not _OTHER_DEVICE_ERROR.search(message[:300]):
        return Role.DEVICE_FAULT
    return Role.EXCEPTION if is_exception else None
