"""The operator's choices, as the core sees them. Times are in seconds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Policy:
    max_restarts: int
    stable_after: float
    backoff: float
    max_backoff: float
    costly_steps_within: float
    rare_fault_after: float
