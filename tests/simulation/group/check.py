"""Runs the scenario of one group, and describes what went wrong in it."""

import traceback

from tests.simulation.group.world import GroupWorld


def check(scenario, lines=40):
    """Return None if every invariant holds, or else a report."""
    world = GroupWorld(scenario).run()
    if world.error is None:
        return None
    return "\n".join(
        [
            f"Seed {scenario.seed}: {''.join(traceback.format_exception(world.error)).strip()}",
            f"  {scenario.size} nodes, and {scenario.loss:.0%} of the messages are lost",
            *(f"  {at:9.2f}  {text}" for at, text in world.timeline[-lines:]),
            f"  To see it all, run: make simulate ARGS='--groups --seed {scenario.seed}'",
        ]
    )
