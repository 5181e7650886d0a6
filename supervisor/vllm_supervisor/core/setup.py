"""What an engine is launched from. A reload replaces one setup with another."""

from dataclasses import dataclass

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.model.settings import Settings

FIRST_REVISION = 1


@dataclass(frozen=True)
class Setup:
    settings: Settings
    command: Command
    history: History
    revision: int = FIRST_REVISION
    """Each reload has a higher one."""
