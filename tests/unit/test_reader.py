"""What the log says, and what it must not be taken to say."""

import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_supervisor.diagnosis.reader import LogReader
from vllm_supervisor.vocabulary import Reason, Symptom

EXITED = Symptom(Reason.EXITED, "it exited")
CUDA = "torch.AcceleratorError: CUDA error: an illegal instruction was encountered"
WORKER = "(Worker_TP1 pid=7) ERROR 01-02 03:04:05 [multiproc_executor.py:9] "
CORE = "(EngineCore pid=6) ERROR 01-02 03:04:05 [core.py:9] "
API = "(APIServer pid=5) ERROR 01-02 03:04:05 [serving.py:9] "
CASCADE = f"""\
\rCapturing CUDA graphs (decode, FULL):  3%|é| 1/35\r
{WORKER}WorkerProc hit an exception.\r
{WORKER}{CUDA}
{CORE}RuntimeError: Worker failed with error 'CUDA error: an illegal instruction'
{API}vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.
""".encode()


def read(text, serving=True):
    reader = LogReader()
    if serving:
        reader.mark_serving()
    reader.feed("stdout", text.encode() + b"\n")
    return reader


@pytest.mark.parametrize(
    "line",
    [
        WORKER + CUDA,
        f"\x1b[1;36m(EngineCore_DP0 pid=6)\x1b[0;0m {CUDA}",
        json.dumps({"levelname": "ERROR", "processName": "Worker", "message": f"Oops\n{CUDA}"}),
        "[rank0]: RuntimeError: HIP error: unspecified launch failure",
        CORE + "RuntimeError: CUDA error: device-side assert triggered",
        CORE + "RuntimeError: Triton Error [CUDA]: misaligned address",
        CORE + "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling cublasGemmEx",
        "  what():  CUDA error: an illegal memory access was encountered",
        "[rank1]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:1] [PG 1 Rank 1] Process group watchdog "
        "thread terminated with exception: CUDA error: unknown error",
        "Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x2. Reason: Unknown.",
    ],
)
def test_device_faults(line):
    reader = read(line)
    assert reader.alarmed
    assert reader.diagnose(EXITED).kind == "device_fault"


@pytest.mark.parametrize(
    "line",
    [
        f"{API}Error with model error=ErrorInfo(message='The model `{CUDA}` does not exist.')",
        f"{API}Error with model x\r{CUDA}",
        API + CUDA,
        CORE.replace("ERROR", "WARNING") + CUDA,
        CORE + f"Dumping input data: stop=['{CUDA}']",
        CORE + "RuntimeError: CUDA error: out of memory",
        CORE + "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    ],
)
def test_lookalikes(line):
    reader = read(line)
    assert not reader.alarmed
    assert reader.diagnose(EXITED).kind == "engine_crash"


def test_a_workers_exception_beats_wrappers_and_a_requests_traceback():
    lines = [API + "ValueError: bad request", WORKER + "KeyError: 7", API + "EngineDeadError: x"]
    diagnosis = read("\n".join(lines)).diagnose(EXITED)
    assert (diagnosis.root_cause, diagnosis.line) == ("KeyError: 7", 2)
    assert read(lines[0]).diagnose(EXITED).root_cause == "it exited"


def test_what_the_engine_outlived_is_no_evidence():
    reader = read(WORKER + CUDA)
    bookmark = reader.position
    reader.feed("stdout", f"{WORKER}KeyError: 7\n".encode())
    reader.forget_before(bookmark)
    assert reader.diagnose(EXITED).root_cause == "KeyError: 7"


def test_a_hang_after_a_device_fault_is_the_device_fault():
    hung = Symptom(Reason.HUNG, "no progress")
    assert read(WORKER + CUDA).diagnose(hung).kind == "device_fault"
    assert read("all is well").diagnose(hung).kind == "engine_hang"


def test_a_repeated_line_is_not_new():
    def new_lines(*lines):
        return read("\n".join(lines), serving=False).novelty.count

    assert new_lines(*(f"2026-01-02 03:04:0{n},5 waited {n}.5 seconds" for n in range(9))) == 1
    assert new_lines(*(f"shards: 3% | 1/35 [00:0{n}<?, {n}.1s/it]" for n in range(9))) == 1
    assert new_lines(*(f"shards: 3% | {n}/35" for n in range(9))) == 9


@given(st.lists(st.integers(0, len(CASCADE))))
def test_chunk_boundaries_change_nothing(cuts):
    reader = LogReader()
    edges = [0, *sorted(cuts), len(CASCADE)]
    for start, end in pairwise(edges):
        reader.feed("stderr", CASCADE[start:end])
    diagnosis = reader.diagnose(EXITED)
    assert (diagnosis.root_cause, diagnosis.line) == (CUDA, 3)
    assert reader.startup_phase == "capturing_graphs"


@given(st.lists(st.binary() | st.sampled_from([b"{", b"\n", b"{}", b"Error: " * 200, CASCADE])))
def test_no_bytes_break_the_reader(chunks):
    reader = LogReader()
    for chunk in chunks:
        reader.feed("stdout", chunk)
    assert 0 < len(reader.diagnose(EXITED).root_cause) <= 500
