"""Drives the state machine on a fake clock."""

import shlex

from vllm_supervisor.command.recognise import recognise
from vllm_supervisor.core import lifecycle
from vllm_supervisor.core.events import BackoffOver, Cleared, Diagnosed, Faulted, Ready, Tick
from vllm_supervisor.core.life import Stage
from vllm_supervisor.core.memory import Memory
from vllm_supervisor.core.policy import Policy
from vllm_supervisor.vocabulary import Diagnosis, Phase, Reason, StartupPhase, Symptom

HOUR = 3600
DAY = 24 * HOUR
EXITED = Symptom(Reason.EXITED, "the engine exited with status 0")


def diagnosis(kind, phase=Phase.SERVING, curable=True, cause="cause", **facts):
    return Diagnosis(kind, phase, cause, None, "", (), curable, facts=facts)


class Run:
    def __init__(self, line="vllm serve m --spec-tokens 2", memory=None, **policy):
        self.now = 0
        command, policy = recognise(shlex.split(line)), Policy(**{"max_backoff": 10} | policy)
        self.decisions = [lifecycle.begin(policy, command, memory or Memory(), 0)]

    @property
    def life(self):
        return self.decisions[-1].lifecycle

    @property
    def last(self):
        return next(d.transition for d in reversed(self.decisions) if d.transition)

    @property
    def steps(self):
        return " ".join(self.life.steps)

    def send(self, event):
        if decision := lifecycle.step(self.life, event, self.now):
            self.decisions.append(decision)
        return decision and decision.effect

    def serve(self, seconds):
        self.send(Ready(self.life.attempt))
        self.now += seconds
        self.send(Tick())

    def fail(self, kind, served_for=None, reached=StartupPhase.CAPTURING_GRAPHS, **details):
        """Take one launch through a fault. Returns the reason, and the effect that follows."""
        attempt = self.life.attempt
        if served_for is not None:
            self.send(Ready(attempt))
            self.now += served_for
        phase = Phase.SERVING if self.life.stage is Stage.SERVING else Phase.STARTUP
        self.send(Faulted(attempt, EXITED))
        self.send(Diagnosed(attempt, diagnosis(kind, phase, **details), None, reached, True))
        reason = self.last.reason
        effect = self.send(Cleared(attempt))
        if self.life.stage is Stage.BACKOFF:
            self.send(BackoffOver(attempt))
        return reason, effect
