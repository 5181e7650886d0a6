"""Lets the leader take each report once, in order, and only while it is new.

Every reply has a ticket, which names the leader's run and the time on its clock. A report counts
only with a recent ticket, so the nodes' clocks need not agree. Within that time, a counter that
only rises rejects what is repeated or late.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from vllm_supervisor.core.group.messages import LOST_AFTER, Sender


@dataclass(frozen=True)
class Ticket:
    leader: str
    issued_at: float


class Admission(Enum):
    TAKEN = auto()
    NEEDS_TICKET = auto()
    """The sender has no recent ticket. It gets one, and sends its report again."""
    REPLAYED = auto()
    NO_PLACE = auto()
    """The group has no such rank, or another supervisor still has it."""


class _Latest(NamedTuple):
    sender: Sender
    counter: int
    at: float


class ReplayGuard:
    def __init__(self, leader: str, size: int) -> None:
        self._leader = leader
        self._size = size
        self._latest: dict[int, _Latest] = {}

    def ticket(self, now: float) -> Ticket:
        return Ticket(self._leader, now)

    def admit(
        self,
        sender: Sender,
        counter: int,
        ticket: Ticket | None,
        now: float,
        is_serving: bool = False,
    ) -> Admission:
        if not (ticket and ticket.leader == self._leader and now - ticket.issued_at <= LOST_AFTER):
            return Admission.NEEDS_TICKET
        latest = self._latest.get(sender.rank)
        if latest and latest.sender.run == sender.run and counter <= latest.counter:
            return Admission.REPLAYED
        is_held = False
        if latest and latest.sender.run != sender.run:
            # By the time that a rank is free, no ticket of its last holder counts any more. And if
            # the engine serves, a silent holder on another host has most likely only lost its link.
            is_elsewhere = is_serving and latest.sender.host != sender.host
            is_held = is_elsewhere or now - latest.at <= LOST_AFTER
        if is_held or not 0 < sender.rank < self._size:
            return Admission.NO_PLACE
        self._latest[sender.rank] = _Latest(sender, counter, now)
        return Admission.TAKEN
