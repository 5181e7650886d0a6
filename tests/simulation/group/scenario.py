"""Draws a group, its network and its troubles from a seed."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.model.settings import Settings

TROUBLE_ENDS_AT = 150
FAULTS = ("crash", "freeze")
OUTAGES = ("kill supervisor", "stop supervisor", "power off")
COMMANDS = ("restart", "pause", "pin", "reset", "stop")


class Trouble(NamedTuple):
    at: float
    what: str
    rank: int
    lasts: float


@dataclass(frozen=True)
class Scenario:
    seed: int
    size: int
    settings: Settings
    loss: float
    """The share of messages that are lost. As many again are late, and as many are repeated."""
    troubles: tuple[Trouble, ...]
    needs_eager: int | None = None
    """This node's engine fails soon after each start, unless it is eager."""
    has_broken_gpu: int | None = None

    @property
    def has_only_network_trouble(self):
        is_sound = self.needs_eager is None and self.has_broken_gpu is None
        return is_sound and all(trouble.what == "partition" for trouble in self.troubles)

    @property
    def has_only_faults(self):
        return not self.loss and all(trouble.what in FAULTS for trouble in self.troubles)


def draw(seed):
    rng = random.Random(seed)
    size = rng.choice([2, 2, 2, 2, 3, 3, 4, rng.randint(5, 16)])
    everything = (*FAULTS, *OUTAGES, *COMMANDS, "partition")
    kinds = rng.choice([("partition",), FAULTS, OUTAGES, everything, everything, everything])
    # Troubles that come within seconds of each other find the most bugs.
    bursts = [rng.uniform(0, TROUBLE_ENDS_AT - 10) for _ in range(3)]
    troubles = (
        Trouble(
            rng.choice(bursts) + rng.uniform(0, rng.choice([1, 10])),
            rng.choice(kinds),
            rng.choice([0, rng.randrange(size)]),
            rng.choice([0.1, 2, 10, 80]),
        )
        for _ in range(rng.randint(1, 8))
    )
    settings = Settings(
        group_secret="s" * 16,
        group_timeout=60.0,
        hang_timeout=15.0,
        startup_stall_timeout=30.0,
        max_restarts=20,
        max_backoff=4.0,
        spare=rng.random() < 0.5,
        on_give_up=rng.choice(["exit", "exit", "stay"]),
        stay_retry_interval=30.0,
    )
    lasting = rng.choice([None] * 5 + ["needs_eager"] * 2 + ["has_broken_gpu"])
    fault = {lasting: rng.randrange(size)} if lasting else {}
    loss = rng.choice([0, 0, 0.02, 0.15])
    return Scenario(seed, size, settings, loss, tuple(sorted(troubles)), **fault)
