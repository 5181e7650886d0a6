"""Checks a reload before anything is stopped. A check that cannot be made refuses nothing."""

from functools import partial

from vllm_supervisor.checkpoint import reader
from vllm_supervisor.daemon.diagnostics import checkpoint_problem
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.engines.adapter import ARGUMENTS_REFUSED
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis, plain_diagnosis
from vllm_supervisor.model.settings import DEFINITIONS, NAMES
from vllm_supervisor.process import memory
from vllm_supervisor.process.children import Children
from vllm_supervisor.spare.pool import ROOM_TO_PREPARE
from vllm_supervisor.util.waiting import in_thread, within

_FILE_TIMEOUT = 30.0
_PARSER_TIMEOUT = 120.0
_LONGEST_REASON = 300


def refuse_fixed_changes(old: ServiceSpec, new: ServiceSpec) -> None:
    """Raise UsageError, with the name of each thing that cannot change while we run."""
    was, now = old.public_target, new.public_target
    changes = {name: DEFINITIONS[NAMES[name]].is_fixed for name in changed_settings(old, new)}
    changes |= {
        "the kind of engine": old.adapter is not new.adapter,
        f"the host (now {was.address.host})": was.address.host != now.address.host,
        f"the port (now {was.address.port})": was.address.port != now.address.port,
        "the socket file": was.uds != now.uds,
        "the protocol": was.protocol is not now.protocol,
        "the number of nodes": new.command.spans_nodes != old.command.spans_nodes,
        "the TLS flags": old.has_proxy and _tls_of(old) != _tls_of(new),
    }
    changes["state-dir"] = old.folder.path.parent != new.folder.path.parent
    if names := [name for name, has_changed in changes.items() if has_changed]:
        advice = "keep what it has now, or stop it and start it again"
        if was.address != now.address:
            advice = "new arguments replace all the old ones, so repeat the model and the address"
        raise UsageError(f"{' and '.join(names)} cannot change while the supervisor runs; {advice}")


def changed_settings(old: ServiceSpec, new: ServiceSpec) -> tuple[str, ...]:
    pairs = (
        (name, getattr(old.settings, f), getattr(new.settings, f)) for name, f in NAMES.items()
    )
    return tuple(name for name, was, now in pairs if was != now)


def launches_alike(old: ServiceSpec, new: ServiceSpec) -> bool:
    """True if the engine's command and variables, and the rules for its log, are the same."""

    def describe(spec: ServiceSpec) -> object:
        rules = [(r.name, r.pattern.pattern, r.kind, r.flags, r.env) for r in spec.settings.rules]
        return spec.command, spec.environ, spec.settings.standby_env, rules

    return describe(old) == describe(new)


async def find_problem(spec: ServiceSpec, children: Children) -> Diagnosis | None:
    """Return why the new launch would fail, if that can be seen without making it."""
    in_files = await within(_FILE_TIMEOUT, in_thread(partial(_check_files, spec)))
    return in_files or await _ask_parser(spec, children)


def _tls_of(spec: ServiceSpec) -> object:
    return spec.adapter.proxy and spec.adapter.proxy.tls(spec.command)


def _check_files(spec: ServiceSpec) -> Diagnosis | None:
    model = spec.adapter.model(spec.command) or ""
    if model.startswith(("/", "./", "../")) and reader.locate(model, spec.environ) is None:
        return reader.not_found(model)
    return checkpoint_problem(spec)


async def _ask_parser(spec: ServiceSpec, children: Children) -> Diagnosis | None:
    """The check does the imports that a spare does, so it needs as much memory."""
    find = partial(spec.adapter.parser_command, spec.command, spec.environ)
    argv = await within(_FILE_TIMEOUT, in_thread(find))
    if argv is None or await in_thread(memory.headroom) < ROOM_TO_PREPARE:
        return None
    output = await children.output_of(argv, _PARSER_TIMEOUT, env=spec.environ)
    _, is_refused, reason = output.partition(ARGUMENTS_REFUSED)
    if not is_refused:
        return None
    return plain_diagnosis(FaultKind.INVALID_CONFIG, None, reason.strip()[:_LONGEST_REASON])
