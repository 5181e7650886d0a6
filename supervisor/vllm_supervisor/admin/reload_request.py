"""What the `reload` command sends to the control socket."""

from dataclasses import dataclass, field


@dataclass(frozen=True, repr=False)
class ReloadRequest:
    arguments: tuple[str, ...] | None = None
    """The engine's new arguments. With None, it keeps those that it has."""
    flags: dict[str, str] = field(default_factory=dict)
    environ: dict[str, str] | None = None
    """If this is given, it replaces the supervisor's variables, and `flags` replaces its flags."""
    vllm: str | None = None
    """The `vllm` program that a new supervisor would find with those variables."""
    force: bool = False
    """True if the arguments and the checkpoint are not to be checked before the launch."""
