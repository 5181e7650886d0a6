"""Hands each decision to the reports. None of them can affect recovery, not even by failing."""

import asyncio
import os
import platform
import shlex
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial

from vllm_supervisor import __version__
from vllm_supervisor.core.service.turn import Decision
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.nvml import driver_version
from vllm_supervisor.logs.explain import without_secrets
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Diagnosis, Transition, as_drill
from vllm_supervisor.model.text import redact
from vllm_supervisor.report.aftermath import Aftermath
from vllm_supervisor.report.diagnosis import describe
from vllm_supervisor.report.incident import (
    Evidence,
    Incident,
    IncidentOutcome,
    IncidentRecorder,
    LaunchInfo,
)
from vllm_supervisor.report.log import log_transition
from vllm_supervisor.report.notice import Notices, Server
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.report.systemd import Notifier
from vllm_supervisor.report.webhook import Webhook
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util import tasks
from vllm_supervisor.util.tasks import errors_logged

_RECOUNT_EVERY = 0.2
_WEBHOOK_GRACE = 20.0
_WEBHOOK_GRACE_ON_A_STOP = 1.0


class Reporters:
    def __init__(
        self,
        spec: ServiceSpec,
        store: StatusStore,
        state_store: StateStore,
        webhook: Webhook,
        evidence_in: Callable[[int], Evidence],
    ) -> None:
        self._spec = spec
        self._store = store
        self._state_store = state_store
        self._webhook = webhook
        self._systemd = Notifier(store, os.environ)
        self._aftermath = Aftermath()
        self._slot = 0
        """The slot of the engine whose transition is being reported."""
        self._recount: asyncio.Task[None] | None = None
        self._recorder = IncidentRecorder(
            state_store.unfinished,
            spec.secrets,
            self._launch_info,
            lambda: evidence_in(self._slot),
            lambda: store.traffic().outcomes + store.traffic().carried_over,
            self._fit_advice,
        )
        self._notices = Notices(_server_of(spec), state_store.unfinished)
        self.configure(spec)

    def configure(self, spec: ServiceSpec) -> None:
        self._spec, self._webhook.url = spec, spec.settings.webhook
        self._notices.server = server = _server_of(spec)
        self._store.model = server.model
        self._store.port = int(server.port) if server.port.isdecimal() else None

    def start(self) -> None:
        tasks.start("the notices to systemd", self._systemd.beat)
        tasks.start("the webhook", self._webhook.deliver)

    def report(self, decision: Decision) -> None:
        self._store.service, self._slot = decision.service, decision.slot
        with errors_logged("could not store the history"):
            self._state_store.save_history(decision.service.setup)
        if decision.transition:
            self._report_transition(decision.transition)
        with errors_logged("could not add the cure to its incident"):
            if incident := self._aftermath.revised(decision.service.primary, self._store.clock()):
                self._state_store.revise_incident(incident)

    def _report_transition(self, transition: Transition) -> None:
        if fault := transition.diagnosis:
            transition = replace(transition, diagnosis=None)
            with errors_logged("could not report a diagnosis"):  # Its advice may quote a site rule.
                fault = as_drill(fault, transition.drill) if transition.drill else fault
                safe = without_secrets(self._fit_advice(fault), self._spec.secrets)
                transition = replace(transition, diagnosis=safe)
        with errors_logged("could not update the status"):
            self._store.record(transition)
            if last_fault := self._store.last_fault:
                self._store.last_fault = self._fit_advice(last_fault)
        with errors_logged("could not log a decision"):
            log_transition(transition)
        with errors_logged("could not tell systemd"):
            self._systemd.tell()
        if self._keeps_incidents:
            with errors_logged("could not record an incident"):
                self._record(transition)

    @property
    def _keeps_incidents(self) -> bool:
        """The leader keeps a group's incidents. A follower has one only if it waits in vain."""
        remedy = self._store.instance.remedy
        is_alone = remedy is not None and remedy.reason is Reason.NODE_MISSING
        return not self._store.is_follower or is_alone or self._recorder.current is not None

    async def finish(self, code: ExitCode) -> None:
        """Let the last reports reach the disk and the webhook."""
        if (fault := self._store.latest.diagnosis) and code is not ExitCode.OK:
            with errors_logged("could not write the termination log"):
                message = "\n".join([self._store.latest.detail, *describe(asdict(fault))])
                self._state_store.save_termination_message(message)
        await asyncio.gather(self._state_store.flush(), self._state_store.flush_logs())
        await self._webhook.flush(
            _WEBHOOK_GRACE_ON_A_STOP if code is ExitCode.OK else _WEBHOOK_GRACE
        )

    def _record(self, transition: Transition) -> None:
        if (incident := self._recorder.record(transition, self._store.instance.bad_output)) is None:
            return
        self._store.note_incident(incident)
        self._state_store.save_incident(incident)
        self._aftermath.follow(incident, self._store.service.primary)
        if notice := self._notices.of(incident, self._store.ready):
            self._webhook.send(notice)
        if self._recount:
            self._recount.cancel()
        if incident.outcome is IncidentOutcome.RECOVERED and self._store.traffic().carried_over:
            self._recount = tasks.start("the count of requests", partial(self._count, incident))

    async def _count(self, incident: Incident) -> None:
        """A request that is counted as resumed at the recovery can still fail on the new engine."""
        requests = incident.requests
        while self._store.traffic().carried_over:
            await asyncio.sleep(_RECOUNT_EVERY)
            if (now := self._recorder.requests()) != requests:
                requests = now
                self._state_store.revise_incident(self._aftermath.recounted(incident, requests))

    def _fit_advice(self, fault: Diagnosis) -> Diagnosis:
        """Leave out the advice that this launch or the next one follows already."""
        instance, advice = self._store.instance, fault.advice
        with errors_logged("could not compare the advice with the command"):
            for rungs in (instance.running, instance.history.rungs):
                advice = instance.command_with(rungs).advice_left(advice, self._spec.environ)
        return replace(fault, advice=advice)

    def _launch_info(self) -> LaunchInfo:
        hidden, instance = self._spec.secrets, self._store.service.engines[self._slot]
        return LaunchInfo(
            command=redact(shlex.join(redact(w, hidden) for w in instance.command.argv)),
            changes=tuple(redact(change, hidden) for change in instance.changes),
            engine=self._spec.adapter.name,
            versions={
                self._spec.adapter.name.lower(): self._store.engine_in(self._slot).version,
                "supervisor": __version__,
                "nvidia_driver": driver_version(),
                "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            },
        )


def _server_of(spec: ServiceSpec) -> Server:
    model = spec.model and redact(spec.model, spec.secrets)
    return Server(platform.node(), spec.folder.path.name, model, spec.adapter.name)
