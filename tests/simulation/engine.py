"""The model of one engine process. It knows the truth that the supervisor has to find out."""

import asyncio
from dataclasses import astuple, dataclass

from tests.simulation.clock import forever, now
from tests.simulation.scenario import CANNOT_LOAD, Condition, Fault, When
from vllm_supervisor.health.core.progress import Decoding, EngineSample, Sample
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Usage

_TOKENS_PER_CHUNK = 16
_SECONDS_PER_CHUNK = 0.25
_LOAD_FAULT = Fault(FaultKind.INVALID_CONFIG, When.START, 3)
_SPARE_FAULT = Fault(FaultKind.ENGINE_CRASH, When.START, 0.5)


def speed_ratio_of(argv):
    """The true cost of a command line, which the supervisor has to measure."""
    return 0.5 if "--enforce-eager" in argv else 1.0


@dataclass(frozen=True)
class Failure:
    fault: Fault
    at: float
    prompt: str | None
    """The prompt of the request that set it off, if one did."""
    in_flight: frozenset[str]


class Engine:
    def __init__(self, world, argv, from_spare, slot=None):
        self.argv = argv
        self.slot = slot
        """It is None for a replica."""
        self.is_standing_by = False
        """True while the supervisor keeps it asleep."""
        self.from_spare = from_spare
        self.launched_at = now()
        self.ready_at = None
        self.failure = None
        self.condition = None
        self.start_ended = asyncio.Event()
        self.exited = asyncio.Event()
        self.ignores_probes = asyncio.Event()
        self.has_generated = asyncio.Event()
        self._decoding = Decoding(0)
        self._world = world
        # A replica has the faults that a request brings along, and no others.
        faults = [fault for fault in world.scenario.faults if slot is not None or fault.prompt]
        self._faults = [fault for fault in faults if not fault.is_cured_on(argv)]
        self._faults += [_LOAD_FAULT] * (CANNOT_LOAD in argv)
        self._computes = asyncio.Event()
        self._requests, self._tasks = {}, {}
        self._tokens = 0
        self._call_later = asyncio.get_running_loop().call_later

        seconds = world.scenario.start_seconds * world.rng.uniform(0.9, 1.1)
        self._call_later(max(4.5, seconds / 3 if from_spare else seconds), self._become_ready)
        self._set_timers(When.START)
        if from_spare and world.scenario.spare_is_broken:
            self._call_later(_SPARE_FAULT.at, self.fail, _SPARE_FAULT)

    @property
    def model(self):
        return self.argv[2]

    @property
    def is_healthy(self):
        return self.failure is None and not self.exited.is_set()

    @property
    def works(self):
        return self._computes.is_set()

    def start_progress(self):
        """Return the lines of output and the usage. A slow start shows only one sign of life."""
        age = int((self.failure.at if self.failure else now()) - self.launched_at)
        shows = self._world.scenario.start_shows
        io, memory = (age * 2**20 * (shows == sign) for sign in ("io", "memory"))
        return age * (shows == "output"), Usage(io, memory, shows == "compiler" and self.is_healthy)

    def sample(self):
        self._tokens += self.condition is Condition.BUSY  # It works for clients that we do not see.
        is_asleep = self.condition is Condition.ASLEEP
        return Sample({"0": EngineSample((self._tokens,), len(self._requests), asleep=is_asleep)})

    def speed_sample(self):
        return Sample({}, decoding=self._decoding)

    async def complete(self, request, first_token, on_tokens, owner=None):
        """Generate an answer from this token on. Return False if the connection breaks."""
        if self.ready_at is None or self.exited.is_set():
            return False
        task = self._world.start(self._generate(request, first_token, on_tokens))
        self._world.invariants.request_sent(self)
        self._requests[task], self._tasks[owner] = request, task
        try:
            await asyncio.wait([task])
            return not task.cancelled()
        finally:
            task.cancel()
            del self._requests[task]
            self._tasks.pop(owner, None)

    def enter(self, condition):
        """Begin a slow period, or end it with None."""
        if not self.is_healthy or self.ready_at is None:
            return
        self.condition = condition
        _switch(self.ignores_probes, condition is not None)
        _switch(self._computes, condition in {None, Condition.BUSY})

    def fail(self, fault, prompt=None):
        if not self.is_healthy or fault in self._world.spent_faults:
            return
        if fault.happens_once:
            self._world.spent_faults.add(fault)
        in_flight = frozenset(r.prompt for task, r in self._requests.items() if not task.done())
        self.failure, self.condition = Failure(fault, now(), prompt, in_flight), None
        name = "a replica" if self.slot is None else f"engine {self.slot}"
        self._world.note(f"{name}: {fault.kind}" + (f", set off by {prompt}" if prompt else ""))
        self._world.invariants.engine_failed(self, self._world.replicas)
        self._computes.clear()
        self.ignores_probes.set()
        self._world.first_start_ended.set()
        if fault.kind is not FaultKind.ENGINE_HANG:
            self.end()

    @property
    def has_requests(self):
        return bool(self._requests)

    def cut_requests(self, owners=None):
        chosen = [task for owner, task in self._tasks.items() if owner in (owners or ())]
        for task in self._requests if owners is None else chosen:
            task.cancel()

    def end(self):
        self._computes.clear()
        self.cut_requests()
        for event in (self.exited, self.start_ended, self.ignores_probes):
            event.set()

    def _become_ready(self):
        if self.is_healthy:
            self.ready_at = now()
            self._computes.set()
            self.start_ended.set()
            self._set_timers(When.TIME)

    def _count(self, tokens):
        """The counters show a lower speed at a higher load. The model's own pace stays the same."""
        load = max(1, len(self._requests))
        seconds = tokens * (1 + load / 8) / 100 / speed_ratio_of(self.argv)
        pairs = zip(
            astuple(self._decoding), (tokens, 0, tokens, seconds, tokens / load), strict=True
        )
        self._decoding = Decoding(*map(sum, pairs))
        self.has_generated.set()

    def _set_timers(self, when, prompt=None):
        faults = self._faults_for(when, prompt)
        return [self._call_later(fault.at, self.fail, fault, prompt) for fault in faults]

    def _faults_for(self, when, prompt):
        return [f for f in self._faults if f.when is when and f.prompt in {None, prompt}]

    async def _generate(self, request, first_token, on_tokens):
        await self._computes.wait()
        timers = self._set_timers(When.REQUEST, request.prompt)
        faults = self._faults_for(When.TOKEN, request.prompt)
        try:
            for first in range(first_token, request.tokens, _TOKENS_PER_CHUNK):
                await asyncio.sleep(_SECONDS_PER_CHUNK)
                await self._computes.wait()
                tokens = range(first, min(first + _TOKENS_PER_CHUNK, request.tokens))
                for fault in (fault for fault in faults if fault.at in tokens):
                    self.fail(fault, request.prompt)
                if not self.is_healthy:
                    await forever()
                self._tokens += len(tokens)
                self._count(len(tokens))
                on_tokens(tokens)
            self._world.invariants.engine_completed(self, request)
        finally:
            for timer in timers:
                timer.cancel()


def _switch(event, is_on):
    (event.set if is_on else event.clear)()
