"""SGLang's command line, steps, refusals and log."""

import re
import shlex
from dataclasses import replace

import pytest

from vllm_supervisor.core.command import Change
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.remedy.plans import Failure, next_changes
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.daemon.spec import prepare
from vllm_supervisor.engines.openai.fields import CHAT
from vllm_supervisor.engines.openai.streams.rules import rules_for
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.engines.saved_logs import engine_of
from vllm_supervisor.engines.sglang.logs import SGLANG_LOGS
from vllm_supervisor.engines.sglang.progress import parse_metrics
from vllm_supervisor.engines.sglang.server import SglangServer
from vllm_supervisor.logs.reader import LogReader
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import plain_diagnosis
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.text import redact, without_prompts

AT = "[2026-01-02 03:04:05"
SETTINGS = (
    f"{AT}] server_args={{'model_path': 'm', 'mem_fraction_static': 0.85, {'x' * 9000} "
    "'chunked_prefill_size': 8192, 'page_size': 64, 'c128_page_size': 16, 'device': 'cuda', "
    "'cuda_graph_config': {'decode': {'backend': 'full', 'max_bs': 256, 'bs': [1, 256]}}}"
)
READY = f"{AT}] The server is fired up and ready to roll!"
SIGQUIT = f"{AT}] SIGQUIT received. signum=None, frame=None. It usually means one child failed."
SHELL = "run.sh: line 2:  77 Killed   sglang serve m --trust-remote-code"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.00 GiB"


def command_of(line, version=None):
    return recognise(shlex.split(f"sglang serve m {line}"), {})[1].at_version(version)


def traceback(exception, frame="sglang/srt/managers/scheduler.py", lead="Scheduler"):
    return (
        f"{AT} TP1 PID7] {lead} hit an exception: Traceback (most recent call last):\n"
        f'  File "/env/site-packages/{frame}", line 1, in run\n    step()\n{exception}\n'
    )


def diagnosis(*lines):
    engine = engine_of(text := "\n".join(lines) + "\n")
    assert engine.logs is SGLANG_LOGS
    reader = LogReader(engine.logs)
    reader.feed("log", text.encode())
    return reader.diagnose()


@pytest.mark.parametrize(
    ("line", "adapter", "url"),
    [
        ("sglang serve m --port 81", "SglangAdapter", "http://127.0.0.1:81"),
        ("env A=1 python3 -m sglang.launch_server --model m", "SglangAdapter", ":30000"),
        ("uv run sglang serve --model-path m --ssl-certfile c", "SglangAdapter", "https://"),
        ("./start-sglang.sh", "WrappedSglangAdapter", ":30000"),
        ("bash -c 'sglang serve m --port 81'", "WrappedSglangAdapter", ":81"),
        ("bash -c '. /opt/sglang-env/activate; vllm serve m'", "GenericAdapter", ":8000"),
        ("/opt/sglang/bin/vllm serve m", "VllmAdapter", ":8000"),
    ],
)
def test_a_command_is_recognised(line, adapter, url):
    found, command = recognise(shlex.split(line), {})
    assert type(found).__name__ == adapter
    assert url in found.target(command, {}).url


@pytest.mark.parametrize(
    ("given", "change", "expected"),
    [
        (
            "--tp 2",
            Change("eager"),
            "--tp 2 --disable-decode-cuda-graph --disable-prefill-cuda-graph",
        ),
        (
            """--cuda-graph-config '{"decode":{"backend":"full","max_bs":8}}'"""
            " --cuda-graph-backend-prefill=disabled",
            Change("eager"),
            "--cuda-graph-backend-prefill=disabled"
            """ --cuda-graph-config '{"decode":{"max_bs":8}}' --disable-decode-cuda-graph""",
        ),
        ("--disable-decode-cuda-graph", Change("piecewise_graphs"), "--disable-decode-cuda-graph"),
        (
            "--cuda-graph-bs-decode 1 8 64 --chunked 512",
            Change("smaller_graphs", 32),
            "--chunked 512 --cuda-graph-bs-decode 1 8 --cuda-graph-max-bs-prefill 512",
        ),
        ("--mem-fraction 0.5", Change("lower_utilization", 0.8), "--mem-fraction 0.5"),
        ("--mem-fraction 0.9", Change("lower_utilization", 0.8), "--mem-fraction-static 0.8"),
        (
            "--speculative-algo EAGLE --tp 2 --speculative-num-steps=3",
            Change("no_speculation"),
            "--tp 2",
        ),
        (
            "--decode-attention-backend fa3",
            Change("triton_attention"),
            "--attention-backend triton",
        ),
    ],
)
def test_a_step_removes_what_would_beat_it_and_raises_no_limit(given, change, expected):
    changed = command_of(given).with_change(change)
    assert changed.argv == command_of(expected).argv
    assert changed.with_change(change) == changed


def test_an_older_release_gets_its_own_flags():
    old = command_of("--tp 2", "0.5.6.post2")
    changes = map(Change, ("eager", "piecewise_graphs", "no_flashinfer_autotune"))
    assert old.with_changes(changes).changes_from(old) == ("--disable-cuda-graph",)


def test_a_step_removes_a_flag_from_the_config_file_too(tmp_path):
    (file := tmp_path / "c.yaml").write_text("speculative-algorithm: EAGLE\nport: 81\n")
    adapter, command = recognise(["sglang", "serve", "m", "--config", str(file)], {})
    changed = command.with_change(Change("no_speculation"))
    assert adapter.target(command, {}).address.port == 81
    assert (adapter.has_current_files(command), adapter.has_current_files(changed)) == (True, False)
    with adapter.with_copied_files(changed) as argv:
        assert (tmp_path / argv[-1]).read_text() == "port: 81\n"


def test_after_running_out_of_memory_the_saving_is_not_given_to_the_cache():
    command, fault = command_of("--tp 2"), diagnosis(SETTINGS, traceback(OOM), SIGQUIT)
    changes = next_changes(Failure(fault, command, Settings(), History()))
    assert command.with_changes(changes).changes_from(command) == (
        "--max-running-requests 128",
        "--chunked-prefill-size 4096",
        "--mem-fraction-static 0.85",
    )


@pytest.mark.parametrize(("given", "count"), [("--tp 2", 2), ("--mem-fraction-static 0.5", 0)])
def test_a_cache_that_is_too_small_never_gets_a_lower_fraction(given, count):
    error = "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    failure = Failure(
        diagnosis(SETTINGS, traceback(error)), command_of(given), Settings(), History()
    )
    steps = [change.step for change in next_changes(failure)]
    assert steps == ["fewer_batched_tokens", "smaller_graphs"][:count]


def test_the_limits_of_one_attention_rank_are_scaled_to_all():
    command = command_of("--tp 8 --dp 8 --enable-dp-attention")
    fault = diagnosis(SETTINGS.replace("8192", "2048"), traceback(OOM))
    changes = next_changes(Failure(fault, command, Settings(), History()))
    assert [change.value for change in changes] == [8 * 128, 8 * 1024, 0.85]


@pytest.mark.parametrize(
    "line",
    [
        "sglang serve m --admin-api-key hidden --ssl-keyfile-password=hidden",
        """sglang serve m --watermark-config '{"key": "hidden"}'""",
        "bash -c 'sglang serve m --admin-api hidden'",
        "./start.sh --admin-api-key hidden --ssl-keyfile-password hidden",
    ],
)
def test_no_key_in_the_command_is_shown(line):
    adapter, command = recognise(argv := shlex.split(line), {})
    assert "hidden" not in redact(" ".join(argv), adapter.secrets(command, {}))


def test_a_logged_request_loses_its_token_ids():
    assert "7" not in without_prompts("Receive: obj=Input(text=None, input_ids=[7, 7], rid=1)")


@pytest.mark.parametrize(
    ("fields", "is_resumed"),
    [
        ({"repetition_penalty": 1.0}, True),
        ({"repetition_penalty": 1.1}, False),
        ({"n": 2}, False),
        ({"input_ids": [1]}, False),
    ],
)
def test_strict_resumes_only_a_chat_that_can_go_on_unchanged(fields, is_resumed):
    assert (rules_for(CHAT, fields, SglangServer()).obstacle is None) is is_resumed


def test_a_failed_library_is_switched_off_first():
    frame = "sglang/srt/layers/attention/flashinfer_backend.py"
    fault = diagnosis(SETTINGS, traceback("RuntimeError: Ninja build failed.", frame))
    failure = Failure(fault, command_of("--tp 2"), Settings(), History())
    assert next_changes(failure) == (Change("triton_attention"),)


@pytest.mark.parametrize("kind", FaultKind)
def test_the_advice_names_no_flag_that_only_vllm_has(kind):
    advice = command_of("--tp 2").advise(plain_diagnosis(kind, Phase.SERVING, "cause")).advice
    assert not re.search("(?i)vllm(?!-supervisor)|enforce-eager|max-model-len", " ".join(advice))


@pytest.mark.parametrize(
    ("line", "flags", "reason"),
    [
        ("", {"proxy": "on"}, "--dry-run"),
        ("--disaggregation-mode prefill", {"proxy": "on"}, "--disaggregation-mode"),
        ("--tp 2", {"proxy": "on", "standby": "asleep"}, "cannot put SGLang to sleep"),
        ("--nccl-port 5", {"proxy": "on", "standby": "awake"}, "--nccl-port"),
        ("--nnodes 2", {"group-secret": "sixteen or more characters"}, "--dist-init-addr"),
    ],
)
def test_what_cannot_work_is_refused_by_name(line, flags, reason, tmp_path):
    argv = ("env", "sglang", "serve", "m", *line.split())
    with pytest.raises(UsageError, match=reason):
        prepare(Invocation({**flags, "state-dir": str(tmp_path)}, argv, {"PATH": "/usr/bin"}))


def test_a_command_that_may_have_a_recipe_is_never_rewritten(tmp_path):
    flags = {"state-dir": str(tmp_path), "spare": "on"}
    spec = prepare(Invocation(flags, ("env", "sglang", "serve", "m"), {"PATH": "/usr/bin"}))
    fault = replace(plain_diagnosis(FaultKind.GRAPH_CAPTURE, Phase.STARTUP, ""), curable=True)
    assert next_changes(Failure(fault, spec.command, Settings(), History())) == ()
    assert [("none for SGLang" in w, "recipe" in w) for w in spec.warnings] == [(1, 0), (0, 1)]


@pytest.mark.parametrize(
    ("lines", "kind", "cause", "explanation"),
    [
        ([READY, traceback(OOM), SIGQUIT, SHELL], "gpu_oom", OOM, ""),
        ([READY, traceback("KeyError: 1"), SIGQUIT, SHELL], "engine_crash", "KeyError: 1", ""),
        (
            [SETTINGS, f"{AT}] Scheduler or DataParallelController 7 terminated with -9"],
            "engine_crash",
            "terminated with -9",
            "killed from outside",
        ),
        ([READY, SIGQUIT, SHELL], "engine_crash", "SIGQUIT", "137 does not mean"),
        (
            [READY, f"{AT}] Subprocess scheduler_0 (pid=7) crashed with exit code -9.", SIGQUIT],
            "engine_crash",
            "exit code -9",
            "killed from outside",
        ),
        (
            [READY, f"{AT} TP0] Scheduler watchdog timeout (self.watchdog_timeout=9)", SIGQUIT],
            "engine_hang",
            "watchdog timeout",
            "",
        ),
        (
            [READY, f"{AT}] Receive: obj=Input(rid='a', note='{OOM}')", SIGQUIT],
            "engine_crash",
            "SIGQUIT",
            "",
        ),
        (
            [SETTINGS, f"{AT} TP0] Ignore import error when loading a: ImportError: b", READY],
            "none",
            "",
            "",
        ),
    ],
)
def test_the_cause_is_told_from_its_echoes(lines, kind, cause, explanation):
    found = diagnosis(*lines)
    assert found.kind == kind
    assert cause in (found.root_cause or "")
    assert explanation in found.explanation


def test_only_work_counts_as_progress():
    def counters(tokens, other):
        names = ("scheduler_iterations_total", "num_queue_reqs", "generation_tokens_total")
        page = f'sglang:realtime_tokens_total{{mode="decode"}} {tokens}\n'
        return parse_metrics(page + "".join(f"sglang:{n} {other}\n" for n in names)).engines[""]

    assert counters(1, 1).counters == counters(1, 2).counters != counters(2, 1).counters
