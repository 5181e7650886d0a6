"""What happens in one run: the faults, the clients and the operator's acts, drawn from a seed."""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto

from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.settings import Settings

HOUR = 3600
COMMAND = (
    *("vllm", "serve", "model", "--dtype", "bfloat16", "--max-model-len", "8192"),
    *("--async-scheduling", "--spec-tokens", "2"),
)
CANNOT_LOAD = "--cannot-load"
RELOADS = {
    "reload flags": (*COMMAND, "--enable-prefix-caching"),
    "reload model": (*COMMAND[:2], "other-model", *COMMAND[3:]),
    "reload broken": (*COMMAND, CANNOT_LOAD),
    "reload original": COMMAND,
}
# The engine sees only its command line, so a step that writes the wrong flag cures nothing.
SHOWS_STEP = {
    "sync_scheduling": lambda argv: "--no-async-scheduling" in argv,
    "piecewise_graphs": lambda argv: "PIECEWISE" in str(argv),
    "no_speculation": lambda argv: "--spec-tokens" not in argv,
    "eager": lambda argv: "--enforce-eager" in argv,
    "fewer_sequences": lambda argv: "--max-num-seqs" in argv,
}
_LADDER_STEPS = ("sync_scheduling", "piecewise_graphs", "no_speculation", "eager")
_STEPS_THAT_CAN_CURE = {
    FaultKind.DEVICE_FAULT: _LADDER_STEPS,
    FaultKind.ENGINE_CRASH: _LADDER_STEPS,
    FaultKind.ENGINE_HANG: _LADDER_STEPS,
    FaultKind.GPU_OOM: ("fewer_sequences", "eager"),
}
NEVER_ANSWERED_BY_A_STEP = (FaultKind.HOST_MEMORY, FaultKind.PORT_IN_USE, FaultKind.INVALID_CONFIG)


class When(Enum):
    """What sets off a fault. `Fault.at` is in seconds, except for TOKEN."""

    START = auto()
    TIME = auto()
    """The engine has served for this long."""
    REQUEST = auto()
    """A request has been on the engine for this long."""
    TOKEN = auto()
    """An answer reaches this token."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    when: When
    at: float
    prompt: str | None = None
    """The only prompt that sets it off. Without one, any request does."""
    cured_by: str | None = None
    happens_once: bool = False
    also_needs: str | None = None
    """A step that seems not to help, but without which `cured_by` cures nothing."""

    def is_cured_on(self, argv):
        has_second = self.also_needs is None or SHOWS_STEP[self.also_needs](argv)
        return has_second and any(SHOWS_STEP[step](argv) for step in self.cures)

    @property
    def cures(self):
        """Eager mode has no graphs, so it also cures what piecewise graphs cure."""
        if self.cured_by == "piecewise_graphs":
            return {self.cured_by, "eager"}
        return {self.cured_by} - {None}


@dataclass(frozen=True)
class Request:
    prompt: str
    tokens: int
    is_stream: bool = True
    is_resumable: bool = True
    has_effects: bool = False
    needs_state: bool = False
    held_from: int | None = None
    """From this token on, the stream is held back until it is whole, as a tool call is."""


@dataclass(frozen=True)
class Client:
    request: Request
    arrives_at: float
    """All such times count from the moment at which the first engine serves or fails."""
    timeout: float | None = None
    retries: int = 0
    retry_after: float = 1.0


class Condition(Enum):
    """A healthy engine does not answer probes in these conditions."""

    BUSY = auto()
    COMPILING = auto()
    ASLEEP = auto()


@dataclass(frozen=True)
class SlowPeriod:
    condition: Condition
    begins_at: float
    seconds: float


@dataclass(frozen=True)
class Act:
    """An admin command, the kill of an engine, or a `stop` or a `kill` of the supervisor."""

    name: str
    at: float
    step: str | None = None


@dataclass(frozen=True)
class Scenario:
    seed: int
    settings: Settings
    start_seconds: float
    start_shows: str
    """The only sign of progress during a start: output, io, memory or compiler."""
    spare_is_broken: bool
    faults: tuple[Fault, ...]
    clients: tuple[Client, ...]
    slow_periods: tuple[SlowPeriod, ...] = ()
    acts: tuple[Act, ...] = ()
    is_simple: bool = False
    """One fault, default limits, no operator, and clients that retry until they are answered."""

    quiet_for: float = 0.0
    """The clients wait this long, which gives a standby the time to start."""
    has_room: bool = True
    """False if the device holds only one engine that is awake."""

    def without(self, feature):
        names = (feature, "standby", "failover") if feature == "proxy" else (feature,)
        defaults = {name: getattr(Settings(), name) for name in names}
        return replace(self, settings=replace(self.settings, **defaults))

    def can_cure(self, fault):
        return bool(fault.cures - set(self.settings.forbid_steps))


def draw(seed):
    scenario, rng = _without_reloads(seed), random.Random(f"reload {seed}")
    if scenario.is_simple or rng.random() < 0.5:
        return scenario
    acts = [
        Act(name, rng.uniform(0, rng.choice([3, 10, 100, 600])))
        for name in rng.choices(list(RELOADS), k=rng.choice([1, 1, 2, 4]))
    ]
    sequels = ["kill", "stop", "cancel reload", "kill engine", "kill standby"]
    sequels = sequels[: 3 if scenario.settings.standby == "off" else None]
    acts += [
        Act(rng.choice(sequels), act.at + rng.uniform(0, 2 * scenario.start_seconds))
        for act in acts
        if rng.random() < 0.4
    ]
    acts += scenario.acts
    if rng.random() < 0.3:  # The drain is too short for the answers in flight.
        scenario = replace(scenario, settings=replace(scenario.settings, drain_timeout=0))
        acts.append(Act("reload model", scenario.clients[0].arrives_at + 0.6))
    return replace(scenario, acts=tuple(sorted(acts, key=lambda act: act.at)))


def _without_reloads(seed):
    scenario, rng = _with_one_engine(seed), random.Random(f"failover {seed}")
    settings = scenario.settings
    if not settings.proxy or settings.max_restarts == 0:
        return scenario
    standby = rng.choice(["off", "off", "off", "awake", "awake", "asleep"])
    replicas = tuple(f"replica-{number}" for number in range(rng.choice([0, 0, 0, 0, 1, 2, 3])))
    acts = scenario.acts
    if standby != "off" and not scenario.is_simple:
        names = rng.choices(["kill standby", "kill both", "kill engine"], k=rng.choice([0, 1, 3]))
        acts += tuple(Act(name, rng.uniform(0, 400)) for name in names)
    return replace(
        scenario,
        settings=replace(settings, standby=standby, failover=replicas),
        acts=tuple(sorted(acts, key=lambda act: act.at)),
        has_room=rng.random() < (0.3 if standby == "asleep" else 0.95),
        quiet_for=0 if standby == "off" else rng.choice([0, 1.5, 1.5]) * scenario.start_seconds,
    )


def _with_one_engine(seed):
    """Half of the scenarios are simple, since more can be promised about those."""
    rng = random.Random(seed)
    is_simple = rng.random() < 0.5
    clients = _clients(rng, is_simple)
    is_slow = not is_simple and rng.random() < 0.1
    scenario = Scenario(
        seed,
        Settings(proxy=rng.random() < 0.85, spare=rng.random() < 0.4),
        start_seconds=rng.uniform(1000, 3000) if is_slow else rng.uniform(5, 90),
        start_shows=rng.choice(["output", "io", "memory", "compiler"]),
        spare_is_broken=rng.random() < 0.3,
        faults=(_fault(rng, clients),),
        clients=clients,
    )
    if is_simple:
        return replace(scenario, faults=(_with_second_step(rng, *scenario.faults),), is_simple=True)
    return replace(
        scenario,
        settings=_odd_settings(rng, scenario.settings),
        faults=tuple(_fault(rng, clients) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))),
        slow_periods=tuple(_slow_period(rng) for _ in range(rng.choice([0, 0, 1, 2]))),
        acts=_acts(rng),
    )


def _clients(rng, is_simple):
    count = rng.choice([1, 2, 3, 5, 8, 8, 20])
    spread = rng.choice([0.01, 2, 10, 120])
    requests = [_request(rng, f"prompt-{number}", is_simple) for number in range(count)]
    requests += [requests[0]] * rng.choice([0, 0, 0, 1, 3])
    clients = [Client(request, rng.uniform(0, spread), retries=2000) for request in requests]
    if is_simple:
        return tuple(replace(client, retry_after=rng.uniform(2, 9)) for client in clients)
    if rng.random() < 0.3:  # This one meets a refusal, or its end.
        clients.append(Client(requests[0], rng.uniform(0.1, 1.5) * HOUR))
    return tuple(
        replace(
            client,
            timeout=rng.choice([None, None, rng.uniform(0.5, 10), rng.uniform(10, 120)]),
            retries=rng.choice([0, 2, 20]),
            retry_after=rng.choice([0.1, 1, 15]),
        )
        for client in clients
    )


def _request(rng, prompt, is_simple):
    request = Request(prompt, rng.choice([20, 100, 100, 250, 600]), is_stream=rng.random() < 0.7)
    request = replace(request, held_from=rng.choice([None, None, 0, 15]))
    if is_simple:
        return request
    request = replace(request, needs_state=rng.random() < 0.1)
    return replace(request, is_resumable=rng.random() < 0.8, has_effects=rng.random() < 0.1)


def _fault(rng, clients):
    if rng.random() < 0.1:
        kind = rng.choice(NEVER_ANSWERED_BY_A_STEP)
        return Fault(kind, When.START, rng.uniform(1, 4), happens_once=rng.random() < 0.5)
    kind = rng.choice(list(_STEPS_THAT_CAN_CURE))
    when = rng.choice([When.START, When.TIME, When.TIME, *[When.REQUEST, When.TOKEN] * 3])
    fault = Fault(kind, when, rng.uniform(1, 4))
    if when is When.TIME:
        fault = replace(fault, at=rng.uniform(0.1, rng.choice([4, 15, 150])))
    elif when is not When.START:
        request = rng.choice(clients[:2]).request
        fault = replace(
            fault,
            at=rng.randrange(request.tokens) if when is When.TOKEN else rng.uniform(0.01, 2),
            prompt=request.prompt if rng.random() < 0.75 else None,
        )
    if rng.random() < 0.15:
        return replace(fault, happens_once=True)
    if rng.random() < 0.6:
        return replace(fault, cured_by=rng.choice(_STEPS_THAT_CAN_CURE[kind]))
    return fault


def _with_second_step(rng, fault):
    """The clients are done before the trial, so only a fault that needs none can return in it."""
    is_fit = fault.when in {When.START, When.TIME} and fault.kind is not FaultKind.GPU_OOM
    if is_fit and fault.cured_by in _LADDER_STEPS[1:] and rng.random() < 0.4:
        return replace(fault, also_needs="sync_scheduling")
    return fault


def _odd_settings(rng, settings):
    choices = {
        "max_restarts": rng.choice([0, 1, 3]),
        "on_give_up": "stay",
        "forbid_steps": tuple(rng.sample(_LADDER_STEPS, rng.choice([1, 2, 4]))),
        "hold_timeout": rng.choice([5, 60]),
        "max_held": rng.choice([0, 2]),
        "hang_timeout": rng.choice([10, 30]),
        "drain_timeout": 0,
        "retry_faster_after": 120,
        "stable_after": 200,
    }
    odd = {name: value for name, value in choices.items() if rng.random() < 0.2}
    if rng.random() < 0.04:
        return Settings(observe_only=True, **odd)
    return replace(settings, **odd)


def _slow_period(rng):
    return SlowPeriod(rng.choice(list(Condition)), rng.uniform(0, 200), rng.uniform(5, 400))


def _acts(rng):
    names = ["restart", "pause", "reset", "lift refusals", "crash drill", "hang drill"]
    names += ["stop", "stop twice", "kill"]
    acts = [
        Act(rng.choice(names), rng.uniform(0, rng.choice([10, 100, 600, 1500])))
        for _ in range(rng.choice([0, 0, 1, 2, 5]))
    ]
    acts += [Act("resume", act.at + rng.uniform(0.1, 200)) for act in acts if act.name == "pause"]
    for step in rng.sample(_LADDER_STEPS, rng.choice([0, 0, 1, 2])):
        names = rng.choice([["pin"], ["pin", "restart"], ["pin", "unpin"], ["unpin"]])
        acts += [Act(name, rng.uniform(0, rng.choice([10, 300])), step) for name in names]
    return tuple(sorted(acts, key=lambda act: act.at))
