"""Each kind, from messages in the form that vLLM and its libraries raise them."""

import re
import string
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.logs import diagnose, traceback
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.model.faults import FaultKind

LOADER = "vllm/model_executor/models/llama.py:load_weights"
# An exception, and optionally the innermost frame after an @.
EXCEPTIONS = {
    "device_fault": [
        "torch.AcceleratorError: CUDA error: device-side assert triggered",
        "RuntimeError: HIP error: unspecified launch failure",
        "RuntimeError: Triton Error [CUDA]: misaligned address",
        "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx`",
        "RuntimeError: CUDA error at /9ecc1/k.cu:12: an illegal memory access was encountered",
        "RuntimeError: level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)",
        "RuntimeError: npuSynchronizeDevice: NPU function error: error code is 507015",
        "jax.errors.JaxRuntimeError: INTERNAL: Core halted unexpectedly",
    ],
    "graph_capture": [
        "RuntimeError: CUDA error: operation not permitted when stream is capturing",
        "RuntimeError: CUDA error: operation failed due to a previous error during capture",
        "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (210).",
        "AssertionError @vllm/v1/worker/gpu_model_runner.py:capture_model",
    ],
    "engine_hang": [
        "TimeoutError: RPC call to sample_tokens timed out.",
        "TimeoutError @vllm/distributed/device_communicators/shm_broadcast.py:acquire_read",
        "TimeoutError: Timed out waiting for engines to send initial message on input socket.",
    ],
    "engine_crash": [
        "KeyError: 'cmpl-1'",
        "AssertionError",
        "RuntimeError: The size of tensor a (3) must match the size of tensor b (4)",
        "ConnectionRefusedError: [Errno 111] Connection refused",
        f"TypeError: got an unexpected keyword argument 'x' @{LOADER}",
    ],
    "compile_failure": [
        "torch._inductor.exc.InductorError: LoweringException: AssertionError",
        "triton.runtime.errors.OutOfResources: out of resource: shared memory, Required: 131072",
        "subprocess.CalledProcessError: Command '['ninja', '-v']' returned non-zero exit status 1.",
        "RuntimeError: Failed to find C compiler. Please specify via CC environment variable.",
        "EOFError: Ran out of input @torch/_inductor/codecache.py:load",
    ],
    "gpu_oom": [
        "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "torch._inductor.exc.InductorError: OutOfMemoryError: CUDA out of memory.",
        "ValueError: RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in hbm",
    ],
    "kv_cache_too_small": [
        "ValueError: No available memory for the cache blocks.",
        "ValueError: Cannot auto-fit max_model_len: not enough GPU memory available",
    ],
    "gpu_memory_busy": [
        "ValueError: Free memory on device cuda:0 (5.0/80.0 GiB) on startup is less than desired",
        "AssertionError: Error in memory profiling. Initial free memory 1, current free memory 2.",
        "RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable",
    ],
    "port_in_use": ["zmq.error.ZMQError: Address already in use (addr='tcp://127.0.0.1:1')"],
    "host_memory": [
        "RuntimeError: Insufficient space in /dev/shm for a ring: 240 MiB required, 64 MiB free.",
        "OSError: [Errno 28] No space left on device @multiprocessing/shared_memory.py:__init__",
        "RuntimeError: unable to mmap 5 bytes from file <a.safetensors>: Cannot allocate memory",
        "MemoryError",
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    ],
    "collective_failure": [
        "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, internal error",
        "RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        "RuntimeError: [gloo/transport/tcp/pair.cc:544] Connection closed by peer [127.0.0.1]:1",
        "RuntimeError: HCCL function error: HcclAllreduce, error code is 9",
    ],
    "model_unavailable": [
        "huggingface_hub.errors.GatedRepoError: 403 Client Error.",
        "OSError: Repo id must be in the form 'repo_name' or 'namespace/repo_name': '/m'.",
        "RuntimeError: Cannot find any model weights with `/m`",
        "OSError: We couldn't connect to 'https://huggingface.co' to load the files",
        "httpx.ConnectTimeout: timed out @huggingface_hub/utils/_http.py:http_backoff",
    ],
    "weight_mismatch": [
        "ValueError: Following weights were not initialized from checkpoint: {'lm_head.weight'}",
        f"KeyError: 'visual.blocks.0' @{LOADER}",
        "AssertionError @vllm/model_executor/layers/linear.py:weight_loader",
        f"RuntimeError: The size of tensor a (3) must match the size of tensor b (4) @{LOADER}",
    ],
    "model_unsupported": [
        "ValueError: Model architectures ['X'] are not supported for now.",
        "ValueError: Failed to find a kernel that can implement the WNA16 linear layer.",
        "ValueError: Unknown quantization method: exl2.",
    ],
    "invalid_config": [
        "ValueError: Total number of attention heads (9) must be divisible by tensor parallel size",
        "ValueError: --spec-tokens and --speculative-config['x'] are mutually exclusive",
        "RuntimeError: CUDA error: invalid device ordinal",
        "ValueError: a rule of the next release @vllm/config/scheduler.py:verify",
    ],
    "environment": [
        "RuntimeError: Failed to infer device type",
        "ImportError: libcudart.so.12: cannot open shared object file: No such file or directory",
        "ModuleNotFoundError: No module named 'timm'",
        "torch.AcceleratorError: CUDA error: no kernel image is available for execution on the",
        "OSError: [Errno 28] No space left on device: '/cache/x'",
    ],
    "hardware_fault": ["torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"],
}
LINES = {
    "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2.": "device_fault",
    "  what():  CUDA error: an illegal memory access was encountered": "device_fault",
    "[ 91.123456] NVRM: Xid (PCI:0000:01:00): 31, pid=1, MMU Fault": "device_fault",
    "[ 91.123456] NVRM: Xid (PCI:0000:01:00): 79, GPU has fallen off the bus.": "hardware_fault",
    "Memory cgroup out of memory: Killed process 7 (VLLM::Worker)": "host_memory",
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL()": "collective_failure",
    "Fatal Python error: Segmentation fault": "engine_crash",
    "run.sh: line 3:    77 Killed      vllm serve m": "engine_crash",
    "Illegal instruction (core dumped)": "environment",
    "vllm serve: error: argument --port: invalid int value: 'x'": "invalid_config",
    '        "OOMKilled": false,': "none",
    "[W102 03:04:05.1 CUDAGuardImpl.h:1] Warning: CUDA warning: misaligned address": "none",
    "[ERROR] `x` is part of Kwargs, but not documented.": "none",
}


@pytest.mark.parametrize(
    ("kind", "case"), [(kind, case) for kind, cases in EXCEPTIONS.items() for case in cases]
)
def test_exceptions(kind, case):
    exception, _, frame = case.partition(" @")
    found = diagnose(traceback(exception, frame or "vllm/a.py:f"))
    assert (found.kind, found.root_cause) == (kind, exception)
    assert "{" not in re.sub(r"'{.*}'", "", found.explanation + "".join(found.advice))


@pytest.mark.parametrize(("line", "kind"), LINES.items())
def test_lines_outside_a_traceback(line, kind):
    assert diagnose(line).kind == kind


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("145, RLW_REMAP Nonfatal XC0 i0 Link 00 (0x00000004)", "harmless"),
        ("145, RLW_SRC_TRACK Fatal XC0 i0 Link 00 (0x00000007)", "final"),
        ("147, TREX Nonfatal XC0 i0 Link 00", "harmless"),
        ("149, NETIR_LINK_EVT  Fatal   XC0 i0 Link 01", "final"),
        (
            "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            "harmless",
        ),
        ("154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "final"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x3 (Drain P2P)", "try again"),
        ("109, pid=7, name=python, Ch 00000008, errorString CTX SWITCH TIMEOUT", "final"),
        ("158, timeout error waiting for NV_UFLUSH_FB_FLUSH", "final"),
    ],
)
def test_an_xid_is_judged_by_its_text_too(text, verdict):
    found = diagnose(f"[ 91.123456] NVRM: Xid (PCI:0000:01:00): {text}")
    assert found.kind == ("none" if verdict == "harmless" else "hardware_fault")
    assert found.curable is (verdict != "final")


@settings(max_examples=400)
@given(st.data())
def test_whatever_a_rule_matches_holds_one_of_its_keywords(data):
    rule = data.draw(st.sampled_from(list(VLLM_LOGS.rules)))
    text = data.draw(st.from_regex(rule.pattern, alphabet=string.printable))
    assert any(word in text.lower() for word in rule.keywords)


def test_every_kind_has_examples_words_and_a_section_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/faults.md").read_text()
    assert set(FaultKind) == {
        *EXCEPTIONS,
        FaultKind.NONE,
        FaultKind.BAD_OUTPUT,
        FaultKind.NODE_LOST,
    }
    assert set(re.findall(r"^## (\w+)$", page, re.M)) == set(FaultKind) - {FaultKind.NONE}


@pytest.mark.parametrize(
    ("found", "facts", "says"),
    [
        (1152, "", "6-bit weights packed in uint32"),
        (576, "", "3-bit weights packed in uint32"),
        (1536, "", "8-bit weights packed in uint32"),
        (3072, "quantization=mxfp4", "these are 4-bit weights, packed two to a byte"),
        (3072, "", "Likely these are 4-bit"),
        (1536, "tensor_parallel_size=2", "4-bit weights packed in uint32"),
        (1152, "quantization=awq", "do not match, in name or shape"),
        (1000, "", "do not match, in name or shape"),
    ],
)
def test_packing_follows_from_the_numbers(found, facts, says):
    start = f"INFO 01-02 03:04:05 [core.py:1] Initializing a V1 LLM engine with config: x, {facts}"
    error = f"RuntimeError: start (0) + length (6144) exceeds dimension size ({found})."
    assert says in diagnose(start, traceback(error, LOADER)).explanation


@pytest.mark.parametrize(("platform", "is_advised"), [("rocm", True), ("cuda", False)])
def test_the_dcu_variables_are_advised_on_rocm_alone(platform, is_advised):
    error = (
        "RuntimeError: The expanded size of the tensor (96) must match the existing size (4) at "
        "non-singleton dimension 2.  Target sizes: [4, 1, 96].  Tensor sizes: [32, 1, 4]"
    )
    found = diagnose(
        f"INFO 01-02 03:04:05 [__init__.py:1] Automatically detected platform {platform}.",
        traceback(error, "vllm/model_executor/layers/mamba/mamba_mixer2.py:loader"),
    )
    assert "transposed" in found.explanation
    assert ("VLLM_USE_NN=0" in found.advice[0]) is is_advised
