"""Every setting, with its default and its meaning. A new setting is one new field here.

The flag, the variable, the YAML key, `--help` and the `config` command are all derived from these
fields. Times are in seconds.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from vllm_supervisor.model import values
from vllm_supervisor.model.records import SiteRule
from vllm_supervisor.model.target import Address
from vllm_supervisor.model.values import Plan, Variables, Window

FLAG_PREFIX = "--supervisor-"
ENV_PREFIX = "VLLM_SUPERVISOR_"


@dataclass(frozen=True)
class Definition:
    default: str | int | None
    """The default, as the operator would write it."""
    help: str
    parse: Callable[[str], Any] | None = None
    """Reads the value from its text. Without it, the field's type says how to read the value."""
    at_least: int | None = None
    is_secret: bool = False
    is_fixed: bool = False
    """True if a reload cannot change it."""
    names_steps: bool = False
    separators: str = ""
    """What joins the items if the YAML file has a list. Each one allows one level of lists."""

    @property
    def is_switch(self) -> bool:
        return self.default is False

    @property
    def default_text(self) -> str | None:
        return None if self.default is None else "off" if self.is_switch else str(self.default)


def _setting(
    default: str | int | None, help: str, parse: Callable[[str], Any] | None = None, **more: Any
) -> Any:
    value = parse(default) if parse and isinstance(default, str) else default
    return field(default=value, metadata={"definition": Definition(default, help, parse, **more)})


def _duration(default: str, help: str) -> Any:
    return _setting(default, help, values.seconds)


@dataclass(frozen=True, repr=False)
class Settings:
    config: str | None = _setting(None, "Read more settings from this YAML file.")
    listen: Address | None = _setting(
        None,
        "Serve the read-only routes at this HOST:PORT. The default is the engine's host, "
        "and the engine's port plus 1000.",
        values.address,
        is_fixed=True,
    )
    state_dir: str | None = _setting(
        None,
        "Keep the history, the incidents and the control socket in this folder. The default is "
        "$STATE_DIRECTORY, or else vllm-supervisor in $XDG_STATE_HOME or in ~/.local/state.",
        is_fixed=True,
    )
    engine_url: str | None = _setting(
        None,
        "Probe the engine at this URL, if its command does not show its address.",
        values.url,
        is_fixed=True,
    )
    probe_client_cert: str | None = _setting(
        None,
        "Probe with the certificate and key in this PEM file, if the engine demands a client "
        "certificate.",
        is_fixed=True,
    )
    probe_interval: float = _duration("4s", "Wait this long between two probes of an idle engine.")
    hang_timeout: float = _duration(
        "60s", "The engine counts as hung after this long with no answer and no progress."
    )
    max_hang_timeout: float = _duration(
        "20m", "A sign of activity, such as a running compiler, extends hang-timeout up to this."
    )
    startup_timeout: float = _duration("2h", "A start fails if it takes longer than this.")
    startup_stall_timeout: float = _duration(
        "15m", "A start fails after this long with no new output, no I/O and no memory growth."
    )
    drain_timeout: float = _setting(
        "40s",
        "On a stop or a `restart`, wait up to this long for requests in flight to finish. With the "
        "proxy, the engine's own shutdown timeout is added. It may be 0.",
        values.seconds_or_zero,
    )
    stop_timeout: float = _duration(
        "8s", "Wait this long from SIGTERM to SIGKILL, plus the engine's own shutdown timeout."
    )
    max_restarts: int = _setting(
        10,
        "Give up after this many restarts in a row. With 0, exit at the first fault.",
        at_least=0,
    )
    stable_after: float = _duration(
        "10m", "Reset the count of restarts once the engine has served for this long."
    )
    backoff: float = _duration(
        "2s",
        "From the second failure in a row, wait this long before repeating a launch unchanged. "
        "The wait doubles each time.",
    )
    max_backoff: float = _duration("60s", "The backoff never grows beyond this.")
    memory_timeout: float = _duration(
        "60s", "Before a relaunch, wait up to this long for the driver to free device memory."
    )
    on_give_up: Literal["exit", "stay"] = _setting(
        "exit",
        "After giving up, either exit, or stay: keep the routes up and try again at intervals.",
        str.lower,
    )
    stay_retry_interval: float = _duration(
        "15m", "If on-give-up is stay, wait this long before each new launch."
    )
    observe_only: bool = _setting(
        False,
        "Only report faults. Never end a live engine, relaunch it or change a flag.",
        is_fixed=True,
    )
    ladder: Plan = _setting(
        "smaller_graphs+sync_scheduling,piecewise_graphs,no_speculation,eager",
        "Try these rungs in order, one for each fault. Commas separate the rungs, "
        "and + joins the steps of one rung.",
        values.ladder,
        names_steps=True,
        separators=",+",
    )
    forbid_steps: tuple[str, ...] = _setting(
        "none",
        "Never take these steps. Commas separate them.",
        values.steps,
        names_steps=True,
        separators=",+",
    )
    min_model_len: int | None = _setting(
        None,
        "If the context does not fit in memory, allow it to be shortened, "
        "to no fewer tokens than this.",
        values.length,
    )
    costly_steps_within: float = _duration(
        "1h",
        "Take no_speculation or eager only if the fault comes during the start, "
        "or this soon after the launch.",
    )
    rare_fault_after: float = _duration(
        "24h", "Restart with unchanged flags if the engine had served this long before the fault."
    )
    retry_faster_after: float = _duration(
        "24h",
        "After this much serving without a fault, the next planned start tries without a cure.",
    )
    retry_faster_window: Window | None = _setting(
        None,
        "Between these local times, such as 03:00-04:00, a healthy engine may be restarted "
        "to try without some of its steps.",
        values.window,
    )
    output_check_interval: float = _duration(
        "5m", "Wait this long between two checks of whether the engine gives bad output."
    )
    on_bad_output: Literal["report", "restart"] = _setting(
        "report", "When the engine gives bad output, either report it or restart.", str.lower
    )
    max_incidents: int = _setting(
        100, "Keep this many incidents on disk for each port.", at_least=1
    )
    proxy: bool = _setting(
        False,
        "Listen at the engine's address, and keep requests alive through a restart.",
        is_fixed=True,
    )
    max_held: int = _setting(
        1024, "Hold at most this many new requests during a restart.", at_least=0
    )
    hold_timeout: float = _duration("10m", "Hold a request for at most this long in one outage.")
    proxy_buffer: int = _setting(
        "512M",
        "Use at most this much memory for request bodies and for output that is held back.",
        values.size,
        is_fixed=True,
    )
    resume: Literal["strict", "complete"] = _setting(
        "strict",
        "strict resumes only the streams that need no change. complete also holds back tool calls "
        "and structured output until they are whole, and accepts an approximate continuation.",
        str.lower,
    )
    spare: bool = _setting(
        False, "Keep a process ready that has done the engine's imports, to shorten a restart."
    )
    standby: Literal["off", "awake", "asleep"] = _setting(
        "off",
        "Keep a second, fully started engine. awake keeps it ready beside the first, and asleep "
        "keeps it in sleep mode on the same devices. This needs the proxy.",
        str.lower,
        is_fixed=True,
    )
    standby_env: Variables = _setting(
        "none",
        "Set these variables for the second engine, such as CUDA_VISIBLE_DEVICES=1. "
        "Spaces separate them.",
        values.variables,
        separators=" ",
    )
    failover: tuple[str, ...] = _setting(
        "none",
        "While no engine serves here, send requests to the replicas at these URLs. "
        "Commas separate them. This needs the proxy.",
        values.urls,
        separators=",",
    )
    failover_after: float | Literal["auto", "off"] = _setting(
        "auto",
        "Move requests to a standby or a replica after this long with no progress. auto means "
        "five times the longest normal gap, and at least 10s. off means only after a fault.",
        values.stall_time,
    )
    group_secret: str | None = _setting(
        None,
        "Restart together with the other nodes of a multi-node launch, which have the same "
        "secret. It needs at least 16 characters.",
        values.secret,
        is_secret=True,
        is_fixed=True,
    )
    group_port: int | None = _setting(
        None,
        "The first node of a group listens for the others on this port. The default is the "
        "engine's rendezvous port plus 1000.",
        values.port,
        is_fixed=True,
    )
    group_timeout: float = _duration(
        "15m", "Wait this long for a node that a launch needs, and then exit."
    )
    webhook: str | None = _setting(
        None,
        "Post a notice to this URL when an incident opens, and another when it ends.",
        values.webhook,
        is_secret=True,  # Whoever has such a URL can post to it.
    )
    termination_log: str = _setting(
        "/dev/termination-log", "On giving up, write the diagnosis to this file if it exists."
    )
    log_format: Literal["auto", "console", "json"] = _setting(
        "auto",
        "Write the log as console or json. auto means console on a terminal, and json elsewhere.",
        str.lower,
        is_fixed=True,
    )

    rules: tuple[SiteRule, ...] = ()
    """The site's own rules. Only the YAML file can hold them."""


DEFINITIONS: dict[str, Definition] = {
    each.name: each.metadata["definition"] for each in fields(Settings) if each.metadata
}
"""The definition of each setting, by the name of its field."""
NAMES = {name.replace("_", "-"): name for name in DEFINITIONS}
"""The name of each field, by the name that the operator writes."""
