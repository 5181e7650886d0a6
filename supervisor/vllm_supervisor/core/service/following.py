"""The rules of a follower. It chooses no remedy: it reports, and does what the leader orders.

Without an order it ends only an engine that has failed, or that the leader was about to end.
"""

from dataclasses import replace

from vllm_supervisor.core.group.messages import LOST_AFTER, Finding, GroupOrder, Report, Wanted
from vllm_supervisor.core.group.state import LOST, Follower
from vllm_supervisor.core.machine.events import (
    CleanUpOrdered,
    Diagnosed,
    Faulted,
    GiveUpOrdered,
    JoinOrdered,
    ObserveOrdered,
    Ready,
    StopAsked,
    Tick,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState
from vllm_supervisor.core.remedy.choose import Remedy
from vllm_supervisor.core.remedy.history import Rung
from vllm_supervisor.core.service import node_wait
from vllm_supervisor.core.service.events import LinkFailed, OrderReceived, ServiceEvent, SpareUsed
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.core.service.turn import Turn
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import LEADER_RANK, NodeStatus, Relevance
from vllm_supervisor.model.names import Action, Reason
from vllm_supervisor.model.records import Symptom, plain_diagnosis

_RUNNING = {SubState.STARTING, SubState.SERVING}
_WITH_PROCESSES = {*_RUNNING, SubState.DIAGNOSING, SubState.OBSERVING}
_BUSY_LEADER_SILENCE = 15.0
"""A leader with many streams can count as lost for a moment, and still needs a stopping node."""
_UNKNOWN_STEP = "node 0 has ordered a step, or a value for it, that this node does not accept"


def report_of(service: ServiceState, follower: Follower) -> Report:
    order = follower.order
    is_exiting = service.is_stopping or service.exit_code is not None
    return Report(
        follower.me,
        service.state,
        order.launch if order else None,
        is_clean=service.primary.substate is SubState.DOWN,
        failure=follower.failure,
        finding=follower.finding,
        has_used_spare=follower.has_used_spare,
        is_leaving=is_exiting or follower.stop_signal is not None,
    )


def nodes_of(service: ServiceState, follower: Follower) -> tuple[NodeStatus, ...]:
    """Without the leader, nothing is known of the other nodes but their names."""
    me, order = follower.me, follower.order
    nodes = {rank: NodeStatus(rank) for rank in range(follower.size)}
    for node in order.nodes if order else ():
        nodes[node.rank] = node if follower.is_connected else NodeStatus(node.rank, node.host)
    nodes[LEADER_RANK] = replace(nodes[LEADER_RANK], problem=follower.link_problem)
    nodes[me.rank] = NodeStatus(me.rank, me.host, service.state, order.refusal if order else None)
    return tuple(nodes[rank] for rank in range(follower.size))


def take(turn: Turn, follower: Follower, event: ServiceEvent) -> ServiceEvent | None:
    """Return the event as the state machine is to get it, or None if it is not to get it now."""
    engine = turn.service.primary
    is_current = engine.substate in _WITH_PROCESSES and getattr(event, "launch", 0) == engine.launch
    match event:
        case OrderReceived(order):
            _take_order(turn, follower, order)
        case LinkFailed(problem) if not follower.is_connected:
            turn.set_group(replace(follower, link_problem=problem))
        case SpareUsed() if is_current:
            turn.set_group(replace(follower, has_used_spare=True))
        case Faulted() if is_current:
            return _take_fault(turn, follower, event)
        case Diagnosed() if is_current and engine.substate is SubState.DIAGNOSING:
            # The leader would take the number of a line for one of its own log.
            finding = Finding(replace(event.diagnosis, line=None), event.relevance, event.reached)
            is_bad = event.diagnosis.kind is FaultKind.BAD_OUTPUT  # No Faulted comes before it.
            failure = follower.failure or ("it gives bad output" if is_bad else None)
            turn.set_group(replace(follower, finding=finding, failure=failure))
            return ObserveOrdered()
        case Ready() if is_current and not follower.failure:
            turn.set_group(replace(follower, finding=None))
            return event
        case StopAsked(signal) if engine.is_serving and follower.stop_signal is None:
            settings = engine.settings
            deadline = turn.now + settings.drain_timeout + settings.stop_timeout
            turn.set_group(replace(follower, stop_signal=signal, stops_at=deadline))
            detail = f"{signal}: waiting while {follower.leader_name} lets its requests finish"
            turn.record(0, Reason.NODE_LEFT, detail)
        case StopAsked(is_command=True) if follower.stop_signal:
            pass
        case LinkFailed() | SpareUsed() | Ready() | Tick():
            pass
        case _:
            return event
    return None


def follow_one(turn: Turn, follower: Follower) -> bool:
    """Follow the first rule that applies, and return False if none does."""
    if turn.service.is_stopping or turn.service.exit_code is not None:
        return False
    rules = (_note_lost_leader, _stop, _clean_up, _diagnose, _exit, _join, _wait)
    return any(rule(turn, follower) for rule in rules)


def _take_order(turn: Turn, follower: Follower, order: GroupOrder) -> None:
    engine, before = turn.service.primary, follower
    follower = replace(follower, order=order, heard_at=turn.now, link_problem=None)
    if before.order is None or before.order.launch != order.launch:
        can_join = engine.substate is SubState.DOWN and order.wanted is Wanted.RUN
        follower = replace(follower, failure=None, finding=None, has_used_spare=False)
        follower = replace(follower, is_launch_over=not can_join)
    turn.service = turn.service.with_engine(0, replace(engine, paused=order.is_paused))
    turn.set_group(follower)
    if not before.is_connected:
        turn.record_link(Reason.NODE_CONNECTED, f"connected to {follower.leader_name}")


def _take_fault(turn: Turn, follower: Follower, event: Faulted) -> ServiceEvent | None:
    if follower.order and follower.order.wanted is Wanted.FINISH:
        turn.set_group(replace(follower, is_launch_over=True))
        return None
    turn.set_group(replace(follower, failure=follower.failure or event.symptom.detail))
    # The leader decides whether a spare is to blame.
    return replace(event, from_spare=False) if turn.service.primary.substate in _RUNNING else None


def _note_lost_leader(turn: Turn, follower: Follower) -> bool:
    if not follower.is_connected or turn.now - follower.heard_at <= LOST_AFTER:
        return False
    turn.set_group(replace(follower, link_problem=LOST))
    turn.record_link(Reason.NODE_LOST, f"{follower.leader_name} is lost: {LOST}")
    return True


def _stop(turn: Turn, follower: Follower) -> bool:
    if follower.stop_signal is None:
        return False
    may_answer = follower.is_connected or turn.now - follower.heard_at <= _BUSY_LEADER_SILENCE
    is_needed = turn.service.primary.is_serving and may_answer
    if is_needed and turn.now < follower.stops_at:
        return False
    turn.send(0, StopAsked(follower.stop_signal))
    return True


def _clean_up(turn: Turn, follower: Follower) -> bool:
    engine, order = turn.service.primary, follower.order
    if order is None or engine.substate not in _WITH_PROCESSES:
        return False
    has_failed = engine.substate is SubState.OBSERVING and not engine.paused
    if follower.is_launch_over or order.wanted in {Wanted.END, Wanted.EXIT}:
        verdict = None if follower.is_launch_over else order.verdict
        why = f"{follower.leader_name} has ended the launch"
        detail = f"{why}, and is {verdict.response}" if verdict else why
        command = CleanUpOrdered(detail, verdict.fault if verdict else None)
    elif not follower.is_connected and (has_failed or order.wanted is Wanted.FINISH):
        command = CleanUpOrdered(f"ending the launch without {follower.leader_name}, which is lost")
        follower = replace(follower, failure=follower.failure or "it has ended its processes")
    else:
        return False
    turn.set_group(replace(follower, is_launch_over=True))
    turn.send(0, command)
    return True


def _diagnose(turn: Turn, follower: Follower) -> bool:
    engine, order = turn.service.primary, follower.order
    if not (order and order.wanted is Wanted.DIAGNOSE and engine.substate in _RUNNING):
        return False
    if follower.finding:
        return False
    symptom = Symptom(Reason.NODE_FAILED, f"{follower.leader_name} reports that the launch failed")
    turn.send(0, Faulted(engine.launch, symptom))
    return True


def _exit(turn: Turn, follower: Follower) -> bool:
    service, order = turn.service, follower.order
    if not (order and order.wanted is Wanted.EXIT and service.primary.substate is SubState.DOWN):
        return False
    if not order.exit_code:
        turn.send(0, StopAsked(f"`stop` on {follower.leader_name}"))
        return True
    detail = f"{follower.leader_name} has given up, so every node exits"
    unknown = plain_diagnosis(FaultKind.NODE_LOST, None, detail)
    fault = order.verdict.fault if order.verdict else unknown
    remedy = Remedy(Action.STOP, Reason.LEADER_GAVE_UP, detail, fault, service.history)
    turn.send(0, GiveUpOrdered(replace(remedy, exit_code=order.exit_code), is_new_fault=False))
    return True


def _join(turn: Turn, follower: Follower) -> bool:
    engine, order = turn.service.primary, follower.order
    if order is None or follower.is_launch_over or engine.substate is not SubState.DOWN:
        return False
    if (rungs := _own_rungs(engine, order)) is None:
        fault = plain_diagnosis(FaultKind.INVALID_CONFIG, None, _UNKNOWN_STEP)
        follower = replace(follower, failure=_UNKNOWN_STEP, finding=Finding(fault, Relevance.CAUSE))
        turn.set_group(replace(follower, is_launch_over=True))
        return True
    start, number = order.start, order.launch.number
    turn.send(
        0, JoinOrdered(number, rungs, start.version, start.may_use_spare, start.spare_failure)
    )
    return True


def _own_rungs(engine: InstanceState, order: GroupOrder) -> tuple[Rung, ...] | None:
    rungs = []
    for rung in order.start.rungs:
        changes = [engine.command.from_peer(c, engine.settings.rules) for c in rung.changes]
        if None in changes:
            return None
        rungs.append(Rung(tuple(filter(None, changes)), rung.cause))
    return tuple(rungs)


def _wait(turn: Turn, follower: Follower) -> bool:
    """While the leader answers, it is the leader's limit that counts."""
    service = turn.service
    nodes = nodes_of(service, follower) if service.primary.substate is SubState.DOWN else ()
    missing = [node for node in nodes if node.problem]
    is_refused = follower.order is not None and follower.order.refusal is not None
    return node_wait.follow(turn, follower, missing, is_refused or not follower.is_connected)
