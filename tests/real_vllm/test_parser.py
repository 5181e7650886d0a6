"""vLLM's own parser accepts every rung, and reads all the user's other settings as before."""

import json
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.unit.machine import diagnosis
from vllm_supervisor.core.remedy.history import History, Rung, changes_of
from vllm_supervisor.core.remedy.plans import Failure, next_changes
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.adapter import VllmAdapter
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.settings import Settings

LADDER = Settings().ladder
MTP = """'{"method": "mtp", "num_speculative_tokens": 3}'"""
FILES = {
    "nested.yaml": """
        model: org/model
        served-model-name: [a, b]
        api-key: k
        enable-prefix-caching: false
        async-scheduling: true
        compilation-config:
          cudagraph_capture_sizes: [1, 8, 256]
          pass_config: {fuse_norm_quant: true}
        speculative_config: {method: ngram, num_speculative_tokens: 4}
    """,
    "dotted.yml": """
        compilation-config.custom_ops: '["all"]'
        compilation-config.max_cudagraph_capture_size: 256
        spec-method: mtp
        spec-tokens: 2
        max_model_len: 32k
        no-enforce-eager: true
    """,
}
LINES = [
    "",
    "org/model",
    "--model org/model -tp 2 --trust-remote-code",
    "org/model --host 0.0.0.0 --port=8001 --max_model_len 128K --kv-cache-memory=20G -q awq",
    "org/model --enable-auto-tool-choice --tool-call-parser hermes --served-model-name a b",
    f"org/model --speculative-config {MTP} --reasoning-parser qwen3 --api-key k1 k2",
    f"--api-key k1 k2 -sc {MTP} org/model",
    f"--enable-lora --speculative_config={MTP} --async-sched -- org/model",
    "m -sc.method ngram -sc.num_speculative_tokens=5 --per-request-spec-decode-metrics summary",
    "org/model --spec-method eagle3 --spec-model org/draft --spec-tokens 3 --max-num-seqs 16",
    """org/model --compilation-config '{"custom_ops": ["+rms_norm"], "cudagraph_mode": "FULL"}'""",
    """org/model -cc '{"cache_dir": "/lost"}' -cc.pass_config.fuse_allreduce_rms=true""",
    """org/model --compilation-c='{"compile_sizes": [1, 2], "cache_dir": "/a.b"}' -O3""",
    "org/model -cc.custom_ops+=+silu_and_mul,-rms_norm -cc.custom_ops+ all -cc.mode 3 -O 2",
    "org/model -cc.cache_dir=/lost --compilation_config.cudagraph_mode=full_decode_only",
    "org/model -cc.cudagraph_capture_sizes=[1,16,48,96] -cc.max_cudagraph_capture_size=96",
    "org/model --cudagraph-capture-sizes 1 2 4 128 256 --max-cudagraph-capture-size 256",
    "org/model --cudagraph_capture 128 256 --max-num-batched-tokens 8k",
    "org/model -cc.max_cudagraph_capture_size=1k --limit-mm-per-prompt.image 2",
    """org/model --hf-overrides '{"rope_parameters": {"factor": 4.0}}' --no-enforce-eager""",
    "org/model --max-cudagraph-capture-size 8 -O1 --no-async-scheduling --seed -1",
    "org/model -O0 --middleware a.b --middleware c.d -ac.backend=TRITON_ATTN",
    "org/model --enforce-eager --hf-token",
    "--config nested.yaml",
    "org/other --config nested.yaml --port 9 -cc.cudagraph_mode=FULL",
    "org/model --config dotted.yml -cc '{}' --dtype half",
    "org/model --config=nested.yaml",
]
MAY_CHANGE = {
    "smaller_graphs": {"cudagraph_capture_sizes", "max_cudagraph_capture_size"},
    "sync_scheduling": {"async_scheduling"},
    "piecewise_graphs": {"cudagraph_mode"},
    "no_speculation": {"speculative_config", "spec_method", "spec_model", "spec_tokens"}
    | {"per_request_spec_decode_metrics"},
    "eager": {"enforce_eager"},
    "fewer_sequences": {"max_num_seqs"},
    "fewer_batched_tokens": {"max_num_batched_tokens"},
    "lower_utilization": {"gpu_memory_utilization"},
    "shorter_context": {"max_model_len"},
    "no_custom_all_reduce": {"disable_custom_all_reduce", "pass_config"},
}
EVERY_STEP = (*LADDER, tuple(step for step in MAY_CHANGE if step not in sum(LADDER, ())))
FAULT = diagnosis(
    FaultKind.DEVICE_FAULT, max_num_batched_tokens=8192, longest_context_that_fits=4096
)


def every_rung(command):
    history = History()
    yield ()
    settings = Settings(min_model_len=1, ladder=EVERY_STEP)
    while changes := next_changes(Failure(FAULT, command, settings, history)):
        history = History((*history.rungs, Rung(changes, FAULT.kind)))
        yield changes_of(history.rungs)


@pytest.fixture(scope="module")
def answers(vllm_python, tmp_path_factory):
    """vLLM's flags, and for each line its reading of every rung, by the steps taken."""
    folder = tmp_path_factory.mktemp("parser")
    for name, text in FILES.items():
        (folder / name).write_text(text)
    launches = {}
    with pytest.MonkeyPatch.context() as patch, ExitStack() as files:
        patch.chdir(folder)
        for line in LINES:
            command = VllmAdapter().recognise(["vllm", "serve", *shlex.split(line)], {})
            command = command.at_version("0.32.0")
            for changes in every_rung(command):
                argv = files.enter_context(
                    VllmAdapter().with_copied_files(command.with_changes(changes))
                )
                launches[line, tuple(change.step for change in changes)] = argv[2:]
        argv = [vllm_python, Path(__file__).with_name("ask_parser.py"), "answer.json"]
        subprocess.run(argv, input=json.dumps(list(launches.values())), text=True, check=True)
    answer = json.loads((folder / "answer.json").read_text())
    readings = {line: {} for line in LINES}
    for (line, steps), parsed in zip(launches, answer["parsed"], strict=True):
        readings[line][steps] = parsed
    return answer["flags"], readings


def flatten(parsed):
    assert "refused" not in parsed
    inner = {("-cc", key): value for key, value in parsed["compilation_config"].items()}
    return inner | {("", key): v for key, v in parsed.items() if key != "compilation_config"}


@pytest.mark.parametrize("line", LINES)
def test_each_rung_changes_what_its_steps_name_and_nothing_else(answers, line):
    (_, before), *rungs = [(steps, flatten(parsed)) for steps, parsed in answers[1][line].items()]
    taken = 0
    for steps, after in rungs:
        changed = {key[1] for key in before if before[key] != after[key]}
        assert changed <= set().union(*(MAY_CHANGE[step] for step in steps[taken:]))
        assert all(changed & MAY_CHANGE[step] for step in steps[taken:])
        if "smaller_graphs" in steps:
            assert_small_and_consistent(after)
        if "piecewise_graphs" in steps:
            assert after["-cc", "cudagraph_mode"] == "PIECEWISE"
        before, taken = after, len(steps)

    assert (before["", "enforce_eager"], before["", "async_scheduling"]) == (True, False)
    assert not any(before["", key] for key in ("speculative_config", "spec_method", "spec_tokens"))


def assert_small_and_consistent(parsed):
    """The rules that vLLM applies after parsing, on a GPU."""

    def given(key):
        return [value for place in ("", "-cc") if (value := parsed[place, key]) is not None]

    lists, caps = given("cudagraph_capture_sizes"), given("max_cudagraph_capture_size")
    assert max(len(lists), len(caps)) == 1
    (largest,) = {*map(max, lists), *caps}
    assert largest <= 64


def test_we_mistake_no_real_flag_for_another(answers):
    arity = {0: flags.Takes.NOTHING, "+": flags.Takes.MANY}
    found = set()
    for spelling, (synonyms, nargs) in answers[0].items():
        if flag := flags.find(spelling):
            assert flag.name in synonyms
            assert flag.takes is arity.get(nargs, flags.Takes.ONE)
            assert all(flags.find(synonym) is flag for synonym in synonyms)
            found.add(flag)
    ours = {value for value in vars(flags).values() if isinstance(value, flags.Flag)}
    assert ours - found == {flags.CUDA_GRAPH_SIZES, flags.EXTENSIBLE_KV_CACHE}  # Not in 0.32.
