"""What the driver's figures and Xids mean."""

import pytest

from tests.unit.machine import diagnosis
from vllm_supervisor.command.recognise import recognise
from vllm_supervisor.core.devices import GIB, Device, still_held, used_by, with_xids
from vllm_supervisor.vocabulary import Kind

DEVICES = [Device(index, f"GPU-{letter}000") for index, letter in enumerate("abcd")]


@pytest.mark.parametrize(
    ("line", "visible", "indices"),
    [
        ("vllm serve m", None, [0]),
        ("vllm serve m -tp 2", "3, 1,0", [3, 1]),
        ("vllm serve m -pp 2 -dp 2", None, [0, 1, 2, 3]),
        ("vllm serve m", "GPU-c", [2]),
        ("vllm serve m", "", []),
        ("vllm serve m", "MIG-1", []),
        ("./serve.sh", "1,2", [1, 2]),
    ],
)
def test_only_the_engines_own_devices_count(line, visible, indices):
    assert [d.index for d in used_by(recognise(line.split()), visible, DEVICES)] == indices


@pytest.mark.parametrize(("free", "is_held"), [(78, False), (70, True), (80, False), (None, False)])
def test_memory_counts_as_back_within_a_margin(free, is_held):
    before, now = ([Device(0, total=80 * GIB, free=gib and gib * GIB)] for gib in (79, free))
    assert bool(still_held(before, now)) is is_held


@pytest.mark.parametrize(
    ("kind", "xids", "expected"),
    [
        (Kind.DEVICE_FAULT, [13, 79], Kind.HARDWARE_FAULT),
        *((Kind.DEVICE_FAULT, [xid], Kind.DEVICE_FAULT) for xid in (13, 31, 43, 69, 109)),
        (Kind.ENGINE_CRASH, [31], Kind.DEVICE_FAULT),
        (Kind.ENGINE_CRASH, [45], Kind.ENGINE_CRASH),
        (Kind.GPU_OOM, [43], Kind.GPU_OOM),
    ],
)
def test_xids(kind, xids, expected):
    assert with_xids(diagnosis(kind), xids).kind is expected
