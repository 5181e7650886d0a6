"""Decides when each request may go to the engine."""

import asyncio
import itertools
from bisect import insort
from collections.abc import Callable
from dataclasses import dataclass, field

from vllm_supervisor.relay.asking import Asking
from vllm_supervisor.relay.court import Court
from vllm_supervisor.relay.events import RefusalError
from vllm_supervisor.report.traffic import Traffic
from vllm_supervisor.vocabulary import Culprit, Fate, Kind, Transition
from vllm_supervisor.waiting import within

_RELEASE_EVERY = 0.005
_LONGEST_TRIALS = 90.0
"""In all, per release. Everyone else waits meanwhile."""
_LOOK_EVERY = 0.25
_arrivals = itertools.count()


@dataclass(eq=False)
class Ticket:
    asking: Asking
    number: int = field(default_factory=lambda: next(_arrivals))
    spell: int | None = None
    """Of serving, in which it was last let through."""
    admitted_at: float = 0.0
    is_streaming: bool = False
    """It has begun to get tokens from this engine."""
    called: asyncio.Event = field(default_factory=asyncio.Event)
    cleared: asyncio.Event = field(default_factory=asyncio.Event)


class Gate:
    def __init__(
        self,
        traffic: Traffic,
        most_held: int,
        last_kind: Callable[[], Kind],
        signs_of_work: Callable[[], int],
    ) -> None:
        """`signs_of_work` asks for one, and gives the count so far."""
        self._signs_of_work = signs_of_work
        self.is_open = False
        self._traffic = traffic
        self._most_held = most_held
        self._last_kind = last_kind
        self._clock = asyncio.get_running_loop().time
        self._court = Court()
        self._why_shut: str | None = "The engine is starting."
        self._spell = 0
        self._closed = asyncio.Event()
        self._waiting: list[Ticket] = []
        self._flying: set[Ticket] = set()
        self._alone: Ticket | None = None
        self._releasing: asyncio.Task[None] | None = None
        self._newcomers = 0

    @property
    def held(self) -> int:
        return len(self._waiting)

    @property
    def has_unseen_work(self) -> bool:
        """Whether the engine may be busy with answers that come only whole."""
        return bool(self._flying) and not any(ticket.is_streaming for ticket in self._flying)

    @property
    def is_idle(self) -> bool:
        return not self._flying

    def open(self) -> None:
        if not self.is_open:
            self.is_open, self._why_shut, self._closed = True, None, asyncio.Event()
            self._spell += 1
            self._release_soon()

    def close(self, fault: Transition | None = None) -> Culprit | None:
        """Hold requests from now on. After a fault, those in flight are under suspicion."""
        was_open, alone = self.is_open, self._alone
        self.is_open, self._alone = False, None
        self._closed.set()
        if self._releasing:
            self._releasing.cancel()
            self._releasing = None
        if not (was_open and fault and fault.symptom):
            return None
        now, failed_at = self._clock(), fault.at - fault.symptom.unnoticed_for
        suspects = [t for t in self._flying if t.spell == self._spell and t.asking.fingerprint]
        ages = {t.asking.fingerprint or "": failed_at - t.admitted_at for t in suspects}
        self._court.strike(ages, fault.attempt, now)
        if alone and not alone.cleared.is_set():
            return self._court.convict(alone.asking.fingerprint or "", alone.asking.shape, now)
        return None

    def shut(self, why: str) -> None:
        """No engine is on its way, so nobody waits."""
        self.close()
        self._why_shut = why
        for ticket in self._waiting:
            ticket.called.set()

    def forget(self) -> None:
        self._court = Court()

    def unavailable(self, why: str | None = None) -> RefusalError:
        kind = self._last_kind()
        why = why or self._why_shut or "The engine is restarting."
        if kind is Kind.NONE:
            return RefusalError(why, "engine_unavailable")
        return RefusalError(f"{why} Its last fault was {kind}.", str(kind))

    def check(self, ticket: Ticket) -> None:
        if self._court.is_guilty(ticket.asking.fingerprint, self._clock()):
            message = "This request has crashed the engine three times, and is refused for an hour."
            raise RefusalError(message, "request_crashes_engine", 422)
        if self._why_shut:
            raise self.unavailable()

    def enter(self, ticket: Ticket) -> bool:
        """Whether it may go at once. If not, it waits to be called."""
        self.check(ticket)
        ticket.called.clear()
        if self.is_open and not (self._releasing or self._trial_length(ticket)):
            self._admit(ticket)
            return True
        if ticket.spell is None:
            if self.held >= self._most_held:
                raise self.unavailable(
                    "The engine is restarting, and too many requests are waiting."
                )
            self._traffic.count(Fate.HELD)
        insort(self._waiting, ticket, key=lambda waiter: waiter.number)
        self._newcomers += self.is_open
        self._release_soon()
        return False

    def leave(self, ticket: Ticket) -> None:
        self._flying.discard(ticket)
        if ticket in self._waiting:
            self._waiting.remove(ticket)
        ticket.cleared.set()

    def acquit(self, ticket: Ticket) -> None:
        if not self.has_lost(ticket):
            self._court.acquit(ticket.asking.fingerprint)
            ticket.cleared.set()

    def has_lost(self, ticket: Ticket) -> bool:
        """Whether the engine that took this request has failed or is being stopped."""
        return not self.is_open or ticket.spell != self._spell

    async def until_closed(self) -> None:
        await self._closed.wait()

    def _admit(self, ticket: Ticket) -> None:
        ticket.spell, ticket.admitted_at, ticket.is_streaming = self._spell, self._clock(), False
        ticket.cleared.clear()
        ticket.called.set()
        self._flying.add(ticket)

    def _trial_length(self, ticket: Ticket) -> float | None:
        return self._court.trial_length(ticket.asking.fingerprint, self._clock())

    def _release_soon(self) -> None:
        if self.is_open and self._waiting and not self._releasing:
            self._releasing = asyncio.create_task(self._release())

    async def _release(self) -> None:
        deadline = self._clock() + _LONGEST_TRIALS
        while self._waiting:
            suspects = filter(self._trial_length, self._waiting if self._clock() < deadline else ())
            if suspect := next(suspects, None):
                await self._try(suspect, deadline - self._clock())
                continue
            # One of the backlog per turn, on top of what has come since, so that it always shrinks.
            count, self._newcomers = 1 + self._newcomers, 0
            for ticket in self._waiting[:count]:
                self._admit(ticket)
            del self._waiting[:count]
            await asyncio.sleep(_RELEASE_EVERY)
        self._releasing = None

    async def _try(self, suspect: Ticket, time_left: float) -> None:
        self._waiting.remove(suspect)
        self._alone = suspect
        self._admit(suspect)
        if not await within(
            min(self._trial_length(suspect) or 0, time_left), suspect.cleared.wait()
        ):
            # It may have hung the engine, which takes a hang-timeout to prove.
            before = self._signs_of_work()
            while not await within(_LOOK_EVERY, suspect.cleared.wait()):
                if self._signs_of_work() != before:
                    self.acquit(suspect)
        self._alone, self._newcomers = None, 0
