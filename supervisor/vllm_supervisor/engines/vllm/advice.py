"""The advice for each kind of fault, in terms of vLLM's flags.

Advice must not propose what the engine has already. So a sentence either proposes one setting, or
is made by `_in_turn`, whose list can be shortened.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm_supervisor.core.command import Change
from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags, releases
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.options import entry_words, split
from vllm_supervisor.engines.vllm.steps import STEPS, Situation
from vllm_supervisor.engines.vllm.version import KNOWN
from vllm_supervisor.logs.shapes import PARALLELISM_WILL_NOT_HELP
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis

_START, _TRY, _THEN = "Start with ", "If it recurs, try ", ", then "
_SYNC, _EAGER = "--no-async-scheduling", "--enforce-eager"
_SMALLER, _PIECEWISE = "smaller graphs", "cudagraph_mode PIECEWISE in --compilation-config"
_NO_SPECULATION = "no speculation"
_EMPTY_CACHE = "Try an empty cache: set VLLM_CACHE_ROOT to a new folder."
# A step knows every spelling of its flags, and which other flags make it needless.
_STEP_OF = {
    _SYNC: "sync_scheduling",
    _EAGER: "eager",
    _SMALLER: "smaller_graphs",
    _PIECEWISE: "piecewise_graphs",
    _NO_SPECULATION: "no_speculation",
}
_SETTING = re.compile(
    r"(?P<flag>--[a-z][\w-]*)(?:[ =](?P<value>[\w.]*\w))?|(?P<name>\b[A-Z][A-Z\d_]+)=(?P<set>\w+)"
)
_PROPOSAL = re.compile(r"\b(?i:add|pass|set|start with|try|use) `?(?:--|[A-Z][A-Z\d_]+=)")


def _in_turn(*settings: str) -> str:
    return f"{_TRY}{_THEN.join(settings)}."


_ADVICE = {
    FaultKind.DEVICE_FAULT: (
        _in_turn(_SYNC, _SMALLER, _PIECEWISE, _NO_SPECULATION, _EAGER),
        "If it recurs when eager, try another --attention-backend or vLLM build.",
    ),
    FaultKind.GRAPH_CAPTURE: (_in_turn(_PIECEWISE, _EAGER),),
    FaultKind.ENGINE_HANG: (
        "See where it waited: with py-spy installed, the incident record has its stacks.",
        _in_turn(_SYNC, _EAGER),
    ),
    FaultKind.ENGINE_CRASH: (
        "Search vLLM's issues for the root cause, and report it with the traceback.",
        _in_turn(_SYNC, _NO_SPECULATION, "--no-enable-prefix-caching", _EAGER),
    ),
    FaultKind.COMPILE_FAILURE: (
        _EMPTY_CACHE,
        "Add --enforce-eager to skip torch.compile, though not the compilation of kernels.",
    ),
    FaultKind.GPU_OOM: (
        "Lower --max-num-seqs and --max-num-batched-tokens, or --gpu-memory-utilization.",
        "Add --enforce-eager to free the memory that graphs take.",
    ),
    FaultKind.KV_CACHE_TOO_SMALL: (
        "Raise --gpu-memory-utilization; lowering it makes this worse.",
        "To make room, lower --max-num-batched-tokens, or add devices.",
        "Add --enforce-eager to free the memory that graphs take.",
    ),
    FaultKind.GPU_MEMORY_BUSY: (
        "Find the holder with nvidia-smi or your vendor's tool.",
        "To share the device with it, lower --gpu-memory-utilization.",
    ),
    FaultKind.PORT_IN_USE: ("Find the holder with `ss -lnp`, or choose another --port.",),
    FaultKind.COLLECTIVE_FAILURE: (
        "Read the other ranks' logs.",
        "Set NCCL_DEBUG=WARN to get the library's own messages.",
        _in_turn("--disable-custom-all-reduce", "NCCL_P2P_DISABLE=1"),
        "Across nodes, check VLLM_HOST_IP, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME.",
    ),
    FaultKind.WEIGHT_MISMATCH: (
        "Run `vllm-supervisor check MODEL`.",
        "Use a checkpoint that was published for vLLM.",
    ),
    FaultKind.MODEL_UNSUPPORTED: (
        "Use another variant of the checkpoint, or a vLLM release that supports it here.",
    ),
    FaultKind.ENVIRONMENT: ("Install vLLM into a fresh environment, or use its official image.",),
    FaultKind.BAD_OUTPUT: (
        "Run `vllm-supervisor restart`, or set on-bad-output to restart.",
        _in_turn(_PIECEWISE, "--no-enable-prefix-caching", _EAGER),
    ),
}
_WITH_FLAG = {PARALLELISM_WILL_NOT_HELP: "Changing --tensor-parallel-size will not help."}
_NEW_RUNNER = "VLLM_USE_V2_MODEL_RUNNER"
_DRAFT_CACHE_DTYPE = "--speculative-config kv_cache_dtype"
_OWN_DRAFT_CACHE = (
    'If the draft model cannot use your --kv-cache-dtype, give it "kv_cache_dtype": "auto" in '
    "--speculative-config."
)
_RAISE_UTILIZATION = re.compile(rf"[Rr]aise {flags.GPU_MEMORY_UTILIZATION.name}")
_AT_FULL_UTILIZATION = (
    "vLLM already takes all the device memory that is free. Look for another process that uses the "
    "device, or try --kv-cache-dtype fp8."
)


def advise(situation: Situation, cures: Sequence[Change]) -> Diagnosis:
    """Return the fault with advice for this command. `cures` lead away from a failed library."""
    fault, version = situation.fault, situation.arguments.version
    settings = list(dict.fromkeys(_setting_of(change, version) for change in cures))
    lines = [f"{_START}{setting}." for setting in settings[:1]]
    if settings[1:]:
        lines.append(_in_turn(*settings[1:]))
    if _NO_SPECULATION in settings and releases.has(version, _DRAFT_CACHE_DTYPE):
        lines.append(_OWN_DRAFT_CACHE)
    lines += _own_advice(fault)
    if "in_new_runner" in fault.facts and releases.has(version, _NEW_RUNNER):
        lines.append(f"The error was raised in vLLM's newer model runner. Try {_NEW_RUNNER}=0.")
    if situation.utilization >= 1 and not situation.has_fixed_cache:
        lines = [_AT_FULL_UTILIZATION if _RAISE_UTILIZATION.search(x) else x for x in lines]
    if notice := KNOWN.notice_if_newer(str(fault.facts.get("version", ""))):
        lines.append(f"{notice}.")
    return replace(fault, advice=tuple(dict.fromkeys(lines)))


def _own_advice(fault: Diagnosis) -> list[str]:
    """Put vLLM's own advice in the place of the kind's general advice."""
    lines = [_WITH_FLAG.get(line, line) for line in fault.advice]
    general = fault.kind.traits.advice
    if fault.kind in _ADVICE and general[0] in lines:
        at = lines.index(general[0])
        lines[at : at + len(general)] = _ADVICE[fault.kind]
    return lines


def _setting_of(change: Change, version: Version) -> str:
    """Return what a step sets. This quotes none of the operator's own arguments."""
    if change.step == _STEP_OF[_NO_SPECULATION]:
        return _NO_SPECULATION
    step = STEPS[change.step]
    settings = [f"{name}={text}" for name, text in step.variables(change.value, {}).items()]
    if words := step.edit(Arguments((), version=version), change.value).words:
        settings.append(" ".join(words))
    return " and ".join([*settings, *map(str, step.switches(version))])


def left_to_try(
    advice: Sequence[str], arguments: Arguments, environ: Mapping[str, str], taken: Sequence[str]
) -> tuple[str, ...]:
    """Leave out the flags and the variables that are in force. `taken` names steps that are."""
    in_force = {_setting_of(Change(step), arguments.version) for step in taken}
    in_force |= {setting for setting, step in _STEP_OF.items() if step in taken}

    def is_left(setting: str) -> bool:
        return setting not in in_force and not _is_followed(f"try {setting}", arguments, environ)

    left = []
    for line in advice:
        if line.startswith(_TRY) and line.endswith("."):
            if rest := list(filter(is_left, line[len(_TRY) : -1].split(_THEN))):
                left.append(_in_turn(*rest))
        elif not (line[len(_START) : -1] in in_force or _is_followed(line, arguments, environ)):
            left.append(line)
    return tuple(left)


def _is_followed(sentence: str, arguments: Arguments, environ: Mapping[str, str]) -> bool:
    if sentence == _EMPTY_CACHE:
        return "/fresh-" in environ.get("VLLM_CACHE_ROOT", "")
    # A sentence can also name a flag in order to blame it, and then it must stay.
    return bool(_PROPOSAL.search(sentence)) and all(
        environ.get(found["name"]) == found["set"]
        if found["name"]
        else _has_flag(arguments, found["flag"], found["value"])
        for found in _SETTING.finditer(sentence)
    )


def _has_flag(arguments: Arguments, flag: str, next_word: str | None) -> bool:
    """True if the flag is given as a switch, or with the word that follows it in the advice."""
    entries = arguments.config.items()
    in_config = (
        word for key, value in entries for word in entry_words(key, value, arguments.version)
    )
    name = flag.removeprefix("--").removeprefix("no-")
    given = [
        option
        for option in split([*in_config, *arguments.words], arguments.version)
        if option.spelling in {f"--{name}", f"--no-{name}"}
    ]
    return bool(given) and given[-1].spelling == flag and given[-1].values in {(), (next_word,)}
