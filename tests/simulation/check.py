"""Runs one scenario, and describes what went wrong in it."""

import traceback
from dataclasses import fields

from tests.simulation.invariants import ViolationError
from tests.simulation.world import World
from vllm_supervisor.model.settings import Settings

FEATURES = ("proxy", "spare", "standby", "failover")
SHORT_TIMELINE = 30


def check(scenario, lines=SHORT_TIMELINE):
    """Return None if every invariant holds, or else a report."""
    world = World(scenario).run()
    if world.error:
        return _report(world, world.error, lines)
    if not world.invariants.is_cured:
        return None
    for feature in (name for name in FEATURES if scenario.without(name) != scenario):
        plain = World(scenario.without(feature)).run()
        if plain.error:
            return _report(plain, plain.error, lines)
        restarts, without = world.invariants.restarts, plain.invariants.restarts
        renewals = feature in {"proxy", "standby"} and scenario.settings.standby != "off"
        if plain.invariants.is_cured and restarts > without + renewals:
            violation = f"the cure took {restarts} restarts with the {feature}, {without} without"
            return _report(world, ViolationError(violation), lines)
    return None


def _report(world, error, lines):
    scenario, settings, defaults = world.scenario, world.scenario.settings, Settings()
    names = (each.name for each in fields(Settings))
    changed = {
        n: getattr(settings, n) for n in names if getattr(settings, n) != getattr(defaults, n)
    }
    problem = str(error)
    if not isinstance(error, ViolationError):
        problem = "".join(traceback.format_exception(error))
    return "\n".join(
        [
            f"Seed {scenario.seed}: {problem}",
            f"  settings: {changed}",
            *(f"  {fault}" for fault in scenario.faults),
            *(f"  {at:9.2f}  {text}" for at, text in world.timeline[-lines:]),
            f"  To see the whole timeline, run: make simulate ARGS='--seed {scenario.seed}'",
        ]
    )
