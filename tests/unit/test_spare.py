"""What a spare is blamed for, and which variables reach a forked child too late."""

import pytest

from vllm_supervisor.core.spare import may_have_caused, stall_timeout
from vllm_supervisor.diagnosis.explain import plain
from vllm_supervisor.spare.inputs import Inputs
from vllm_supervisor.vocabulary import Kind, Phase


@pytest.mark.parametrize(
    ("failure", "before", "is_blamed"),
    [
        (Kind.DEVICE_FAULT, Kind.ENGINE_CRASH, True),
        (Kind.DEVICE_FAULT, Kind.DEVICE_FAULT, False),
        (Kind.ENGINE_CRASH, Kind.ENGINE_CRASH, True),
        (Kind.PORT_IN_USE, Kind.ENGINE_CRASH, False),
        (Kind.HARDWARE_FAULT, Kind.ENGINE_CRASH, False),
    ],
)
def test_blame(failure, before, is_blamed):
    found = (plain(kind, Phase.STARTUP, "the same words", None) for kind in (failure, before))
    assert may_have_caused(*found) is is_blamed


@pytest.mark.parametrize(("usual_start", "expected"), [(5, 60), (200, 200), (900, 600)])
def test_a_launch_from_the_spare_may_stall_for_as_long_as_a_cold_start_takes(usual_start, expected):
    assert stall_timeout(600, usual_start) == expected


def test_variables_that_native_code_has_read_are_too_late():
    late = {"LD_PRELOAD": "/no/libtcmalloc.so", "CUDA_VISIBLE_DEVICES": "1", "PYTHONPATH": None}
    assert Inputs(script=None).missed(late | {"LOCAL_RANK": "1"}) == set(late)
