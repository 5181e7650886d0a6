"""What is true of each kind as a whole. A rule may say something more exact."""

from typing import NamedTuple

from vllm_supervisor.vocabulary import Kind


class Profile(NamedTuple):
    says: str
    advice: tuple[str, ...] = ()
    curable: bool = True


PROFILES = {
    Kind.NONE: Profile("The log shows no failure."),
    Kind.DEVICE_FAULT: Profile(
        "A kernel faulted on the device, which the process cannot recover from. The likely cause "
        "is a kernel bug; many show only with CUDA graphs, async scheduling or speculation.",
        (
            "Try --no-async-scheduling and smaller graphs, then piecewise graphs, no speculation "
            "and --enforce-eager.",
            "If it recurs when eager, try another --attention-backend or vLLM build.",
        ),
    ),
    Kind.GRAPH_CAPTURE: Profile(
        "Something in the model cannot be recorded into a CUDA graph.",
        (
            "Set cudagraph_mode to PIECEWISE in --compilation-config; "
            "failing that, --enforce-eager.",
        ),
    ),
    Kind.ENGINE_HANG: Profile(
        "The engine's processes were alive, but made no progress. The log does not show why.",
        (
            "See where it waited: with py-spy installed, the incident record has its stacks.",
            "If it recurs, try --no-async-scheduling, then --enforce-eager.",
        ),
    ),
    Kind.ENGINE_CRASH: Profile(
        "The engine failed in a way that no rule here knows. It may be a bug in vLLM or a plugin.",
        ("Search vLLM's issues for the root cause, and report it with the traceback.",),
    ),
    Kind.COMPILE_FAILURE: Profile(
        "A compiler failed on the model's graph or on a kernel. A damaged cache can cause that.",
        (
            "Try an empty cache: set VLLM_CACHE_ROOT to a new folder.",
            "--enforce-eager skips torch.compile, though not the compilation of kernels.",
        ),
    ),
    Kind.GPU_OOM: Profile(
        "An allocation on the device failed: too little was left beside the weights and the cache.",
        (
            "Lower --max-num-seqs and --max-num-batched-tokens, or --gpu-memory-utilization.",
            "--enforce-eager frees the memory that graphs take.",
        ),
    ),
    Kind.KV_CACHE_TOO_SMALL: Profile(
        "After the weights and activations, no memory is left for the KV cache.",
        (
            "Raise --gpu-memory-utilization; lowering it makes this worse.",
            "Or make room: lower --max-num-batched-tokens, add --enforce-eager, or add devices.",
        ),
        curable=False,
    ),
    Kind.GPU_MEMORY_BUSY: Profile(
        "Another process holds the device or its memory.",
        (
            "Find the holder with nvidia-smi or your vendor's tool.",
            "To share the device with it, lower --gpu-memory-utilization.",
        ),
    ),
    Kind.PORT_IN_USE: Profile(
        "Another process, perhaps an earlier vLLM, holds a port or socket that this one needs.",
        ("Find the holder with `ss -lnp`, or choose another --port.",),
    ),
    Kind.HOST_MEMORY: Profile(
        "The host has too little free RAM.",
        ("Raise the memory limit or free some RAM. Compilers take less with a lower MAX_JOBS.",),
    ),
    Kind.COLLECTIVE_FAILURE: Profile(
        "The ranks could not communicate.",
        (
            "Read the other ranks' logs, and set NCCL_DEBUG=WARN for the library's own account.",
            "On one node, try --disable-custom-all-reduce, then NCCL_P2P_DISABLE=1.",
            "Across nodes, check VLLM_HOST_IP, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
        ),
    ),
    Kind.MODEL_UNAVAILABLE: Profile(
        "A file of the model could not be found or read.",
        ("Check the name or path with `vllm-supervisor check MODEL`.",),
        curable=False,
    ),
    Kind.WEIGHT_MISMATCH: Profile(
        "The checkpoint's tensors do not match, in name or shape, the layers that vLLM built from "
        "its config. Most likely it was made for another runtime or a newer vLLM.",
        ("Run `vllm-supervisor check MODEL`.", "Use a checkpoint that was published for vLLM."),
        curable=False,
    ),
    Kind.MODEL_UNSUPPORTED: Profile(
        "This vLLM cannot run this model, or its quantisation, on this device.",
        ("Use another variant of the checkpoint, or a vLLM release that supports it here.",),
        curable=False,
    ),
    Kind.INVALID_CONFIG: Profile(
        "vLLM refused its settings.", ("Correct the setting that the root cause names.",), False
    ),
    Kind.ENVIRONMENT: Profile(
        "The installation, the driver or the machine lacks something that vLLM needs.",
        ("Install vLLM into a fresh environment, or use its official image.",),
        curable=False,
    ),
    Kind.HARDWARE_FAULT: Profile(
        "The message points to a fault in the device, its memory or its links.",
        (
            "Look for Xid lines in `dmesg -T`, and run your vendor's diagnostics.",
            "Reset the device or reboot. If it recurs, take the machine out of service.",
        ),
    ),
    Kind.BAD_OUTPUT: Profile(
        "The engine answers, but with nonsense. The likely cause is NaN logits, from a faulty "
        "kernel, a captured graph or a poisoned prefix cache.",
        (
            "Run `vllm-supervisor restart`, or set on-bad-output to restart.",
            "If it recurs, try piecewise graphs, --no-enable-prefix-caching, then --enforce-eager.",
        ),
    ),
}
