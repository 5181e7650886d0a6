"""The daemon's wiring hides every secret setting, and survives an error in an adapter."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.state import InstanceState
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import step
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.daemon.proxy import Proxy
from vllm_supervisor.daemon.spec import prepare
from vllm_supervisor.engines.vllm.api import VllmProxySupport
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase, Reason
from vllm_supervisor.model.records import Symptom, plain_diagnosis
from vllm_supervisor.model.settings import DEFINITIONS


def spec_with(folder, flags):
    return prepare(
        Invocation({"state-dir": str(folder), **flags}, ("env", "vllm", "serve", "m"), {})
    )


def test_every_setting_that_is_marked_as_secret_is_hidden(tmp_path, monkeypatch):
    definition = replace(DEFINITIONS["termination_log"], is_secret=True)
    monkeypatch.setitem(DEFINITIONS, "termination_log", definition)
    flags = {"termination-log": "/very/secret", "webhook": "http://localhost/also-secret"}
    assert spec_with(tmp_path, flags).secrets == set(flags.values())


@pytest.mark.parametrize("broken", [(InstanceState, "is_safest_for"), (VllmProxySupport, "api")])
async def test_requests_reach_a_new_engine_despite_an_error_in_the_adapter(
    broken, tmp_path, monkeypatch
):
    spec = spec_with(tmp_path, {"proxy": "on"})
    service = step.begin(spec.settings, spec.command, History(), 0).service
    watch = SimpleNamespace(observations=SimpleNamespace(architecture=None))
    proxy = Proxy(spec, service, lambda slot: SimpleNamespace(watch=watch), lambda event: None)
    await proxy._context.link.upstream.session.close()  # This test sends no request.
    monkeypatch.setattr(*broken, lambda *_: 1 / 0)
    for event in (
        events.Ready(1),
        events.Faulted(1, Symptom(Reason.EXITED, "it exited")),
        events.Diagnosed(1, plain_diagnosis(FaultKind.DEVICE_FAULT, Phase.SERVING, "cause")),
        events.Terminated(1),
        events.Ready(2),
    ):
        service, slot, _, transition = step.step(service, event, 1)[0]
        proxy.follow(service, slot, transition)
        assert proxy.dispatcher.is_open is isinstance(event, events.Ready)
