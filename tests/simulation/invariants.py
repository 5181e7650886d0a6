"""The promises that must hold in every run. They are judged by what the model knows to be true."""

from tests.simulation.clock import now
from tests.simulation.engine import speed_ratio_of
from tests.simulation.scenario import (
    CANNOT_LOAD,
    COMMAND,
    HOUR,
    NEVER_ANSWERED_BY_A_STEP,
    SHOWS_STEP,
)
from vllm_supervisor.core.machine.events import SpeedMeasured
from vllm_supervisor.core.machine.table import TABLE, Drop, Dropped
from vllm_supervisor.core.service.events import CancelReloadAsked, ReloadAsked
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Reason, StandbyState, State
from vllm_supervisor.report.cure import cure_of

_LARGEST_ERROR_OF_A_COST = 0.3
_LAUNCHES = {Reason.LAUNCHED, Reason.RELAUNCHED}


class ViolationError(Exception):
    pass


def require(is_true, violation):
    if not is_true:
        raise ViolationError(violation)


class Invariants:
    def __init__(self, scenario):
        self._scenario = scenario
        self._settings = scenario.settings
        self._may_be_ended = set()
        self._completed = set()
        """Each prompt that has completed, with the command line on which it did."""
        self._refused_at = {}
        self._serving_faults = []
        self._launch_record = self._launched_command = None
        self._being_ended = set()
        self._standby_faults = 0
        self._in_flight_at_faults, self._has_broken_a_replica = set(), set()
        self._has_served = False
        self._has_paused = False
        self._pinned = set()
        self._has_pinned = False
        self._good_command, self._new_command = COMMAND, None
        """The operator's last command that has started, and that of a reload in progress."""
        self.restarts = 0
        """The restarts until the cure."""
        self.is_cured = False

    def supervisor_started(self, stored_command):
        require(stored_command == self._good_command, "the stored history is not the last good one")
        if stored_command != COMMAND:
            self._pinned.clear()
        self._good_command, self._new_command = COMMAND, None
        self._refused_at.clear()
        self._has_served = False

    def operator_asked_to_end(self, engines):
        self._may_be_ended.update(engines)

    def pin_changed(self, step, is_pinned):
        self._has_pinned |= is_pinned
        (self._pinned.add if is_pinned else self._pinned.discard)(step)

    def service_stepped(self, before, event, result, engines):
        if isinstance(result, Dropped):
            return require(result.why is not Drop.ILLEGAL, f"an illegal event: {result.detail}")
        after = result[-1].service
        if isinstance(event, SpeedMeasured):
            self._check_cost(after.primary)
        if isinstance(event, ReloadAsked) and after.reload:
            self._new_command = event.setup.command.argv
            if self._settings.standby == "asleep":  # The new launch needs the devices of both.
                self.operator_asked_to_end(engines)
            is_covered = before.standby_state is StandbyState.READY and before.active
            if is_covered and self._settings.standby == "awake" and before.active.is_serving:
                require(after.active, "a reload paused the clients although a standby was ready")
        if after.has_standby or isinstance(event, ReloadAsked | CancelReloadAsked):
            return None
        old = before.primary.substate
        targets = {old, *TABLE[old][type(event)].targets}
        return require(after.primary.substate in targets, "a transition is not in the table")

    def transition_made(self, transition, engine, service):
        require(transition.detail, "a decision gives no reason")
        self._has_served |= transition.state is State.SERVING
        self._check_standby(transition, engine, service)
        self._check_reload(transition, engine, service)
        self._has_paused |= transition.reason is Reason.PAUSED
        self.restarts += transition.reason is Reason.RELAUNCHED and not self.is_cured
        if transition.reason in _LAUNCHES:
            self._launch_record = transition
            self._launched_command = self._new_command or self._good_command
            (launched,) = (each for each in service.engines if each.launch == transition.launch)
            has_pins = self._pinned <= set(launched.steps)
            require(has_pins or self._new_command, "a launch lacks a pinned step")
        if transition.reason is Reason.RESET:
            self._pinned.clear()
        if transition.reason is Reason.STEP_WITHDRAWN:
            withdrawn = transition.detail.partition(",")[0]
            self._pinned = {step for step in self._pinned if step not in withdrawn}
        if transition.reason in {Reason.RESET, Reason.REFUSALS_LIFTED}:
            self._refused_at.clear()
        if transition.symptom:
            self._check_detection(engine)
        if transition.poison_request:
            self._check_refusal(transition.poison_request.fingerprint, engine)

    def engine_launched(self, argv, slot, earlier):
        for other in (engine for engine in earlier if not engine.exited.is_set()):
            require(other.slot != slot, "two launches of one engine overlap")
            is_starting = other.ready_at is None and other.is_healthy
            require(not is_starting or other in self._being_ended, "two engines start at once")
            require(self._scenario.has_room or other.is_standing_by, "a launch has no room")
        wanted = self._launched_command
        require(argv[:7] == wanted[:7], "the model, its dtype or its context has changed")
        require((CANNOT_LOAD in argv) == (CANNOT_LOAD in wanted), "a launch has old arguments")
        for step in self._settings.forbid_steps:
            require(not SHOWS_STEP[step](argv), f"the forbidden step {step} was taken")
        if argv != wanted:
            require("changed:" in self._launch_record.detail, "the flags changed in silence")
            kinds = {engine.failure.fault.kind for engine in earlier if engine.failure}
            is_explained = self._has_pinned or kinds - {*NEVER_ANSWERED_BY_A_STEP}
            require(is_explained, "a step answers a fault that none cures")
            require(not self._settings.observe_only, "observe-only has changed a flag")

    def engine_woken(self, engine, engines):
        is_alone = all(other is engine or other.exited.is_set() for other in engines)
        require(is_alone, "a standby was woken beside another engine")

    def engine_ended(self, engine):
        may_end = engine in self._may_be_ended or engine in self._being_ended
        require(not engine.is_healthy or may_end, "a healthy engine was ended")

    def engine_failed(self, engine, replicas):
        """With one poison request and no other fault, it is the only thing that breaks replicas."""
        others = replicas.engines.values()
        if engine.slot is None and self._scenario.is_simple and self._has_struck(engine):
            require(any(other.is_healthy for other in others), "one request broke every replica")
            is_first = engine.failure.prompt not in self._has_broken_a_replica
            require(is_first, "one request broke two replicas")
            self._has_broken_a_replica.add(engine.failure.prompt)
        elif engine.slot is not None:
            self._in_flight_at_faults |= engine.failure.in_flight

    def request_sent(self, engine):
        require(not engine.is_standing_by, "a request went to a sleeping standby")

    def request_forwarded(self, routing, opened_at):
        is_needed = routing.endpoint is None or routing.is_stalled or now() - opened_at < 0.1
        require(is_needed, "a request left although the engine serves")

    def engine_completed(self, engine, request):
        self._completed.add((request.prompt, engine.argv))

    def request_held(self, new_requests_held):
        require(new_requests_held <= self._settings.max_held, "more than max-held are held")

    def hold_ended(self, seconds_without_engine):
        require(seconds_without_engine <= self._settings.hold_timeout + 1, "a hold was too long")

    def attempt_ended(self, request, answer):
        tokens = answer.tokens
        require(tokens == list(range(len(tokens))), f"{request.prompt} got a wrong answer")
        require(len(answer.models) <= 1, f"{request.prompt} got an answer from two models")
        require(answer.times_sent <= 1 or not request.has_effects, "effects happened twice")
        require(answer.times_sent <= 1 or not request.needs_state, "lost state was asked for")
        if answer.has_left:
            return
        if not answer.error:
            require(len(tokens) == request.tokens, f"{request.prompt} got a cut answer")
        elif answer.error.status == 422:
            since = now() - self._refused_at.get(request.prompt, -HOUR)
            require(since < HOUR, f"{request.prompt} got 422 with no refusal in force")
        elif self._settings.proxy and self._has_served and self._must_recover:
            require(False, f"{request.prompt} noticed a curable fault: {answer.error.message}")

    def settled(self, supervisor):
        """The clients and the operator are done, and the supervisor has had time to recover."""
        if supervisor.proxy:
            queue = supervisor.proxy.dispatcher.queue
            require(not (queue.held or queue.in_flight), "the proxy keeps a request that is gone")
            traffic = supervisor.proxy.dispatcher.traffic(now())
            errors = traffic.outcomes["failed"] + traffic.outcomes["refused"]
            require(errors == supervisor.proxy.errors, "an error is not counted exactly once")
            require(not traffic.carried_over, "a request that has ended is still to be counted")
        if not supervisor.exited.is_set():
            require(supervisor.service.reload is None, "a reload has not ended")
        if not self._scenario.is_simple:
            return
        (fault,), engine = self._scenario.faults, supervisor.engine
        self.is_cured = fault.is_cured_on(engine.argv)
        if self._must_recover:
            require(engine.works, "the supervisor gave up on a curable fault")
        elif self._settings.proxy and fault.prompt and not self._has_completed(fault.prompt):
            require(engine.works, "one request has taken the engine down for good")
            require(engine.argv == COMMAND, "the steps that a poison request caused are kept")
        elif fault.kind is FaultKind.INVALID_CONFIG:
            require(self.restarts == 0, "an incurable start was repeated")

    def cure_has_lasted(self, instance):
        (fault,), found = self._scenario.faults, cure_of(instance, ())
        require(found and all(each.evidence for each in found.findings), "no cure is named")
        named = instance.command_with(instance.history.cures).argv
        require(
            any(SHOWS_STEP[step](named) for step in fault.cures),
            "the wrong step is named as the cure",
        )
        others = instance.command_with(instance.history.unhelpful).argv
        require(not fault.is_cured_on(others), "the cure is said not to have helped")
        require(len(found.findings) == 1, "a step that did not help is named as a cure")

    def restarted_after_the_cure(self, supervisor):
        (fault,), instance, engine = self._scenario.faults, supervisor.instance, supervisor.engine
        require(engine.works and fault.is_cured_on(engine.argv), "a planned start lost the cure")
        if self._settings.standby == "awake" and self._scenario.has_room:
            is_ready = supervisor.service.standby_state is StandbyState.READY
            require(is_ready, "the standby was not renewed")
        require(not instance.history.unhelpful, "a planned start kept steps that did not help")
        has_failed = instance.history.failed_trials > 0
        require(has_failed == bool(fault.also_needs), "a planned start tried without the cure")

    def stop_is_over(self, supervisor):
        require(supervisor.exit_code is ExitCode.OK, "a stop did not end with exit code 0 in time")

    @property
    def _must_recover(self):
        if not self._scenario.is_simple:
            return False
        (fault,) = self._scenario.faults
        is_passing = fault.happens_once and fault.kind is not FaultKind.INVALID_CONFIG
        return is_passing or self._scenario.can_cure(fault)

    def _has_completed(self, prompt):
        """The rest of a resumed answer can be too short to set off the fault."""
        return any(prompt == completed for completed, _ in self._completed)

    def _has_struck(self, replica):
        """A request that had never been here at a fault could not be known as a suspect."""
        return replica.failure.prompt in self._in_flight_at_faults

    def _check_standby(self, transition, engine, service):
        if transition.reason is Reason.STANDBY_ENDED and engine:
            self._being_ended.add(engine)
            is_replaced = service.engines[engine.slot].revision != service.setup.revision
            may_cut = engine in self._may_be_ended or is_replaced or not engine.has_requests
            require(may_cut, "a standby was ended while it had requests")
        if transition.reason is Reason.GAVE_UP:
            require(service.active is None, "the supervisor gave up while an engine served")
        if transition.reason is Reason.STANDBY_FAILED and self._must_recover:
            self._standby_faults += not self.is_cured
            require(self._standby_faults <= 1, "one fault crashed the standby twice")

    def _check_reload(self, transition, engine, service):
        reason = transition.reason
        if reason in {Reason.RELOAD_ASKED, Reason.RELOAD_CANCELLED}:
            self._being_ended.add(engine)
        if reason is Reason.RELOADED:
            require(engine.ready_at is not None, "a reload counts as done without a start")
            self._good_command = self._new_command
            self._pinned.clear()
            self._refused_at.clear()
        if reason in {Reason.RELOADED, Reason.RELOAD_FAILED, Reason.RELOAD_CANCELLED}:
            self._new_command = None
        if reason is Reason.FAILED_OVER:
            require(engine.model == self._good_command[2], "an old model has taken over")

    def _check_cost(self, instance):
        if cost := instance.cost:
            error = cost.ratio / speed_ratio_of(instance.command_with(instance.running).argv) - 1
            require(abs(error) < _LARGEST_ERROR_OF_A_COST, f"the cost is wrong by {error:.0%}")

    def _check_detection(self, engine):
        require(
            engine.failure or engine in self._may_be_ended, "a healthy engine was called failed"
        )
        if engine.ready_at is None or engine.failure is None:
            return
        self._serving_faults.append(engine.failure.fault)
        if not self._has_paused:
            limit = 1.5 * self._settings.hang_timeout + self._settings.probe_interval
            require(now() - engine.failure.at <= limit, "a fault was found late")

    def _check_refusal(self, prompt, engine):
        self._refused_at[prompt] = now()
        failure, fault = engine.failure, engine.failure.fault
        require(failure.in_flight <= {prompt}, f"{prompt} is refused, but did not run alone")
        others = {other for other, argv in self._completed if argv == engine.argv} - {prompt}
        require(others, f"{prompt} is refused, but no other request completes on these flags")
        if failure.prompt == prompt:
            require(not self._scenario.can_cure(fault), f"{prompt} is refused, but a step cures it")
        else:
            # Another fault than the last, during the isolation, looks just like the suspect's own.
            require(self._serving_faults[-2] != fault, f"{prompt} is refused, but is innocent")
