"""The advice for each kind of fault, in terms of SGLang's flags."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.logs.shapes import PARALLELISM_WILL_NOT_HELP
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis

TRY, THEN = "If it recurs, try ", ", then "

# The steps that a kind's advice proposes, in terms of what each would change in the command.
STEPS_TO_TRY = {
    FaultKind.DEVICE_FAULT: ("sync_scheduling", "piecewise_graphs", "no_speculation", "eager"),
    FaultKind.GRAPH_CAPTURE: ("smaller_graphs", "piecewise_graphs", "eager"),
    FaultKind.ENGINE_HANG: ("sync_scheduling", "eager"),
    FaultKind.ENGINE_CRASH: ("sync_scheduling", "no_speculation", "eager"),
    FaultKind.COLLECTIVE_FAILURE: ("no_custom_all_reduce",),
    FaultKind.GPU_OOM: ("eager",),
    FaultKind.BAD_OUTPUT: ("eager",),
}
_ADVICE = {
    FaultKind.DEVICE_FAULT: ("If no flag helps, try another attention backend or SGLang build.",),
    FaultKind.GRAPH_CAPTURE: ("If memory ran short, lower --mem-fraction-static.",),
    FaultKind.ENGINE_HANG: (
        "See where it waited: with py-spy installed, the incident record has its stacks.",
    ),
    FaultKind.ENGINE_CRASH: (
        "Search SGLang's issues for the root cause, and report it with the traceback.",
    ),
    FaultKind.COMPILE_FAILURE: ("Try an empty cache: set SGLANG_CACHE_DIR to a new folder.",),
    FaultKind.GPU_OOM: (
        "Lower --mem-fraction-static, which leaves more memory for activations and graphs.",
        "Or keep that fraction fixed, and lower --chunked-prefill-size and --max-running-requests.",
    ),
    FaultKind.KV_CACHE_TOO_SMALL: (
        "Raise --mem-fraction-static; lowering it makes this worse.",
        "Look for another process that uses the device, or add devices with --tp-size.",
    ),
    FaultKind.GPU_MEMORY_BUSY: (
        "Find the holder with nvidia-smi or your vendor's tool.",
        "To take other devices, set CUDA_VISIBLE_DEVICES or --base-gpu-id.",
    ),
    FaultKind.PORT_IN_USE: (
        "Find the holder with `ss -lnp`, or change --port, --nccl-port or --dist-init-addr.",
    ),
    FaultKind.COLLECTIVE_FAILURE: (
        "Read the other ranks' logs, and set NCCL_DEBUG=WARN to get the library's own messages.",
        "Across nodes, check --dist-init-addr, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
    ),
    FaultKind.WEIGHT_MISMATCH: (
        "Run `vllm-supervisor check MODEL`.",
        "Use a checkpoint that was published for SGLang.",
    ),
    FaultKind.MODEL_UNSUPPORTED: (
        "Use another variant of the checkpoint, or an SGLang release that supports it here.",
    ),
    FaultKind.ENVIRONMENT: ("Install SGLang into a fresh environment, or use its official image.",),
}
_WITH_FLAG = {PARALLELISM_WILL_NOT_HELP: "Changing --tp-size will not help."}


def advise(fault: Diagnosis, cures: Sequence[str], settings: Sequence[str]) -> Diagnosis:
    """`cures` lead away from a failed library, and `settings` are those of `STEPS_TO_TRY`."""
    lines, general = [_WITH_FLAG.get(x, x) for x in fault.advice], fault.kind.traits.advice
    if general and general[0] in lines:
        at = lines.index(general[0])
        lines[at : at + len(general)] = [*_ADVICE.get(fault.kind, general), *in_turn(settings)]
    return replace(fault, advice=tuple(dict.fromkeys([*in_turn(cures), *lines])))


def in_turn(settings: Sequence[str]) -> list[str]:
    return [f"{TRY}{THEN.join(settings)}."] if settings else []
