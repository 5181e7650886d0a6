"""The rules of a reload, in the cases that the simulation does not reach."""

import pytest

from tests.unit.machine import EXITED, diagnosis
from tests.unit.test_service import Pair
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.events import Launch
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service.events import PauseOver, ReloadAsked, RoomChecked
from vllm_supervisor.core.setup import Setup
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.model.faults import FaultKind


def reload(pair, **more):
    command = recognise(["vllm", "serve", "new"], {})[1]
    return pair.send(ReloadAsked(Setup(pair.service.settings, command, History(), 2), **more))


def test_a_reload_ends_if_the_idle_engine_cannot_be_killed():
    pair = Pair()
    reload(pair)
    assert Launch not in pair.send(events.Terminated(2, ("VLLM::Worker",)))
    service = pair.service
    assert (service.reload, service.setup.revision, service.primary.launch) == (None, 1, 1)
    assert "reload_failed" in pair.reasons


@pytest.mark.parametrize(("kind", "pauses"), [(FaultKind.HARDWARE_FAULT, True), (None, False)])
def test_a_reload_is_not_tried_on_the_devices_of_a_standby_that_was_given_up(kind, pauses):
    pair = Pair()
    pair.fail(1, kind, xid=79) if kind else pair.fail(2)
    reload(pair, has_room=True)
    assert (pair.service.active is None) == pauses


def test_the_standby_is_renewed_with_the_new_setup():
    pair = Pair()
    reload(pair)
    pair.send(events.Terminated(2), events.Ready(3), events.Terminated(1), RoomChecked(None))
    assert [engine.command.argv[2] for engine in pair.service.engines] == ["new", "new"]
    assert pair.service.active.launch == 3


def test_after_a_rollback_a_failed_start_of_the_standby_adds_no_step():
    pair = Pair()
    reload(pair)
    pair.send(events.Terminated(2))
    pair.fail(3, FaultKind.INVALID_CONFIG)
    pair.send(RoomChecked(None))
    pair.fail(4, FaultKind.DEVICE_FAULT)
    assert (pair.service.primary.launch, pair.service.history.rungs) == (1, ())


def test_an_engine_with_the_old_setup_takes_no_requests_even_as_the_last_one():
    pair = Pair()
    pair.send(events.PauseAsked())
    reload(pair)
    hang = events.Diagnosed(1, diagnosis(FaultKind.ENGINE_HANG))
    pair.send(events.Terminated(2), events.Faulted(1, EXITED), hang, events.Ready(3))
    pair.fail(3)
    pair.send(events.Ready(1))
    assert pair.service.active is None


def test_a_failed_reload_is_rolled_back_even_in_a_pause():
    pair = Pair("asleep")
    pair.send(events.PauseAsked())
    reload(pair)
    pair.send(events.Terminated(1), events.Terminated(2))
    assert Launch in pair.fail(3, FaultKind.INVALID_CONFIG)
    assert (pair.service.primary.revision, pair.service.primary.role.sleeps) == (1, False)


def test_the_deadline_of_an_earlier_pause_does_not_end_a_later_one():
    pair = Pair()
    pair.send(events.PauseAsked(10), events.PauseAsked(20))
    with pytest.raises(AssertionError, match="IGNORED"):
        pair.send(PauseOver(10))
    pair.send(PauseOver(20))
    assert not any(engine.paused for engine in pair.service.engines)


@pytest.mark.parametrize(
    ("words", "is_same"),
    [
        ("m --dtype half --max-num-seqs 8 --enforce-eager --api-key k", True),
        ("m --dtype=half --tensor-parallel-size 2", True),
        ("other --dtype half", False),
        ("m --dty bfloat16", False),
        ("m --dtype half -q awq", False),
        ("m --dtype half --tool_call_parser hermes", False),
        ("m --dtype half --hf-overrides.rope_theta 1", False),
    ],
)
def test_only_flags_that_change_the_answers_make_another_model(words, is_same):
    def identity(text):
        adapter, command = recognise(["vllm", "serve", *text.split()], {})
        return adapter.model_identity(command)

    assert (identity(words) == identity("m --dtype half")) is is_same
