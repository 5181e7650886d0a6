"""The rules of a group's leader. To its state machine, the whole group is one engine.

A fault of any node is a fault of that engine, and its diagnosis waits for those of all nodes.
A launch waits until every node has said that it has ended the one before.
"""

from collections.abc import Iterator
from dataclasses import replace

from vllm_supervisor.core.group import blame
from vllm_supervisor.core.group.blame import NodeFinding
from vllm_supervisor.core.group.messages import (
    LOST_AFTER,
    Finding,
    GroupOrder,
    LaunchId,
    OrderedRung,
    Report,
    Sender,
    Start,
    Verdict,
    Wanted,
)
from vllm_supervisor.core.group.state import LOST, Gathering, Leader, Peer
from vllm_supervisor.core.machine.events import (
    Diagnosed,
    Faulted,
    Launch,
    LaunchOrdered,
    Ready,
    RelaunchOrdered,
    StopAsked,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.service import node_wait
from vllm_supervisor.core.service.events import (
    AlarmsOutlived,
    ReportReceived,
    ServiceEvent,
    SpareUsed,
)
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.core.service.turn import Turn
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.group import LEADER_RANK, NodeStatus, Relevance
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Symptom

_GATHERING_TIMEOUT = 25.0
"""A node's own diagnosis ends after 20 s."""
_LAST_ORDER_TIMEOUT = 5.0
_REPLACED = "its supervisor was restarted, which ended its part of the engine"
_WANTED = {
    SubState.STARTING: Wanted.RUN,
    SubState.SERVING: Wanted.RUN,
    SubState.CHECKING_SPARE: Wanted.DIAGNOSE,
    SubState.DIAGNOSING: Wanted.DIAGNOSE,
    SubState.OBSERVING: Wanted.DIAGNOSE,
    SubState.RESTARTING: Wanted.FINISH,
    SubState.DRAINING: Wanted.FINISH,
}


def common_order(service: ServiceState, leader: Leader) -> GroupOrder:
    """Return the order for every node that takes part in the current launch."""
    return GroupOrder(
        _launch_id(service, leader),
        _wanted(service, leader),
        leader.start,
        is_serving=service.primary.is_serving,
        is_paused=service.primary.paused,
        alarms_outlived=leader.alarms_outlived,
        verdict=leader.verdict,
        exit_code=service.exit_code or ExitCode.OK,
        nodes=nodes_of(service, leader),
    )


def order_for(service: ServiceState, leader: Leader, receiver: Sender) -> GroupOrder:
    order, peer = common_order(service, leader), leader.peer(receiver.rank)
    if refusal := _refusal(leader, receiver):
        return GroupOrder(order.launch, Wanted.END, nodes=order.nodes, refusal=refusal)
    takes_part = peer is not None and not peer.was_replaced
    return order if takes_part or order.wanted is Wanted.EXIT else replace(order, wanted=Wanted.END)


def nodes_of(service: ServiceState, leader: Leader) -> tuple[NodeStatus, ...]:
    own = NodeStatus(LEADER_RANK, leader.me.host, service.state)
    return (own, *(peer.status for peer in leader.peers))


def take(turn: Turn, leader: Leader, event: ServiceEvent) -> ServiceEvent | None:
    """Return the event as the state machine is to get it, or None if it is not to get it now."""
    engine = turn.service.primary
    match event:
        case ReportReceived(report):
            _take_report(turn, leader, report)
        case SpareUsed(launch):
            turn.set_group(replace(leader, has_used_spare=launch == engine.launch))
        case AlarmsOutlived(launch, counts) if launch == engine.launch:
            turn.set_group(replace(leader, alarms_outlived=counts))
        case StopAsked(is_command=True):
            turn.set_group(replace(leader, stops_all=True))
            return event
        case Faulted(launch) if launch == engine.launch:
            return replace(event, from_spare=_has_used_spare(turn.service, leader))
        case Diagnosed(launch) if launch == engine.launch and _is_diagnosing(turn.service):
            turn.set_group(replace(leader, gathering=Gathering(event, turn.now)))
        case Ready() if any(r and r.failure for _, r in _reports(turn.service, leader)):
            pass  # One data-parallel rank can answer a probe while another is dead.
        case _:
            return event
    return None


def follow_one(turn: Turn, leader: Leader) -> bool:
    """Follow the first rule that applies, and return False if none does."""
    rules = (_note_lost_node, _tell_followers, _end_launch, _conclude, _note_verdict, _launch)
    return any(rule(turn, leader) for rule in rules)


def _take_report(turn: Turn, leader: Leader, report: Report) -> None:
    if (before := leader.peer(report.sender.rank)) is None:
        return
    theirs = report.sender.digests
    names = [name for name, digest in leader.me.digests.items() if theirs.get(name) != digest]
    difference = f"it differs from node 0 in {', '.join(names)}" if names else None
    peer = replace(before, report=report, heard_at=turn.now, is_connected=True)
    turn.set_group(leader.with_peer(replace(peer, difference=difference)))
    if not before.is_connected:
        turn.record_link(Reason.NODE_CONNECTED, f"{peer.name} is connected")


def _note_lost_node(turn: Turn, leader: Leader) -> bool:
    for peer in leader.peers:
        if peer.is_connected and turn.now - peer.heard_at > LOST_AFTER:
            turn.set_group(leader.with_peer(peer := replace(peer, is_connected=False)))
            turn.record_link(Reason.NODE_LOST, f"{peer.name} is lost: {peer.problem}")
            return True
    return False


def _tell_followers(turn: Turn, leader: Leader) -> bool:
    """Put off the exit until the followers have the last order."""
    service = turn.service
    if service.exit_code is None or service.may_exit:
        return False
    if leader.exits_at > turn.now + _LAST_ORDER_TIMEOUT:
        turn.set_group(replace(leader, exits_at=turn.now + _LAST_ORDER_TIMEOUT))
        return True
    must_leave = _wanted(service, leader) is Wanted.EXIT
    reports = (p.report for p in leader.peers if p.report and p.is_connected and not p.difference)
    have_heard = all(r.is_leaving or (r.is_clean and not must_leave) for r in reports)
    if have_heard or turn.now >= leader.exits_at:
        turn.service = replace(service, may_exit=True)
    return turn.service.may_exit


def _end_launch(turn: Turn, leader: Leader) -> bool:
    """End the launch if a node has failed or is leaving. That a node is lost proves nothing."""
    service, engine = turn.service, turn.service.primary
    if _WANTED.get(engine.substate) is not Wanted.RUN:
        return False
    for peer, report in _reports(service, leader):
        if failure := _REPLACED if peer.was_replaced else report and report.failure:
            turn.set_group(replace(leader, first_to_fail=peer.rank))
            symptom = Symptom(Reason.NODE_FAILED, f"{peer.name}: {failure}")
            turn.send(0, Faulted(engine.launch, symptom, _has_used_spare(service, leader)))
            return True
        if report and report.is_leaving:
            detail = f"{peer.name} is being stopped, so the launch ends on all nodes"
            turn.send(0, RelaunchOrdered(Reason.NODE_LEFT, detail))
            return True
    return False


def _conclude(turn: Turn, leader: Leader) -> bool:
    """Give the state machine the first cause, once every node has reported or is lost."""
    service, gathering = turn.service, leader.gathering
    if gathering is None:
        return False
    if not _is_diagnosing(service):
        turn.set_group(replace(leader, gathering=None))
        return True
    own, is_late = gathering.own, turn.now - gathering.since >= _GATHERING_TIMEOUT
    finding = Finding(own.diagnosis, own.relevance, own.reached)
    findings = [NodeFinding(LEADER_RANK, leader.me.host, finding)]
    for peer, report in _reports(service, leader):
        if found := _finding_of(peer, report):
            findings.append(NodeFinding(peer.rank, peer.host, found))
        elif not (is_late or (report and report.is_clean)):
            return False
    cause = blame.first_cause(findings, leader.first_to_fail)
    turn.set_group(replace(leader, gathering=None))
    turn.send(0, replace(own, diagnosis=cause.diagnosis, reached=cause.reached))
    return True


def _launch(turn: Turn, leader: Leader) -> bool:
    service = turn.service
    missing: list[NodeStatus] = []
    if is_down := service.primary.substate is SubState.DOWN:
        missing += _missing_nodes(service, leader)
    if missing or not is_down:
        return node_wait.follow(turn, leader, missing, has_limit=not service.primary.paused)
    turn.send(0, LaunchOrdered())
    effect, engine = turn.decisions[-1].effect, turn.service.primary
    assert isinstance(effect, Launch)
    rungs = (
        OrderedRung(tuple(map(engine.command.for_peer, r.changes)), r.cause) for r in engine.running
    )
    start = Start(
        tuple(rungs), engine.history.vllm_version, effect.may_use_spare, effect.spare_failure
    )
    peers = (replace(peer, member=peer.run) for peer in leader.peers)
    turn.set_group(Leader(leader.me, tuple(peers), start))
    return True


def _note_verdict(turn: Turn, leader: Leader) -> bool:
    """The engine keeps its remedy until it serves, so only this state shows that it is new."""
    engine = turn.service.primary
    if engine.substate is not SubState.TERMINATING or engine.remedy is None:
        return False
    verdict = Verdict(engine.remedy.fault, engine.remedy.detail)
    if verdict == leader.verdict:
        return False
    turn.set_group(replace(leader, verdict=verdict))
    return True


def _missing_nodes(service: ServiceState, leader: Leader) -> Iterator[NodeStatus]:
    for peer, report in _reports(service, leader):
        if peer.problem:
            yield peer.status
        elif report is None:
            yield replace(peer.status, problem="it has not yet confirmed that it is clean")
        elif not report.is_clean:
            yield replace(peer.status, problem="it is still ending its processes")


def _finding_of(peer: Peer, report: Report | None) -> Finding | None:
    if peer.was_replaced:
        return blame.lost_node(_REPLACED, Relevance.FAILURE)
    if report and report.finding:
        return report.finding
    if report and report.is_leaving:
        return blame.lost_node(str(peer.problem), Relevance.FAILURE)
    return None if peer.is_connected else blame.lost_node(LOST, Relevance.SILENCE)


def _refusal(leader: Leader, receiver: Sender) -> str | None:
    if (peer := leader.peer(receiver.rank)) is None:
        return f"the flags of node 0 give the group only {len(leader.peers) + 1} nodes"
    if peer.report is None or peer.report.sender.run != receiver.run:
        return f"another supervisor is node {peer.rank}, on {peer.host}"
    return peer.difference


def _wanted(service: ServiceState, leader: Leader) -> Wanted:
    if service.exit_code is not None and (leader.stops_all or not service.is_stopping):
        return Wanted.EXIT
    return _WANTED.get(service.primary.substate, Wanted.END)


def _is_diagnosing(service: ServiceState) -> bool:
    return service.primary.substate in {SubState.DIAGNOSING, SubState.CHECKING_SPARE}


def _has_used_spare(service: ServiceState, leader: Leader) -> bool:
    reports = (report for _, report in _reports(service, leader) if report)
    return leader.has_used_spare or any(report.has_used_spare for report in reports)


def _reports(service: ServiceState, leader: Leader) -> list[tuple[Peer, Report | None]]:
    launch = _launch_id(service, leader)
    return [(peer, peer.report_on(launch)) for peer in leader.peers]


def _launch_id(service: ServiceState, leader: Leader) -> LaunchId:
    return LaunchId(leader.me.run, service.primary.launch)
