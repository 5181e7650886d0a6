"""Each kind gets its response, and no run of faults escapes the budget or the user's model."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.machine import DAY, HOUR, Run
from vllm_supervisor.core.machine.events import Exit, Launch, Wait
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.remedy.history import History, changes_of
from vllm_supervisor.engines.registry import STEP_NAMES
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Reason, StartupPhase
from vllm_supervisor.model.records import SiteRule

LINE = "vllm serve m -tp 2 --spec-tokens 2 --max-num-batched-tokens 8192"
LADDER = "smaller_graphs+sync_scheduling piecewise_graphs no_speculation eager"
BATCHES = "fewer_sequences+fewer_batched_tokens"
GRAPHS = "smaller_graphs piecewise_graphs eager = ="
OOM = f"{BATCHES} lower_utilization smaller_graphs eager ="
# The responses to five failures in a row, at start-up and while serving. "=" is unchanged.
TABLE = {
    FaultKind.DEVICE_FAULT: (f"{LADDER} =",) * 2,
    FaultKind.GRAPH_CAPTURE: (GRAPHS,) * 2,
    FaultKind.ENGINE_HANG: (f"= {LADDER}",) * 2,
    FaultKind.ENGINE_CRASH: (f"= {LADDER}",) * 2,
    FaultKind.BAD_OUTPUT: (f"= {LADDER}",) * 2,
    FaultKind.COMPILE_FAILURE: ("fresh_compile_cache eager = = =",) * 2,
    FaultKind.GPU_OOM: (OOM,) * 2,
    FaultKind.KV_CACHE_TOO_SMALL: (f"{BATCHES}+smaller_graphs eager 78", "= = = = ="),
    FaultKind.GPU_MEMORY_BUSY: ("= = = = =",) * 2,
    FaultKind.PORT_IN_USE: ("= = = = =",) * 2,
    FaultKind.HOST_MEMORY: ("= = = = =",) * 2,
    FaultKind.NODE_LOST: ("= = = = =",) * 2,
    FaultKind.COLLECTIVE_FAILURE: (f"= no_custom_all_reduce {LADDER.removesuffix(' eager')}",) * 2,
    FaultKind.MODEL_UNAVAILABLE: ("78", "= = = = ="),
    FaultKind.WEIGHT_MISMATCH: ("78", "= = = = ="),
    FaultKind.MODEL_UNSUPPORTED: ("78", "= = = = ="),
    FaultKind.INVALID_CONFIG: ("78", "= = = = ="),
    FaultKind.ENVIRONMENT: ("78", "= = = = ="),
    FaultKind.HARDWARE_FAULT: ("= 69",) * 2,
}


def responses(run, kind, times=5, **details):
    seen = []
    for _ in range(times):
        before = changes_of(run.instance.running)
        _, effect = run.fail(kind, **{"curable": kind.traits.is_curable} | details)
        if isinstance(effect, Exit):
            return " ".join([*seen, str(effect.code.value)])
        added = [change.name for change in changes_of(run.instance.running) if change not in before]
        seen.append("+".join(added) or "=")
    return " ".join(seen)


@pytest.mark.parametrize("serving", [False, True], ids=["startup", "serving"])
@pytest.mark.parametrize("kind", [kind for kind in FaultKind if kind is not FaultKind.NONE])
def test_every_kind_in_each_phase(kind, serving):
    assert responses(Run(LINE), kind, served_for=5 if serving else None) == TABLE[kind][serving]


FULL = {"capture_mode": "FULL", "piecewise_captured": True}
FAR_TOO_SMALL = {"kv_cache_needed_gib": 40.0, "kv_cache_gib": 5.0, "longest_context_that_fits": 999}


@pytest.mark.parametrize(
    ("kind", "details", "expected"),
    [
        (
            FaultKind.DEVICE_FAULT,
            FULL,
            "smaller_graphs+sync_scheduling+piecewise_graphs no_speculation",
        ),
        (FaultKind.DEVICE_FAULT, {"platform": "neuron"}, LADDER.replace("eager", "=")),
        (FaultKind.ENGINE_CRASH, {"exception": "KeyError"}, "= 78"),
        (
            FaultKind.ENGINE_CRASH,
            {"exception": "KeyError", "served_for": 1},
            "= smaller_graphs+sync_scheduling",
        ),
        (FaultKind.ENGINE_HANG, {"reached": StartupPhase.CONFIGURING}, "= = ="),
        (FaultKind.COMPILE_FAILURE, {"curable": False}, "78"),
        (FaultKind.GPU_OOM, {"curable": False}, "78"),
        (FaultKind.GPU_OOM, {"device_shared": True}, f"= {BATCHES}"),
        (FaultKind.KV_CACHE_TOO_SMALL, FAR_TOO_SMALL, "78"),
        (FaultKind.KV_CACHE_TOO_SMALL, {"platform": "cpu"}, "78"),
        (FaultKind.HOST_MEMORY, {"curable": False}, "78"),
        (FaultKind.MODEL_UNAVAILABLE, {"curable": True}, "= ="),
        (FaultKind.HARDWARE_FAULT, {"xid": 79, "served_for": 1}, "69"),
    ],
)
def test_evidence_changes_the_response(kind, details, expected):
    assert responses(Run(LINE), kind, len(expected.split()), **details) == expected


@pytest.mark.parametrize(
    ("line", "kind", "facts", "changes"),
    [
        ("", FaultKind.GRAPH_CAPTURE, {"mamba_blocks": 345}, ["--max-num-seqs 345"]),
        ("", FaultKind.GPU_OOM, {}, ["--max-num-seqs 128"]),
        (
            "--max-num-seqs 10",
            FaultKind.GPU_OOM,
            {"max_num_batched_tokens": 8192},
            ["--max-num-seqs 5", "--max-num-batched-tokens 4096"],
        ),
        (
            "--max-num-seqs 1 --no-enable-chunked-prefill --max-num-batched-tokens 8k",
            FaultKind.GPU_OOM,
            {},
            ["--gpu-memory-utilization 0.95"],
        ),
        (
            "--max-num-seqs 1 --kv-cache-memory 1G -O0",
            FaultKind.GPU_OOM,
            {},
            ["--enforce-eager"],
        ),
    ],
)
def test_the_numbers(line, kind, facts, changes):
    run = Run(f"vllm serve m {line}")
    run.fail(kind, **facts)
    assert list(run.instance.changes) == changes


@pytest.mark.parametrize(("least", "expected"), [(999, "shorter_context 78"), (1000, "78")])
def test_the_context_is_shortened_only_with_permission(least, expected):
    run = Run(LINE, min_model_len=least)
    assert responses(run, FaultKind.KV_CACHE_TOO_SMALL, **FAR_TOO_SMALL) == expected
    assert run.instance.history.rungs == ()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (FaultKind.ENVIRONMENT, "= ="),
        (FaultKind.MODEL_UNAVAILABLE, "= ="),
        (FaultKind.KV_CACHE_TOO_SMALL, f"= {BATCHES}+smaller_graphs"),
        (FaultKind.WEIGHT_MISMATCH, "78"),
    ],
)
def test_a_launch_that_has_served_before_may_only_be_early(kind, expected):
    assert responses(Run(LINE, History(has_served=True)), kind, 2) == expected


@pytest.mark.parametrize(
    "kind", [FaultKind.PORT_IN_USE, FaultKind.GPU_MEMORY_BUSY, FaultKind.HOST_MEMORY]
)
def test_what_someone_else_holds_is_waited_for_even_the_first_time(kind):
    assert Run().fail(kind)[1] == Wait(2)


@pytest.mark.parametrize(("served_for", "reason"), [(HOUR, "degrade"), (DAY, "restart")])
def test_a_crash_is_a_repeat_for_a_day(served_for, reason):
    run = Run()
    run.fail(FaultKind.ENGINE_CRASH, 5)
    assert run.fail(FaultKind.ENGINE_CRASH, served_for)[0] == reason


def test_steps_from_different_causes_combine():
    run = Run("vllm serve m")
    for kind in (FaultKind.GPU_OOM, FaultKind.COMPILE_FAILURE, FaultKind.GRAPH_CAPTURE):
        run.fail(kind)
    assert run.steps == "fewer_sequences fresh_compile_cache smaller_graphs"


def test_too_little_cache_after_lower_utilization_withdraws_it_for_good():
    run = Run("vllm serve m --max-num-seqs 1 -O0")
    run.fail(FaultKind.GPU_OOM)
    assert run.steps == "lower_utilization"
    assert run.fail(FaultKind.KV_CACHE_TOO_SMALL, curable=False)[0] is Reason.STEP_WITHDRAWN
    assert run.steps == "eager"
    assert responses(run, FaultKind.GPU_OOM, 2) == "= ="


@pytest.mark.parametrize(
    ("cause", "left"),
    [("async_scheduling is required here", "smaller_graphs"), ("no", "piecewise_graphs")],
)
def test_a_refused_rung_loses_the_step_that_vllm_names_or_else_all(cause, left):
    run = Run()
    run.fail(FaultKind.DEVICE_FAULT)
    reason, effect = run.fail(FaultKind.INVALID_CONFIG, curable=False, cause=cause)
    assert (reason, type(effect), run.steps) == (Reason.STEP_WITHDRAWN, Launch, left)
    assert "sync_scheduling" not in responses(run, FaultKind.DEVICE_FAULT)


def test_a_withdrawn_limit_bars_lower_ones_and_not_the_higher_one_that_served():
    run = Run("vllm serve m")
    run.fail(FaultKind.GRAPH_CAPTURE, mamba_blocks=200)
    run.fail(FaultKind.GRAPH_CAPTURE, 5, mamba_blocks=100)
    run.fail(FaultKind.INVALID_CONFIG, reached=StartupPhase.LAUNCHING, curable=False)
    (withdrawal,) = run.instance.history.withdrawn
    assert not any(map(withdrawal.bars, changes_of(run.instance.running)))
    for blocks in (100, 50):
        run.fail(FaultKind.GRAPH_CAPTURE, mamba_blocks=blocks)
        assert run.decisions[-1].effect.command.arguments.number(flags.MAX_NUM_SEQS) == 200


def test_a_step_is_not_blamed_for_a_kill_or_for_a_start_that_got_further():
    run = Run()
    run.fail(FaultKind.COMPILE_FAILURE, reached=StartupPhase.COMPILING)
    assert run.fail(FaultKind.ENGINE_CRASH, reached=StartupPhase.COMPILING)[0] is Reason.RESTART
    assert run.fail(FaultKind.INVALID_CONFIG, curable=False) == (Reason.INCURABLE, Exit(78))


def test_a_withdrawal_is_undone_when_the_users_own_command_fails_the_same_way():
    run = Run()
    run.fail(FaultKind.DEVICE_FAULT, 2 * HOUR)
    assert responses(run, FaultKind.ENGINE_CRASH, exception="KeyError") == "piecewise_graphs = 78"
    assert run.instance.history.withdrawn == ()


def test_a_fresh_cache_that_cannot_be_written_is_withdrawn():
    run = Run(history=History(has_served=True))
    run.fail(FaultKind.COMPILE_FAILURE, reached=StartupPhase.COMPILING)
    assert run.fail(FaultKind.ENVIRONMENT, curable=False)[0] is Reason.STEP_WITHDRAWN
    assert run.steps == "eager"


def test_a_step_that_has_served_outlives_one_shortage_of_cache():
    run = Run("vllm serve m --max-num-seqs 1 -O0")
    run.fail(FaultKind.GPU_OOM)
    run.fail(FaultKind.ENGINE_CRASH, 5)
    reasons = [run.fail(FaultKind.KV_CACHE_TOO_SMALL, curable=False)[0] for _ in range(2)]
    assert reasons == [Reason.RESTART, Reason.STEP_WITHDRAWN]


def test_a_withdrawn_step_does_not_make_a_rare_fault_costly():
    run = Run("vllm serve m -O0")
    run.fail(FaultKind.DEVICE_FAULT, 5 * HOUR)
    run.fail(FaultKind.INVALID_CONFIG, curable=False)
    assert run.steps == ""


def test_sites_replace_the_ladder_and_forbid_steps():
    ladder = (("eager",), ("fewer_sequences", "no_speculation"))
    run = Run(ladder=ladder, forbid_steps=("no_speculation",))
    assert responses(run, FaultKind.DEVICE_FAULT, 3) == "eager fewer_sequences ="


RULE = SiteRule("dcu", re.compile("x"), FaultKind.WEIGHT_MISMATCH, (), {"A": "0"})


def test_a_site_rule_comes_first_and_once():
    run = Run(rules=(RULE,))
    assert responses(run, FaultKind.WEIGHT_MISMATCH, site_rule="dcu") == "site_rule:dcu 78"


@pytest.mark.parametrize("next_fault", [FaultKind.INVALID_CONFIG, None])
def test_an_edited_rule_is_a_new_rule(next_fault):
    run = Run(rules=(RULE,))
    run.fail(FaultKind.WEIGHT_MISMATCH, site_rule="dcu")
    run.fail(next_fault) if next_fault else run.serve(1)
    edited = Run(history=run.instance.history, rules=(replace(RULE, env={"A": "1"}),))
    assert edited.steps == ""
    assert responses(edited, FaultKind.WEIGHT_MISMATCH, 1, site_rule="dcu") == "site_rule:dcu"


@pytest.mark.parametrize("flag", ["--nnodes 2", "--headless", "-dp 4 -dpl 2"])
def test_one_node_of_several_is_never_relaunched_or_degraded(flag):
    run = Run(f"vllm serve m {flag}", on_give_up="stay")
    assert run.fail(FaultKind.DEVICE_FAULT, 5) == (Reason.MULTI_NODE, Exit(1))
    assert "every node, with: --compilation-config" in run.last.diagnosis.advice[0]
    assert Run(f"vllm serve m {flag}", run.instance.history).steps == ""


PROTECTED = ["--dtype=half", "--served-model-name a b", "-q fp8", "--tool-call-parser hermes"]
PROTECTED += ["--trust-remote-code", "--reasoning-parser qwen3", "--kv-cache-dtype auto", "-tp 2"]
TUNING = ["-O1", "--spec-tokens 2", "--max-num-seqs 4", "--gpu-memory-utilization 0.5"]
TUNING += ["--max-num-batched-tokens 4k", "--enforce-eager", "--kv-cache-memory-bytes 1G"]
LIMITS = (flags.MAX_NUM_SEQS, flags.MAX_NUM_BATCHED_TOKENS, flags.GPU_MEMORY_UTILIZATION)
FAULTS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(list(TABLE)),
        "served_for": st.sampled_from([None, None, 5, 2 * HOUR]),
        "reached": st.sampled_from(StartupPhase),
        "curable": st.sampled_from([True, True, False]),
    },
    optional={
        "longest_context_that_fits": st.integers(0, 10**5),
        "mamba_blocks": st.integers(0, 2000),
        "exception": st.just("KeyError"),
        "site_rule": st.just("dcu"),
    },
)


@settings(max_examples=100)
@given(
    st.lists(FAULTS, min_size=12, max_size=30),
    st.lists(st.sampled_from(TUNING), unique=True),
    st.sampled_from([0, 3, 10]),
    st.sampled_from([None, 4096]),
    st.lists(st.sampled_from(STEP_NAMES), max_size=2),
)
def test_any_faults_end_in_serving_or_giving_up_with_the_same_model(
    faults, tuning, budget, least, forbidden
):
    line = " ".join(["vllm serve m --max-model-len 32K", *PROTECTED, *tuning])
    run = Run(line, max_restarts=budget, min_model_len=least, forbid_steps=forbidden, rules=(RULE,))
    mine, in_a_row = run.instance.command.arguments, 0
    for fault in faults:
        in_a_row = 1 if (fault["served_for"] or 0) >= 600 else in_a_row + 1
        if isinstance(run.fail(**fault)[1], Exit):
            assert run.decisions[-1].effect.code in {1, 69, 78}
            return
        assert in_a_row <= budget
        command = run.decisions[-1].effect.command
        assert command.arguments.model == "m"
        assert all(f" {option} " in " ".join(command.argv) + " " for option in PROTECTED)
        assert (least or 32768) <= command.arguments.number(flags.MAX_MODEL_LEN) <= 32768
        for limit in (flag for flag in LIMITS if mine.text(flag)):
            given, now = (a.number(limit) or a.fraction(limit) for a in (mine, command.arguments))
            assert now <= given
        in_force = changes_of(run.instance.running)
        assert not [
            c
            for c in in_force
            if c.step in forbidden or any(w.bars(c) for w in run.instance.history.withdrawn)
        ]
    run.serve(0)
    assert run.instance.substate is SubState.SERVING
