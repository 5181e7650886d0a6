"""Narrows down which request crashes the engine, while the ladder is being climbed.

Every request that is in flight at a fault is a suspect, and gets a strike: a record of that fault.
Strikes are kept by fingerprint, so a client's own retries add up, and a good answer clears them.
The suspects of the latest fault are ranked by how well they reproduce it, and the next launch gets
them in that order, with gaps between them. So each further fault tells more, and no fault is spent
on the search alone.

The first suspect may be isolated, which means that it runs alone. Only a fault during an isolation
can lead to a refusal, and only under the safest settings, on which other requests have completed.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

REMEMBERED_FOR = 3600.0
MOST_SUSPECTS = 10_000
_MOST_STRIKES = 16
"""A suspect that has been absent from this many faults in a row is forgotten, too."""
_SHORT_ISOLATION = 5.0
"""No isolation is longer until its suspect has met a fault under the safest settings."""
_JUST_ADMITTED = 2.5
_TIMING_NOISE = 0.1
_SAME_TOKEN = 4
"""An engine can fail a few tokens after the last one that reached the client."""


@dataclass
class Run:
    """The time that one request has spent on one engine."""

    fingerprint: str
    began_at: float
    tokens: int = 0
    """How many its client has received, from this engine and from earlier ones."""
    last_token_at: float | None = None
    broke_at: float | None = None
    """When it met an error that may mean the engine's death."""
    left_at: float | None = None


class Isolation(NamedTuple):
    fingerprint: str
    seconds: float
    tokens: int
    """How far the suspect had come at the latest fault."""
    age: float
    is_decisive: bool
    """The settings are the safest, so a fault in this isolation can lead to a refusal."""
    may_interrupt: bool
    """Other requests may be taken off the engine for it."""


@dataclass(frozen=True)
class ReleasePlan:
    """How a new launch gets the suspects."""

    isolation: Isolation | None = None
    delays: Mapping[str, float] = field(default_factory=dict)
    """How long each suspect waits after the isolation, by fingerprint."""


class _Strike(NamedTuple):
    fault: int
    """The number of the fault. Launches that fail to start are not counted."""
    launch: int
    settings: object
    at: float
    age: float
    """How long the request had run when the engine failed."""
    tokens: int


@dataclass(frozen=True)
class _Suspect:
    strikes: tuple[_Strike, ...]

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.is_repeat, _mismatch(self.strikes)

    @property
    def is_repeat(self) -> bool:
        return len(self.strikes) > 1

    @property
    def age(self) -> float:
        return abs(self.strikes[-1].age)


class Suspects:
    def __init__(self, hang_precision: float) -> None:
        """A hang may have begun up to `hang_precision` seconds before the time given for it."""
        self._hang_precision = hang_precision + 1
        self._suspects: dict[str, _Suspect] = {}
        self._faults = 0
        self._latest: list[str] = []
        """The suspects of the latest fault, the likeliest first."""
        self._abandoned: deque[Run] = deque()
        """Runs whose client left while it waited for the engine, which may have been hung."""
        self._last_token_at = 0.0
        self._settings: object = None
        self._longest_answer = -1.0
        """The longest time that a request took to complete on these settings, since the faults."""
        self._may_be_cured = False
        self._serving_since = 0.0
        self._uptime_at_fault = math.inf
        """How long the engine had served at the latest fault."""

    def begin_launch(
        self, settings: object, is_safest: bool, now: float, is_urgent: bool = False
    ) -> ReleasePlan:
        """If `is_urgent`, a first strike makes nobody wait, even under the safest settings."""
        self._serving_since = now
        if settings != self._settings:
            self._settings, self._longest_answer = settings, -1.0
        self._abandoned.clear()
        # After one strike the fault was most likely nobody's, and waiting is seldom worth it.
        may_wait = is_safest and not is_urgent
        ranked = {
            name: suspect
            for name in self._latest
            if (suspect := self._find(name, now))
            and (suspect.is_repeat or (may_wait and suspect.age <= _JUST_ADMITTED))
        }
        if not ranked:
            return ReleasePlan()
        first, *others = ranked
        gaps = (_gap_after(ranked[name], rank) for rank, name in enumerate(others, 2))
        delays = dict(zip(others, accumulate(gaps, initial=0.0), strict=False))
        return ReleasePlan(self._isolation(first, is_safest), delays)

    def record_token(self, run: Run, tokens: int, now: float) -> None:
        run.tokens, run.broke_at = tokens, None
        run.last_token_at = self._last_token_at = now

    def record_answer(self, run: Run, now: float) -> None:
        self._longest_answer = max(self._longest_answer, now - run.began_at)
        suspect = self._suspects.pop(run.fingerprint, None)
        if suspect and suspect.is_repeat and [run.fingerprint] == self._latest[:1]:
            self._may_be_cured = suspect.strikes[-1].settings != self._settings

    def confirm_cure(self, still_open: Iterable[str | None]) -> bool:
        """Return True, once, when the new settings have cured a fault that a request reproduced.

        The first suspect must have completed. It may be innocent, so no other request that was
        in flight at repeated faults may still be open.
        """
        if not self._may_be_cured:
            return False
        suspects = (self._suspects.get(name or "") for name in still_open)
        self._may_be_cured = any(suspect and suspect.is_repeat for suspect in suspects)
        return not self._may_be_cured

    def record_departure(self, run: Run, now: float) -> None:
        """The client has left. If tokens were flowing to it, it had all that it wanted."""
        if run.last_token_at is not None and now - run.last_token_at < 0.5 and not run.broke_at:
            self.clear(run.fingerprint)
            return
        outlived = max(self._last_token_at - self._hang_precision, now - REMEMBERED_FOR)
        while self._abandoned and (self._abandoned[0].left_at or 0) < outlived:
            self._abandoned.popleft()
        if len(self._abandoned) < MOST_SUSPECTS:  # The earliest ones matter most.
            self._abandoned.append(replace(run, left_at=now))

    def record_fault(
        self, in_flight: Iterable[Run], launch: int, failed_at: float, is_hang: bool
    ) -> None:
        left_since = failed_at - (self._hang_precision if is_hang else 0.5)
        runs = [*in_flight, *(run for run in self._abandoned if (run.left_at or 0) >= left_since)]
        failed_at = min([failed_at, *(run.broke_at for run in runs if run.broke_at)])
        moment = failed_at
        if is_hang and any(run.last_token_at for run in runs):
            moment = min(failed_at, self._last_token_at)
        self._faults += 1
        self._uptime_at_fault = failed_at - self._serving_since
        struck: dict[str, _Suspect] = {}
        for run in sorted(runs, key=lambda run: run.began_at):
            # A request that came after the fault cannot have caused it.
            if run.fingerprint not in struck and run.began_at <= failed_at + is_hang:
                age, known = moment - run.began_at, self._find(run.fingerprint, moment)
                strike = _Strike(self._faults, launch, self._settings, failed_at, age, run.tokens)
                strikes = (*known.strikes, strike) if known else (strike,)
                struck[run.fingerprint] = _Suspect(strikes[-_MOST_STRIKES:])

        self._latest = sorted(struck, key=lambda name: struck[name].rank)
        self._may_be_cured = False
        if not any(suspect.is_repeat for suspect in struck.values()):
            self._longest_answer = -1.0
        older = [
            (name, suspect)
            for name, suspect in self._suspects.items()
            if name not in struck and suspect.strikes[-1].fault > self._faults - _MOST_STRIKES
        ]
        self._suspects = dict([*older, *struck.items()][-MOST_SUSPECTS:])

    def others_complete(self, fingerprint: str) -> bool:
        """True if a request has completed on these settings that ran as long as this one did."""
        suspect = self._suspects.get(fingerprint)
        return suspect is not None and all(s.age <= self._longest_answer for s in suspect.strikes)

    def timed_fault_may_come(self, now: float, within: float) -> bool:
        """True if the engine is about to reach the uptime at which it failed last time.

        That fault may come at a certain time after each launch, whichever request is running.
        """
        uptime, at_fault = now - self._serving_since, self._uptime_at_fault
        earliest, latest = at_fault - self._hang_precision, 1.1 * at_fault + _TIMING_NOISE
        return earliest - within <= uptime <= latest

    def launches_of(self, fingerprint: str) -> tuple[int, ...]:
        """The launches that have failed with this request in flight."""
        suspect = self._suspects.get(fingerprint)
        return tuple(strike.launch for strike in suspect.strikes) if suspect else ()

    def clear(self, fingerprint: str) -> None:
        """Forget a request's strikes. This proves no cure."""
        self._suspects.pop(fingerprint, None)

    def _find(self, fingerprint: str, now: float) -> _Suspect | None:
        suspect = self._suspects.get(fingerprint)
        return suspect if suspect and now - suspect.strikes[-1].at < REMEMBERED_FOR else None

    def _isolation(self, fingerprint: str, is_safest: bool) -> Isolation:
        suspect = self._suspects[fingerprint]
        latest, seconds = suspect.strikes[-1], _time_to_fault(suspect)
        # Everyone else waits for an isolation, and the new settings may well be the cure.
        if not (is_safest and latest.settings == self._settings):
            seconds = min(seconds, _SHORT_ISOLATION)
        may_interrupt = is_safest and suspect.is_repeat
        return Isolation(fingerprint, seconds, latest.tokens, suspect.age, is_safest, may_interrupt)


def _mismatch(strikes: tuple[_Strike, ...]) -> float:
    """Return how badly the strikes fit the idea that the request caused them. Lower is better.

    A poison request causes the fault at the same age each time, or each time soon after it is
    admitted. One whose answer has advanced can only be of the first sort.
    """
    if len(strikes) == 1:
        return abs(strikes[0].age)  # The last one that was admitted comes first.
    at_same_age = on_admission = 0.0
    for before, after in pairwise(strikes):
        has_advanced = after.tokens > before.tokens + _SAME_TOKEN
        is_at_same_token = before.tokens > 0 and abs(after.tokens - before.tokens) <= _SAME_TOKEN
        # A fault that came without this request is strong evidence for its innocence.
        either = 4.0 * (after.fault > before.fault + 1) - 1.0 * is_at_same_token
        at_same_age += either + _surprise(after.age - before.age)
        on_admission += either + _surprise(after.age) + (4.0 if has_advanced else 0.5)
    return min(at_same_age, on_admission)


def _surprise(seconds: float) -> float:
    """This is negative for a close fit. It grows slowly, so that one odd launch counts little."""
    return math.log1p(abs(seconds) / _TIMING_NOISE) - 2.0


def _time_to_fault(suspect: _Suspect) -> float:
    return 1.0 + 1.5 * suspect.age


def _gap_after(suspect: _Suspect, rank: int) -> float:
    """The gaps shrink with the rank, so those of a thousand suspects add up to half a minute."""
    if suspect.is_repeat:
        return min(_time_to_fault(suspect), _SHORT_ISOLATION / rank)
    return 1.5 * suspect.age / rank
