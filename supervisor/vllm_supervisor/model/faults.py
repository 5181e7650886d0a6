"""The table of fault kinds. A new kind is one new row, and every field of a row is required.

The names appear in logs, JSON and metric labels, so a released one never changes. The texts here
name no engine's flags. An adapter can replace the advice with its own.
"""

from dataclasses import dataclass
from enum import Enum, Flag, auto

from vllm_supervisor.model.names import Name


class Origin(Enum):
    """Where a fault comes from."""

    ENGINE = auto()
    """The engine failed in its own work, so its settings may matter."""
    COMMAND = auto()
    """The operator's command is wrong, even if it has served before."""
    BUSY_RESOURCE = auto()
    """Another process holds what the engine needs, so even the first relaunch waits."""
    MACHINE = auto()
    """A file, a driver or a device is missing or broken. It may only be late, as a mount can be."""


class Degrade(Enum):
    """When a fault leads to a step. In all other cases the engine restarts unchanged, or stops."""

    NEVER = auto()
    ALWAYS = auto()
    ON_REPEAT = auto()
    ON_REPEAT_IN_ENGINE = auto()
    """On a repeat, unless the start failed before the engine itself began."""
    IF_CURABLE = auto()
    AT_STARTUP = auto()
    """During a start. If the command has served before, only on a repeat."""


class Trigger(Flag):
    """What can cause a fault, among the things that the supervisor can see."""

    NOTHING = 0
    REQUEST = auto()
    DRILL = auto()
    SPARE = auto()


@dataclass(frozen=True, kw_only=True)
class Traits:
    explanation: str
    advice: tuple[str, ...]
    """A log rule may give a more exact explanation and advice, and may override `is_curable`."""
    is_curable: bool
    """False if the same launch would fail in the same way."""
    origin: Origin
    degrade: Degrade
    triggers: Trigger
    is_startup_only: bool
    """True if it can happen only during a start, so that its message alone shows the phase."""
    is_unexplained: bool
    """True if it says only that the engine failed, so that two unrelated faults look the same."""


class FaultKind(Name):
    traits: Traits

    def __new__(cls, name: str, *row: Traits) -> "FaultKind":
        kind = str.__new__(cls, name)
        kind._value_, (kind.traits,) = name, row
        return kind

    # fmt: off
    NONE = "none", Traits(
        explanation="The log shows no failure.",
        advice=(),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.NEVER,
        triggers=Trigger.NOTHING,
        is_startup_only=False,
        is_unexplained=False,
    )
    DEVICE_FAULT = "device_fault", Traits(
        explanation=(
            "A kernel faulted on the device, which the process cannot recover from. The likely "
            "cause is a kernel bug; many show only with CUDA graphs, async scheduling or "
            "speculation."
        ),
        advice=(
            "Turn off CUDA graphs, async scheduling and speculation, if the engine has them.",
            "If the fault still recurs, try another attention backend or another build.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ALWAYS,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    GRAPH_CAPTURE = "graph_capture", Traits(
        explanation="Something in the model cannot be recorded into a CUDA graph.",
        advice=("Turn off CUDA graphs.",),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ALWAYS,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    ENGINE_HANG = "engine_hang", Traits(
        explanation=(
            "The engine's processes were alive, but made no progress. The log does not show why."
        ),
        advice=(
            "See where the engine waited: with py-spy installed, the incident has its stacks.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ON_REPEAT_IN_ENGINE,
        triggers=Trigger.REQUEST | Trigger.DRILL | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=True,
    )
    ENGINE_CRASH = "engine_crash", Traits(
        explanation=(
            "The engine failed in a way that no rule knows. The cause may be a bug in the engine "
            "or in a plugin."
        ),
        advice=(
            "Search the engine's issues for the root cause, and report it with the traceback.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ON_REPEAT_IN_ENGINE,
        triggers=Trigger.REQUEST | Trigger.DRILL | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=True,
    )
    COMPILE_FAILURE = "compile_failure", Traits(
        explanation=(
            "A compiler failed on the model's graph or on a kernel. A damaged cache can cause "
            "that."
        ),
        advice=("Try again with empty compiler caches.",),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.IF_CURABLE,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    GPU_OOM = "gpu_oom", Traits(
        explanation=(
            "An allocation on the device failed: too little was left beside the weights and the "
            "cache."
        ),
        advice=(
            "Lower the engine's batch size, or the share of device memory that its cache takes.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.IF_CURABLE,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    KV_CACHE_TOO_SMALL = "kv_cache_too_small", Traits(
        explanation="After the weights and activations, no memory is left for the KV cache.",
        advice=("Give the engine more device memory, or shorten its context.",),
        is_curable=False,
        origin=Origin.ENGINE,
        degrade=Degrade.AT_STARTUP,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=True,
        is_unexplained=False,
    )
    GPU_MEMORY_BUSY = "gpu_memory_busy", Traits(
        explanation="Another process holds the device or its memory.",
        advice=("Find the process that holds it, with nvidia-smi or your vendor's tool.",),
        is_curable=True,
        origin=Origin.BUSY_RESOURCE,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST,
        is_startup_only=True,
        is_unexplained=False,
    )
    PORT_IN_USE = "port_in_use", Traits(
        explanation=(
            "Another process, perhaps an earlier engine, holds a port or socket that this engine "
            "needs."
        ),
        advice=("Find the process that holds it with `ss -lnp`, or choose another port.",),
        is_curable=True,
        origin=Origin.BUSY_RESOURCE,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST,
        is_startup_only=True,
        is_unexplained=False,
    )
    HOST_MEMORY = "host_memory", Traits(
        explanation="The host has too little free RAM.",
        advice=(
            "Raise the memory limit or free some RAM. Compilers take less with a lower MAX_JOBS.",
        ),
        is_curable=True,
        origin=Origin.BUSY_RESOURCE,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    COLLECTIVE_FAILURE = "collective_failure", Traits(
        explanation="The ranks could not communicate.",
        advice=(
            "Read the logs of the other ranks, and set NCCL_DEBUG=WARN for more detail.",
            "Across nodes, check NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ON_REPEAT,
        triggers=Trigger.REQUEST | Trigger.DRILL | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    NODE_LOST = "node_lost", Traits(
        explanation="The engine needs every node of its group, and this one cannot take part.",
        advice=(
            "On that node, check that the supervisor runs, and read its log.",
            "Check that it can reach the group-port of the first node.",
        ),
        is_curable=True,
        origin=Origin.MACHINE,
        degrade=Degrade.NEVER,
        triggers=Trigger.NOTHING,
        is_startup_only=False,
        is_unexplained=False,
    )
    MODEL_UNAVAILABLE = "model_unavailable", Traits(
        explanation="A file of the model could not be found or read.",
        advice=("Check the name or path with `vllm-supervisor check MODEL`.",),
        is_curable=False,
        origin=Origin.MACHINE,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST,
        is_startup_only=True,
        is_unexplained=False,
    )
    WEIGHT_MISMATCH = "weight_mismatch", Traits(
        explanation=(
            "The checkpoint's tensors do not match, in name or shape, the layers that the engine "
            "built from its config. Most likely it was made for another runtime or a newer "
            "release."
        ),
        advice=("Run `vllm-supervisor check MODEL`, and use a checkpoint made for this engine.",),
        is_curable=False,
        origin=Origin.COMMAND,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=True,
        is_unexplained=False,
    )
    MODEL_UNSUPPORTED = "model_unsupported", Traits(
        explanation="This engine cannot run this model, or its quantisation, on this device.",
        advice=("Use another variant of the checkpoint, or an engine release that supports it.",),
        is_curable=False,
        origin=Origin.COMMAND,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=True,
        is_unexplained=False,
    )
    INVALID_CONFIG = "invalid_config", Traits(
        explanation="The engine refused its settings.",
        advice=("Correct the setting that the root cause names.",),
        is_curable=False,
        origin=Origin.COMMAND,
        degrade=Degrade.NEVER,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=True,
        is_unexplained=False,
    )
    ENVIRONMENT = "environment", Traits(
        explanation=(
            "The installation, the driver or the machine lacks something that the engine needs."
        ),
        advice=("Install the engine into a fresh environment, or use its official image.",),
        is_curable=False,
        origin=Origin.MACHINE,
        degrade=Degrade.NEVER,
        triggers=Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    HARDWARE_FAULT = "hardware_fault", Traits(
        explanation="The message points to a fault in the device, its memory or its links.",
        advice=(
            "Look for Xid lines in `dmesg -T`, and run your vendor's diagnostics.",
            "Reset the device or reboot. If it recurs, take the machine out of service.",
        ),
        is_curable=True,
        origin=Origin.MACHINE,
        degrade=Degrade.NEVER,
        triggers=Trigger.NOTHING,
        is_startup_only=False,
        is_unexplained=False,
    )
    BAD_OUTPUT = "bad_output", Traits(
        explanation=(
            "The engine answers, but its output is bad. The likely cause is NaN logits, from a "
            "faulty kernel, a captured graph or a damaged prefix cache."
        ),
        advice=(
            "Run `vllm-supervisor restart`, or set on-bad-output to restart. If the fault recurs, "
            "turn off CUDA graphs and prefix caching.",
        ),
        is_curable=True,
        origin=Origin.ENGINE,
        degrade=Degrade.ON_REPEAT_IN_ENGINE,
        triggers=Trigger.REQUEST | Trigger.SPARE,
        is_startup_only=False,
        is_unexplained=False,
    )
    # fmt: on
