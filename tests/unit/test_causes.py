"""Which of a log's errors is the cause, and which are none at all."""

import json
from itertools import chain

import pytest

from tests.unit.logs import API, CORE, CUDA, WORKER, diagnose, read, record, statistics, traceback
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Symptom

OOM = "torch.OutOfMemoryError: CUDA out of memory."
DEAD = traceback("vllm.v1.engine.exceptions.EngineDeadError: See stack trace", process=API)
TIMEOUT = traceback("TimeoutError: RPC call to execute_model timed out.")
PEER_LEFT = traceback(
    "RuntimeError: [gloo/pair.cc:1] Connection closed by peer", process="Worker pid=8"
)
CAUSED = record("\nThe above exception was the direct cause of the following exception:\n")
BANNER = record("vLLM API server version 0.17.1", API, "INFO")
READY = "INFO:     Application startup complete."
STREAM_BEGAN = 'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 200 OK'
WAITING = record("No available shared memory broadcast block found in 60 seconds.", level="INFO")
BUSY, STILL = statistics(9.5), statistics(0.0)
FATAL = record("EngineCore encountered a fatal error.")
DIED = record("Worker proc VllmWorker-0 died unexpectedly (exit code: -9)")
CAUGHT = traceback("ImportError: optional", process=WORKER, source="rocm.py:1")
IN_WORKER = traceback(CUDA, process=WORKER)


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([traceback(OOM, process=WORKER), TIMEOUT, DEAD], OOM),
        ([TIMEOUT, traceback(OOM, process=WORKER)], OOM),
        ([traceback("KeyError: 1"), traceback(OOM, process=WORKER)], OOM),
        ([TIMEOUT, traceback("KeyError: 1")], "TimeoutError"),
        ([PEER_LEFT, traceback("KeyError: 1", process=WORKER)], "KeyError: 1"),
        (
            [traceback("KeyError: 1", process=WORKER), traceback(CUDA, process="Worker pid=8")],
            "Key",
        ),
        ([traceback("KeyError: 1"), CAUSED, traceback("RuntimeError: oops")], "KeyError: 1"),
        (
            [
                traceback("KeyError: 'x'"),
                CAUSED,
                traceback("ValueError: Unknown quantization method"),
            ],
            "Value",
        ),
        ([IN_WORKER, "NVRM: Xid (PCI:0:1:0): 48, double bit ECC error"], "NVRM: Xid"),
        ([f"I get {CUDA[24:]}, please help", IN_WORKER], CUDA),
        ([record(f"{OOM[24:]}\nTraceback (most recent call last):")], OOM[24:]),
        ([f"my-collector 17| {CUDA}"], CUDA),
        ([DEAD], "vllm.v1.engine.exceptions.EngineDeadError"),
        ([f"I thought it was {OOM[24:]}", FATAL, traceback("KeyError: 1")], "KeyError: 1"),
        ([CAUGHT, IN_WORKER], CUDA),
        ([CAUGHT, DIED], "Worker proc"),
        ([READY, DIED, FATAL, traceback("KeyError: 'a request'")], "Worker proc"),
        ([READY, FATAL, traceback("KeyError: 1"), DIED], "KeyError: 1"),
        ([READY, DIED, BUSY, BUSY.replace("Engine 000", "Engine 001"), FATAL, DEAD], "Worker proc"),
        ([READY, DIED, FATAL, DEAD, "KeyboardInterrupt"], "Worker proc"),
        # What the engine outlived, and what it did not.
        ([READY, traceback(OOM, process=WORKER), BUSY, BUSY, IN_WORKER], CUDA),
        ([READY, IN_WORKER, STREAM_BEGAN, BUSY, STILL, TIMEOUT], CUDA),
        (
            [BANNER, traceback("ImportError: x"), record("init engine (", level="INFO"), IN_WORKER],
            CUDA,
        ),
        ([READY, STILL, STILL, STILL], "Engine 000"),
        ([READY, STILL, WAITING], "Engine 000"),
        ([record("KeyError('a')", source="engine.py:1")], "KeyError('a')"),
        ([WAITING, WAITING, WAITING], "No available shared memory"),
    ],
)
def test_the_first_real_cause(parts, cause):
    assert diagnose(*parts).root_cause.startswith(cause)


def test_interleaved_tracebacks_keep_their_own_frames():
    loading = traceback("KeyError: 'a'", "vllm/m.py:load_weights", process=WORKER).split("\n")
    other = traceback("KeyError: 'b'", process="Worker_TP0 pid=8").split("\n")
    found = diagnose(*chain.from_iterable(zip(loading, other, strict=True)))
    assert (found.kind, found.line, found.phase) == ("weight_mismatch", 7, "startup")


@pytest.mark.parametrize(
    "parts",
    [
        [traceback(OOM, level="WARNING")],
        [READY, traceback(OOM, process=API)],
        [record("Error in chat completion stream generator.", API), traceback(OOM, process=API)],
        [
            '  File "/lib/starlette/routing.py", line 1, in app',
            f"ValueError: x\n{CUDA[24:]}",
            BUSY,
            BUSY,
        ],
        [
            "Exception ignored in: <function f>",
            "Traceback (most recent call last):",
            "ImportError: x",
        ],
        [record(f"Error with model message='The model `({CORE}) {CUDA}`', code=404)", API)],
        [record(f"Received request x\n{IN_WORKER}", API, "INFO", "request_logger.py:1")],
        [record(f"A note\r{CUDA}", API, "INFO")],
        ['  File "/lib/a.py", line 1, in f', '    raise RuntimeError("CUDA error: out of memory")'],
        [READY, "INFO:     Shutting down", DEAD],
        [READY, CAUGHT, STREAM_BEGAN],
        [
            READY,
            traceback("KeyError: 1", process=WORKER),
            record("Invocation of add method failed"),
        ],
        ["W0102 03:04:05.600000 7 torch/_inductor/codecache.py:1] EOFError: Ran out of input"],
        [BANNER, traceback("KeyError: 1"), CAUSED, traceback("KeyboardInterrupt: terminated")],
        [WAITING, WAITING, WAITING, record("torch.compile took 200 s", level="INFO")],
        [READY, *(statistics(0.0, cache=used) for used in (1.0, 2.0, 3.0, 4.0))],
        [READY, *[statistics(0.0, running=0)] * 5],
    ],
)
def test_harmless(parts):
    assert diagnose(*parts).kind == "none"


@pytest.mark.parametrize(
    ("parts", "symptom", "kind"),
    [
        ([], Symptom(Reason.HUNG, "no progress"), "engine_hang"),
        ([IN_WORKER], Symptom(Reason.HUNG, "no progress"), "device_fault"),
        (
            [READY, "INFO:     Shutting down", IN_WORKER],
            Symptom(Reason.EXITED, "0"),
            "device_fault",
        ),
        ([], Symptom(Reason.EXITED, "signal 9"), "engine_crash"),
        ([], Symptom(Reason.EXITED, "signal 9", oom_killed=True), "host_memory"),
        (
            [record("Worker proc VllmWorker-0 died unexpectedly (exit code: -9)"), DEAD],
            Symptom(Reason.UNHEALTHY, "503", oom_killed=True),
            "host_memory",
        ),
        ([IN_WORKER], Symptom(Reason.EXITED, "status 0", oom_killed=True), "device_fault"),
    ],
)
def test_the_symptom_counts_too(parts, symptom, kind):
    assert diagnose(*parts, symptom=symptom).kind == kind


def test_an_error_that_a_stalled_start_lived_through_is_no_reason_to_give_up():
    stalled = Symptom(Reason.STARTUP_STALLED, "no output")
    assert not diagnose(traceback("ImportError: x")).curable
    assert diagnose(traceback("ImportError: x"), symptom=stalled).curable


@pytest.mark.parametrize(
    ("error", "frame"),
    [
        ("HfHubHTTPError: Server error '503 Service Unavailable'", "huggingface_hub/utils.py:get"),
        ("OSError: Consistency check failed", "huggingface_hub/file_download.py:http_get"),
        ("_pickle.UnpicklingError: invalid load key", "torch/_inductor/codecache.py:load"),
        (
            "ImportError: /.triton/cache/a.so: cannot open shared object",
            "triton/runtime/build.py:f",
        ),
        ("RuntimeError: Error 802: system not yet initialized", "torch/cuda/a.py:f"),
        ("torch.distributed.DistNetworkError: Cannot assign requested address", "a.py:f"),
        (
            f"{OOM} GPU 0 has a total capacity of 80.00 GiB. Of the allocated memory 6.10 GiB",
            "vllm/linear.py:create_weights",
        ),
    ],
)
def test_what_may_pass_by_itself_is_curable(error, frame):
    found = diagnose(traceback(error, frame))
    assert (found.kind != "engine_crash", found.curable) == (True, True)


def test_an_exception_that_was_caught_and_logged_is_no_reason_to_give_up():
    assert diagnose(CAUGHT).curable


def test_several_launches():
    reader = read("\n".join([BANNER, traceback(OOM), BANNER, READY, BANNER, IN_WORKER]).encode())
    assert reader.diagnose().kind == "device_fault"
    assert [(failure.kind, failure.line) for failure in reader.failures] == [("gpu_oom", 5)]


def test_a_supervisors_events_show_a_hang_that_the_engines_log_does_not():
    events = [("launched", ""), ("ready", ""), ("hung", "no progress"), ("restart", CUDA)]
    lines = (json.dumps({"logger": "vllm-supervisor", "event": e, "detail": d}) for e, d in events)
    found = diagnose(*lines)
    assert (found.kind, found.phase, found.line) == ("engine_hang", "serving", 3)


def test_a_drill_in_a_saved_log_gets_no_advice():
    events = [("ready", ""), ("drill_begun", "injecting a crash"), ("exited", "signal 9")]
    lines = (json.dumps({"logger": "vllm-supervisor", "event": e, "detail": d}) for e, d in events)
    found = diagnose(*lines)
    assert (found.facts["drill"], found.advice) == ("crash", ())


@pytest.mark.parametrize(("finished", "is_advised"), [("", True), (READY, False)])
def test_a_fault_in_full_capture_points_to_piecewise_graphs(finished, is_advised):
    bars = (
        "\rCapturing CUDA graphs (mixed prefill-decode, PIECEWISE): 100%|#| 9/9\n"
        "\rCapturing CUDA graphs (decode, FULL):   0%| | 0/9"
    )
    found = diagnose(bars, finished, IN_WORKER)
    assert ("PIECEWISE" in found.advice[0]) is is_advised
    assert found.phase == ("startup" if is_advised else "serving")


def test_a_long_message_keeps_its_point_and_loses_its_secrets():
    error = f"RuntimeError: https://me:pw@host {'x' * 600} CUDA out of memory {'y' * 600}"
    cause = diagnose(traceback(error)).root_cause
    assert (len(cause), "CUDA out of memory" in cause, "me:pw" in cause) == (500, True, False)
