"""Watches an engine that has no HTTP to probe, such as a headless node or a gRPC server."""

import asyncio
from functools import partial

from vllm_supervisor.health.core.startup import StartupClock
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.model.names import Reason, StartupPhase
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.process import activity
from vllm_supervisor.util.waiting import in_thread, within

_LOOK_EVERY = 5.0
_LOOK_EVERY_WHEN_ALARMED = 0.25
_ALARM_LASTS = 600.0
_QUIET_AFTER_START = 10.0


def has_met_others(observations: Observations) -> bool:
    """A node loads its weights only once all nodes have met."""
    return observations.log.startup_phase.rank >= StartupPhase.LOADING_WEIGHTS.rank


def seems_started(observations: Observations, clock: StartupClock) -> bool:
    """Judge a headless node that has no leader to ask.

    A node with only workers logs no line when the engine serves. It just falls silent.
    """
    is_quiet = has_met_others(observations) and clock.without_progress >= _QUIET_AFTER_START
    is_over = is_quiet or observations.log.startup_phase is StartupPhase.STARTING_SERVER
    # At a high log level the phases do not show, and a node must not be ended for that.
    return is_over or clock.verdict() is not None


async def until_fault(
    observations: Observations, shim: int, footprint: activity.Footprint
) -> Symptom:
    """Wait for a fatal line together with the death of an engine core or a worker.

    Neither is enough alone: a client can forge the line, and scaling down ends engine cores.
    """
    clock = asyncio.get_running_loop().time
    known: dict[int, str] = {}
    quiet_at = clock()
    while True:
        observations.alarm.clear()
        alive = await in_thread(partial(activity.engine_processes, shim, footprint))
        is_old = observations.has_served and clock() > quiet_at + _ALARM_LASTS
        if not observations.log.alarmed or is_old:
            if observations.log.alarmed:
                observations.worked_since(observations.reader.position)
            known, quiet_at = alive, clock()
            await within(_LOOK_EVERY, observations.alarm.wait())
            continue
        if gone := known.keys() - alive.keys():
            pid = min(gone)
            return Symptom(Reason.EXITED, f"{known[pid]} (pid {pid}) ended after a fatal line")
        known |= alive
        await asyncio.sleep(_LOOK_EVERY_WHEN_ALARMED)
