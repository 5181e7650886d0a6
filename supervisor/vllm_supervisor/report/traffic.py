"""What the proxy has seen. All of it stays at zero without one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_supervisor.vocabulary import Fate


@dataclass
class Traffic:
    fates: Counter[Fate] = field(default_factory=Counter)
    deliveries: int = 0
    """Grows whenever the engine gives a client something."""
    passing: int = 0
    """Requests in flight that are only passed through."""
    held: Callable[[], int] = field(default=int)

    def count(self, fate: Fate) -> None:
        self.fates[fate] += 1
