"""Who is in a group, what its nodes accept from each other, and which node is blamed."""

import json
import shlex
from dataclasses import replace

import pytest

from tests.unit import logs
from tests.unit.machine import diagnosis
from vllm_supervisor.core.command import Change
from vllm_supervisor.core.group.blame import NodeFinding, first_cause, with_node_name
from vllm_supervisor.core.group.messages import Finding, Report, Sender
from vllm_supervisor.core.group.replays import Admission, ReplayGuard
from vllm_supervisor.daemon.group import group_of
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.daemon.spec import prepare
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.group import wire
from vllm_supervisor.health.core.hang import HangDetector
from vllm_supervisor.logs.relevance import relevance_of
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Relevance
from vllm_supervisor.model.names import Reason, State
from vllm_supervisor.model.records import Symptom

SECRET = "sixteen or more characters"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
SENDER = Sender(1, "run", "host", {})


@pytest.fixture
def spec_of(rig):
    def spec(line, **settings):
        flags = {"group-secret": SECRET} | {k.replace("_", "-"): v for k, v in settings.items()}
        argv = shlex.split(line if line.startswith("sh") else f"vllm serve {line}")
        return prepare(Invocation(flags, tuple(argv), rig.environ))

    return spec


@pytest.mark.parametrize(
    ("line", "rank", "size", "address"),
    [
        ("m --nnodes 2", 0, 2, "127.0.0.1:30501"),
        ("m -n 4 -r 3 --master-addr a --master-port 5 --headless", 3, 4, "a:1005"),
        ("m -n 2 -r 1 -dp 4 -dpl 2 --master-addr fd00::1 --headless", 1, 2, "[fd00::1]:30501"),
        ("m -dp 8 -dpl 2 -dpr 4 -dpa b --headless", 2, 4, "b:30550"),
        ("m --data_parallel_size=3 --data_parallel_rank=2 -dpp 7", 2, 3, "127.0.0.1:1007"),
    ],
)
def test_the_flags_say_who_is_in_the_group(spec_of, line, rank, size, address):
    node = spec_of(line).membership
    assert (node.rank, node.size, str(node.leader_address(None))) == (rank, size, address)


@pytest.mark.parametrize(
    ("line", "settings", "why"),
    [
        ("m -n 2", {"standby": "awake", "proxy": "on"}, "cannot run a second engine"),
        ("m -n 2", {"observe_only": "on"}, "observe-only"),
        ("m -n 2", {"group_secret": "short"}, "16 or more"),
        ("m -n 2", {"group_port": "8000"}, "port 8000 is needed"),
        ("m -n 2 --master-port 65000", {}, "port 66000"),
        ("m -n 65", {}, "2 to 64"),
        ("m -n 2 -r 2 --headless", {}, "no rank 2"),
        ("m -n 2 --headless", {}, "first node is headless"),
        ("m -dp 4 -dpl 0", {}, "do not show the number"),
        ("m -dp 4 -dpl 3", {}, "do not show the number"),
        ("m -dp 2 -dpn 1", {"proxy": "on"}, "only the first node"),
        ("sh -c 'vllm serve m --nnodes 2'", {}, "not recognisably vLLM"),
    ],
)
def test_what_a_group_cannot_do_is_refused(spec_of, line, settings, why):
    with pytest.raises(UsageError, match=why):
        spec_of(line, **settings)


@pytest.mark.parametrize("line", ["m", "m -tp 16 --distributed-executor-backend ray"])
def test_a_secret_without_other_launches_has_no_effect(spec_of, line):
    assert spec_of(line).membership is None
    assert any("group-secret has no effect" in warning for warning in spec_of(line).warnings)


@pytest.mark.parametrize(
    ("line", "differences"),
    [
        ("/mnt/m/ -tp=2 --dtype auto --max-model-len 4K --served-model-name x", []),
        ("/models/n -tp 2 --max-model-len 4096", ["the model"]),
        ("/models/m -tp 2 -q fp8", ["--max-model-len", "--quantization"]),
    ],
)
def test_only_arguments_that_must_agree_are_compared(spec_of, line, differences):
    first = group_of(spec_of("/models/m --tensor-parallel-size 2 --max-model-len 4096 -n 2")).me
    second = group_of(spec_of(f"{line} -n 2 -r 1 --headless")).me
    assert [n for n, digest in first.digests.items() if second.digests[n] != digest] == differences


@pytest.mark.parametrize(
    "change",
    [
        Change("--trust-remote-code"),
        Change("eager", "--trust-remote-code"),
        Change("fresh_compile_cache", "/etc"),
        Change("fresh_compile_cache", -1),
        Change("site_rule", "unknown@00000000"),
        Change("smaller_batch", -5),
    ],
)
def test_a_step_that_a_peer_may_not_send_is_not_accepted(change):
    assert recognise(["vllm", "serve", "m"], {})[1].from_peer(change, ()) is None


def test_the_folder_of_a_fresh_cache_stays_on_its_node():
    first, second = (
        recognise(["vllm", "serve", "m"], {"VLLM_CACHE_ROOT": r})[1] for r in ("/a", "/b")
    )
    sent = first.for_peer(Change("fresh_compile_cache", first.fresh_cache))
    assert isinstance(sent.value, int)
    assert second.from_peer(sent, ()).value.startswith("/b/fresh-")


@pytest.mark.parametrize(("version", "is_set"), [("0.16.0", False), ("0.17.0", True)])
def test_under_ray_the_variables_of_a_step_are_passed_on(version, is_set):
    name, argv = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", ["vllm", "serve", "m", "-dpb", "ray"]
    command = recognise(argv, {name: "MINE"})[1].at_version(version)
    copied = command.with_change(Change("fresh_compile_cache", "/new")).environ.get(name, "")
    assert copied.startswith("MINE,TRITON_CACHE_DIR,") == is_set


def test_a_report_counts_once_and_only_with_a_recent_ticket_of_this_leader():
    guard, other = ReplayGuard("leader", 2), replace(SENDER, run="other")
    ticket = guard.ticket(10)
    assert [
        guard.admit(SENDER, 1, None, 10),
        guard.admit(SENDER, 2, ReplayGuard("earlier", 2).ticket(10), 10),
        guard.admit(SENDER, 4, ticket, 11),
        guard.admit(SENDER, 4, ticket, 11),
        guard.admit(SENDER, 3, ticket, 11),
        guard.admit(other, 1, ticket, 12),
        guard.admit(replace(other, rank=2), 1, ticket, 12),
        guard.admit(other, 2, guard.ticket(14), 14.5),
        guard.admit(SENDER, 4, ticket, 20),
    ] == [
        *[Admission.NEEDS_TICKET] * 2,
        Admission.TAKEN,
        *[Admission.REPLAYED] * 2,
        *[Admission.NO_PLACE] * 2,
        Admission.TAKEN,
        Admission.NEEDS_TICKET,
    ]


def test_while_the_engine_serves_a_silent_node_keeps_its_rank_against_another_host():
    guard, twin = ReplayGuard("leader", 2), replace(SENDER, run="twin", host="elsewhere")
    guard.admit(SENDER, 1, guard.ticket(0), 0)
    assert guard.admit(twin, 1, guard.ticket(9), 9, is_serving=True) is Admission.NO_PLACE
    assert guard.admit(twin, 2, guard.ticket(9), 9, is_serving=False) is Admission.TAKEN


@pytest.mark.parametrize("sign", [None, "compiler", "queue", "long gaps"])
def test_after_the_error_of_a_rank_five_seconds_prove_a_hang_unless_it_may_be_busy(sign):
    detector = HangDetector(60, 600)
    detector.advance(4)
    assert detector.verdict_after_error(0) is None
    detector.clients_waiting = sign == "queue"
    if sign == "compiler":
        detector.note_compiler()
    detector.advance(1)
    assert bool(detector.verdict_after_error(2 if sign == "long gaps" else 0)) == (sign is None)


@pytest.mark.parametrize(
    ("text", "relevance"),
    [
        (logs.traceback(ECC, process=logs.WORKER), "HARDWARE"),
        (logs.traceback(f"RuntimeError: Worker failed with error '{ECC}'"), "CONSEQUENCE"),
        (logs.traceback(logs.CUDA, process=logs.WORKER), "CAUSE"),
        (logs.traceback("KeyError: 1", process=logs.WORKER), "FAILURE"),
        (logs.record("Worker proc VllmWorker-0 died unexpectedly"), "FAILURE"),
        (logs.traceback("TimeoutError: RPC call to execute_model timed out."), "VAGUE"),
        (logs.traceback("RuntimeError: [gloo/pair.cc:1] Connection closed by peer"), "CONSEQUENCE"),
        (logs.traceback("EngineDeadError: See stack trace", process=logs.API), "CONSEQUENCE"),
        ("", "NONE"),
    ],
)
def test_a_node_knows_how_much_its_log_says_of_the_cause(text, relevance):
    reader, symptom = logs.read(text.encode()), Symptom(Reason.NODE_FAILED, "the leader says so")
    found = reader.diagnose(symptom)
    assert relevance_of(found, reader.launch.cause(True), symptom) is Relevance[relevance]


def test_a_message_keeps_its_values_and_cannot_be_changed_or_used_as_a_reply():
    fault = diagnosis(FaultKind.GPU_OOM, cause="né 🙂", whole=1, part=1.0, flag=True, text="1")
    request = wire.Request(
        Report(SENDER, State.STOPPING, finding=Finding(fault, Relevance.CAUSE)), 1
    )
    codec = wire.Codec(wire.Request, SECRET)
    body = json.dumps(codec.encode(request)).encode()
    assert repr(codec.decode(body)[0]) == repr(request)
    for read in (
        lambda: codec.decode(body.replace(b"stopping", b"starting")),
        lambda: codec.decode(body, "the signature of some request"),
        lambda: wire.Codec(wire.Reply, SECRET).decode(body),
        lambda: wire.Codec(wire.Request, SECRET.upper()).decode(body),
    ):
        with pytest.raises(wire.NotSignedError):
            read()


@pytest.mark.parametrize(
    ("relevances", "first_to_fail", "cause"),
    [
        ("CONSEQUENCE CAUSE FAILURE", 2, "node 1 (h): cause 1"),
        ("CAUSE CAUSE HARDWARE", 0, "node 2 (h): cause 2"),
        ("FAILURE FAILURE FAILURE", 1, "node 1 (h): cause 1"),
        ("VAGUE NONE SILENCE", 0, "node 2 (h): cause 2"),
        ("VAGUE CONSEQUENCE NONE", 1, "cause 0"),
    ],
)
def test_the_first_cause_is_chosen_and_not_its_consequences(relevances, first_to_fail, cause):
    findings = [
        NodeFinding(
            rank,
            "h",
            Finding(diagnosis(FaultKind.ENGINE_CRASH, cause=f"cause {rank}"), Relevance[name]),
        )
        for rank, name in enumerate(relevances.split())
    ]
    assert with_node_name(first_cause(findings, first_to_fail).diagnosis).root_cause == cause
