"""Tells vLLM from other commands, and finds where its arguments begin."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vllm_supervisor.command import flags
from vllm_supervisor.command.arguments import Arguments
from vllm_supervisor.command.version import parse_version

_PYTHON = re.compile(r"python[\d.]*")
# These run the rest of their command line here, unchanged. `docker`, `ssh` and `sh -c` do not.
_WRAPPERS = frozenset(
    {"chrt", "conda", "env", "ionice", "micromamba", "nice", "numactl", "pixi", "poetry"}
    | {"stdbuf", "taskset", "uv"}
)
# What follows one of these belongs to a script, or runs in another place than ours.
_ELSEWHERE = re.compile(
    r".*\.(?:py|sh)|docker|podman|nerdctl|kubectl|apptainer|singularity|enroot|ssh|srun|sudo"
    r"|chroot|-C|--chdir.*|--directory.*|--cwd.*"
)
_SERVER_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]*(?:api_server(?:\.entry)?|grpc_server)")


@dataclass(frozen=True)
class Command:
    program: tuple[str, ...]
    """The words before vLLM's arguments: the whole command, if it is not vLLM."""
    arguments: Arguments | None

    @property
    def argv(self) -> tuple[str, ...]:
        return self.program + (self.arguments.words if self.arguments else ())

    @property
    def hints(self) -> Arguments:
        """Where to read the port and the key. Other servers and scripts spell them alike."""
        if self.arguments is not None:
            return self.arguments
        words = (part.strip("'\";") for word in self.program[1:] for part in word.split())
        return Arguments(tuple(word for word in words if word != "--"))

    @property
    def why_not_rewritable(self) -> str | None:
        if self.arguments is None:
            return "the command is not recognisably vLLM"
        if _spans_nodes(self.arguments):
            return "the ranks of a multi-node launch must agree on their settings"
        return None

    def at_version(self, version: str | None) -> "Command":
        if self.arguments is None or version is None:
            return self
        return replace(self, arguments=replace(self.arguments, version=parse_version(version)))


def basename(word: str) -> str:
    return word.rpartition("/")[2]


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(basename(word)))


def recognise(argv: Sequence[str]) -> Command:
    first = basename(argv[0])
    if first == "vllm" or first in _WRAPPERS or is_python(first):
        for end in range(2, len(argv) + 1):
            if _starts_server(argv[end - 2], argv[end - 1]):
                return Command(tuple(argv[:end]), Arguments(tuple(argv[end:])))
            if _ELSEWHERE.fullmatch(basename(argv[end - 1])):
                break
    return Command(tuple(argv), None)


def _starts_server(before: str, word: str) -> bool:
    if word == "serve":
        return basename(before) in {"vllm", "vllm.entrypoints.cli.main"}
    return before == "-m" and bool(_SERVER_MODULE.fullmatch(word))


def _spans_nodes(arguments: Arguments) -> bool:
    """Whether other launches take part. Under Ray, one launch configures every node."""
    replicas = arguments.number(flags.DATA_PARALLEL_SIZE) or 1
    local = arguments.number(flags.DATA_PARALLEL_SIZE_LOCAL)
    shares_replicas = local is not None and local < replicas
    return (
        (arguments.number(flags.NNODES) or 1) > 1
        or bool(arguments.switch(flags.HEADLESS))
        or arguments.text(flags.DATA_PARALLEL_RANK) is not None
        or (shares_replicas and arguments.text(flags.DATA_PARALLEL_BACKEND) != "ray")
    )
