"""Lists the rules for SGLang's errors in order: the shared rules, and those for its messages."""

from dataclasses import replace

from vllm_supervisor.logs.rules import device, distributed, memory, model, process, setup, structure
from vllm_supervisor.logs.rules.rule import Rule, RuleSet, Weight, any_of, innermost
from vllm_supervisor.model.faults import FaultKind

_MEMORY = (
    Rule(
        FaultKind.KV_CACHE_TOO_SMALL,
        any_of(
            r"Not enough (?:GPU )?memory\b.{0,400}mem.fraction.static",
            r"leaves? no (?:GPU memory|room) for the (?:full )?KV|cache is too small to serve",
            r"Memory pool size is too small|max_running_request is zero",
        ),
        explanation="After the weights, --mem-fraction-static leaves too little for the KV cache.",
        advice=(
            "Start with a --mem-fraction-static above {smallest_fraction}.",
            "Raise --mem-fraction-static; lowering it makes this worse.",
            "Look for another process that uses the device, or add devices with --tp-size.",
        ),
    ),
    Rule(
        FaultKind.ENGINE_CRASH,
        r"(?:Prefill|Decode) out of memory|Out of memory\. Try to lower|slots runs out of memory",
        explanation="The scheduler took on more than its KV cache holds. The device itself did not "
        "run out of memory.",
        advice=("Lower --max-running-requests, or raise --schedule-conservativeness.",),
    ),
    Rule(
        FaultKind.ENGINE_CRASH,
        r"memory leak detected",
        explanation="The scheduler's count of its cache slots does not add up, which is a bug in "
        "SGLang. The device itself did not run out of memory.",
    ),
    Rule(
        FaultKind.GPU_MEMORY_BUSY,
        r"memory capacity is unbalanced",
        explanation="The devices had different amounts of free memory at the start. Another "
        "process, perhaps an earlier SGLang, uses one of them.",
    ),
    memory.DEVICE_BUSY,
    memory.SHM_TOO_SMALL,
    memory.SHM_WRITE_FAILED.extended(frames=r"shm_broadcast\.py"),
    memory.BUS_ERROR,
    memory.OOM_KILL,
    memory.RAM_EXCEPTION.extended("Not enough host memory|No host memory is left"),
    memory.RAM_MESSAGE,
    memory.THREAD_LIMIT,
    memory.FULL_BEFORE_FIRST_USE,
    memory.WEIGHTS_DO_NOT_FIT.extended(
        frames=r":(?:create_weights|_initialize_model|process_weights_after_loading)\b",
        advice=(
            "Spread the model with a larger --tp-size, or use a quantised checkpoint.",
            "If the model should fit, look for another process that uses the device.",
        ),
    ),
    memory.DEVICE_OOM,
)

_ENVIRONMENT = (
    *setup.DRIVER,
    setup.NO_DEVICE.extended(r"No accelerator .{0,60}is available|nvidia-smi not found"),
    setup.DRIVER_DID_NOT_START,
    setup.WRONG_CPU,
    setup.CANNOT_EXECUTE.extended("sglang: (?:command )?not found"),
    setup.BROKEN_INSTALLATION.extended(
        r"is installed with version .{0,60}less than the minimum|Could not load any common_ops"
    ),
    setup.DISK_FULL.extended(
        advice=("Put HF_HOME and SGLANG_CACHE_DIR on a writable disk with free space.",)
    ),
)

_MODEL_FILES = (
    *model.NO_ACCESS,
    model.DAMAGED_FILE,
    model.MISSING_FILE.extended("Cannot find any model weights|No model weights found"),
    *model.HUB_ERRORS,
    model.WRONG_TENSORS.extended(
        r"Attempted to load weight|weights (?:are|were) not initialized from checkpoint"
    ),
    *model.WRONG_SHAPES,
)

_CONFIG = (
    setup.BAD_ARGUMENTS.extended(
        r"^sglang(?: serve)?: error: ",
        advice=("Compare your flags with `sglang serve --help`. They change between releases.",),
    ),
    setup.REMOTE_CODE.extended(advice=("If you trust that code, start with --trust-remote-code.",)),
    Rule(
        FaultKind.INVALID_CONFIG,
        r"greater than the derived context_length",
        explanation="--context-length is longer than the context that the model's config declares.",
        advice=("Start with --context-length {model_context} or less.",),
    ),
    setup.TOO_FEW_DEVICES.extended(
        advice=("Compare --tp-size and --base-gpu-id with the number of visible devices.",)
    ),
    Rule(
        FaultKind.INVALID_CONFIG,
        any_of(
            r"must be divisible by (?:the )?(?:tensor|tp)|^AssertionError: \d+ is not divisible by",
            r"not divisible by (?:weight quantization|min_thread|group|tp)",
            r"size is not aligned with the quantized weight shape",
        ),
        explanation="The model's layers cannot be split evenly at this --tp-size.",
        advice=("Choose a size that divides the layers evenly, or use --ep-size or --pp-size.",),
    ),
    Rule(
        FaultKind.INVALID_CONFIG,
        r"does not match the quantization method|is not supported for quantization method",
    ),
)

_UNSUPPORTED = (
    model.UNKNOWN_ARCHITECTURE.extended(
        r"Model architectures .{0,200}not supported|Unsupported architectures",
        r"has no SGLang implementation|Cannot find model module|Unknown RoPE scaling type",
    ),
    model.UNSUPPORTED_ON_DEVICE.extended(
        r"quantization (?:method|scheme) .{0,60}not supported|Unknown quantization method",
        r"No compressed-tensors compatible scheme|SGLang only supports sm",
    ),
)

_PROCESSES = (
    Rule(
        FaultKind.ENGINE_HANG,
        r"watchdog timeout \(self(?![^)]*soft=True)",
        any_line=True,
        weight=Weight.VAGUE,
        explanation="One step took longer than --watchdog-timeout, so SGLang ended itself.",
    ),
    Rule(
        FaultKind.ENGINE_HANG,
        r"Read timed out",
        frames=r":_(?:execute_server|wait_and)_warmup",
        weight=Weight.VAGUE,
        explanation="The warm-up request got no answer in time.",
        advice=("If kernels were still being compiled, raise SGLANG_WARMUP_TIMEOUT.",),
    ),
    Rule(
        FaultKind.ENGINE_HANG,
        r"could finish the model loading, but there are other ranks",
        weight=Weight.VAGUE,
        explanation="Some ranks had not loaded their weights in time. They may be slow, or may "
        "have run out of memory.",
    ),
    process.NATIVE_CRASH,
    process.NATIVE_MESSAGE,
    replace(
        process.KILLED,
        pattern=any_of(
            r"^Subprocess \S+ \(pid=\d+\) crashed with exit code -|^Rank \d+ scheduler is dead",
            r"scheduler died during initialization \(exit code: -",
            r"^Child process unexpectedly failed with .{0,20}code",
            r"^Scheduler or DataParallelController \d+ terminated with -",
        ),
    ),
    Rule(
        FaultKind.ENGINE_HANG,
        r"^Health check failed\. Server couldn't get a response",
        any_line=True,
        weight=Weight.SECONDARY,
        explanation="SGLang's health check saw no output in time. It always names the detokenizer, "
        "but most often the scheduler is stuck, or is in one very long step.",
    ),
    replace(
        process.CAUSE_NOT_SHOWN.extended(r"Initialization failed|scheduler died during"),
        explanation="One of SGLang's processes failed, and the log does not show its error.",
    ),
    process.BROKEN_PIPE.extended(frames=innermost("entrypoints/engine")),
    replace(
        process.KILLED.extended(r"^SIGQUIT received|^Received sigquit|crashed with exit code"),
        weight=Weight.WRAPPER,
        explanation="One of SGLang's processes failed, and the log does not show its error. After "
        "any failure SGLang kills itself, so status 137 does not mean that RAM ran out.",
        advice=process.CAUSE_NOT_SHOWN.advice,
    ),
)

_SETTING = any_of(
    r"\bSGLANG_[A-Z]|\b\w+_backend\b|\b(?:enable|disable)_\w+|\b(?:[tdpe]p|page)[_ ]size\b",
    r"\b(?:kv_cache_dtype|mem_fraction_static|chunked_prefill_size|speculative_\w+)\b",
)
_BUILDS_THE_MODEL = (
    r"srt/(?:models|layers|configs|speculative)/"
    rf"[^:\n]*:(?:{structure.SETS_UP}|_?get_\w*(?:backend|method|scheme|kernel|cls|class))"
)
_BY_STRUCTURE = (
    structure.IN_ARGUMENT_CHECKS.extended(
        frames=innermost(r"srt/(?:server_args\.py|arg_groups/)", depth=1)
    ),
    device.FAILED_IN_COMPILER,
    device.FAILED_IN_NATIVE_COMPILER,
    structure.NEEDS_SOFTWARE,
    structure.NAMES_A_SETTING.extended(structure.saying(_SETTING)),
    structure.SAYS_UNSUPPORTED,
    structure.IN_WEIGHT_LOADER,
    structure.IN_MODEL_FILES.extended(frames=r"model_loader/|hf_transformers"),
    device.FAILED_IN_CAPTURE.extended(frames=r"graph_runner\.py:capture"),
    distributed.FAILED_IN_COLLECTIVE,
    structure.IN_MODEL_CONSTRUCTION.extended(frames=innermost(_BUILDS_THE_MODEL, depth=1)),
    structure.IN_DEVICE_DISCOVERY,
    structure.IN_IMPORT,
    structure.IN_TOKENIZER,
    structure.IN_ALLOCATOR,
    structure.IN_ANY_SET_UP,
)

# The first rule that matches applies, so messages that other errors quote come first.
RULES = RuleSet(
    *device.HARDWARE,
    *_MEMORY,
    *setup.PORTS,
    Rule(FaultKind.PORT_IN_USE, r"is not available in \d+ seconds|port \d+ is already in use"),
    device.DAMAGED_CACHE,
    distributed.DRIVER_REFUSED_COLLECTIVE,
    distributed.PEER_UNKNOWN_TO_DRIVER,
    *_ENVIRONMENT,
    *device.FAULTS,
    *device.CAPTURE_ERRORS,
    *_MODEL_FILES,
    device.COMPILER_EXCEPTION,
    device.COMPILER_MESSAGE,
    device.COMPILER_EXITED,
    device.CAPTURE_FAILED.extended(r"Capture [\w ]{0,30}graph failed"),
    *_CONFIG,
    *_UNSUPPORTED,
    *setup.PYTHON_ERRORS,
    *device.OTHER_DRIVER_ERRORS,
    *distributed.RULES,
    device.MENTIONS_DRIVER_ERROR,
    *_PROCESSES,
    *_BY_STRUCTURE,
)
