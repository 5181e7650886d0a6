"""What the machine knows about a failure that the engine's log does not."""

import os
import re
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.host.safetensors import BadFileError, open_regular

_CGROUPS = Path("/sys/fs/cgroup")
_LONGEST_TAIL = 4000


def oom_kills(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """How many processes the kernel has killed for memory in our cgroup, which is the engine's."""
    with suppress(OSError, ValueError):
        for row in sorted(membership.read_text().splitlines(), reverse=True):
            _, controllers, path = row.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root, name = (cgroups, "memory.events")
            if controllers:  # cgroup v1.
                root, name = (cgroups / "memory", "memory.oom_control")
            # A container may have its own cgroup mounted as the root.
            for folder in (root / path.lstrip("/"), root):
                with suppress(OSError):
                    if count := re.search(r"^oom_kill (\d+)", (folder / name).read_text(), re.M):
                        return int(count[1])
    return 0


def fresh_tail(path: str, written_since: float) -> str | None:
    """The end of a file that the log names. One older than the launch is not the launch's."""
    with suppress(BadFileError, OSError), open_regular(Path(path)) as file:
        status = os.fstat(file.fileno())
        if status.st_mtime >= written_since:
            file.seek(max(0, status.st_size - _LONGEST_TAIL))
            text = file.read(_LONGEST_TAIL).decode(errors="replace")
            return text.partition("\n")[2] or text if status.st_size > _LONGEST_TAIL else text
    return None
