"""What the core knows of an engine's command. Each adapter supplies the flags behind it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from zlib import crc32

from vllm_supervisor.model.names import SITE_RULE
from vllm_supervisor.model.records import Diagnosis, SiteRule
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.text import redact, secrets_in
from vllm_supervisor.model.values import Plan

Value = int | float | str | None


@dataclass(frozen=True)
class Change:
    """A step, with the limit, the folder or the site rule that it was taken with."""

    step: str
    value: Value = None

    @property
    def name(self) -> str:
        rule = str(self.value).partition("@")[0]
        return f"{self.step}:{rule}" if self.step == SITE_RULE else self.step


Changes = tuple[Change, ...]


@dataclass(frozen=True, kw_only=True)
class StepTraits:
    """What the choice of a remedy needs to know about a step."""

    is_costly: bool = False
    """True if the step costs so much speed that a rare fault does not justify it."""
    shrinks_cache: bool = False
    """True if the step can leave too little memory for the KV cache."""
    needs_environment: bool = False
    """True if the step relies on something that the machine may lack, such as a writable folder."""
    chooses_backend: bool = False
    """True if the step chooses the library that has its name. That may not fit the model."""


_SITE_RULE_TRAITS = StepTraits(needs_environment=True)


class Command(ABC):
    """An engine's command line, with the variables that steps have set. It never changes."""

    program: tuple[str, ...]
    """The words before the engine's own arguments, such as `env A=1 python -m server`."""

    @property
    @abstractmethod
    def argv(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def environ(self) -> Mapping[str, str]:
        """The variables that steps have set."""

    @property
    @abstractmethod
    def spans_nodes(self) -> bool:
        """True if launches on other nodes take part, so that this one cannot restart alone."""

    def needs_orchestrator(self, settings: Settings) -> bool:
        """True if only a restart of all nodes from outside can launch this command again."""
        return self.spans_nodes and not settings.group_secret

    @property
    @abstractmethod
    def steps(self) -> Mapping[str, StepTraits]:
        """The steps that this engine has, by name. Without steps, a command is never rewritten."""

    @abstractmethod
    def plan_for(self, fault: Diagnosis, ladder: Plan) -> Plan:
        """Return the steps that may cure this fault. `ladder` is the operator's general plan."""

    def targeted_plan(self, fault: Diagnosis, tried: Collection[str]) -> Plan:
        """Return the steps that the error itself points to, such as one that avoids its library.

        They come before any other step, for a fault of any kind. This is the operator's own
        command, and `tried` names the steps that are in force or withdrawn.
        """
        return ()

    @abstractmethod
    def propose(self, step: str, fault: Diagnosis, is_taken: bool) -> Change | None:
        """Return the step with its value, or None if it cannot help against this fault."""

    @abstractmethod
    def accepts(self, change: Change) -> bool:
        """True if this engine has the step, and the value is valid. A stored one may not be."""

    def for_peer(self, change: Change) -> Change:
        """Return the change as another node may get it. A path must not leave this node."""
        return change

    def from_peer(self, change: Change, rules: Sequence[SiteRule]) -> Change | None:
        """Return this node's form of a change that `for_peer` has made, or None if it is wrong."""
        if change.step == SITE_RULE:
            return change if change in map(change_by, rules) else None
        return change if self.accepts(change) and not isinstance(change.value, str) else None

    def first_rung(self, fault: Diagnosis, rungs: Sequence[Changes]) -> Changes:
        """Choose among the rungs of the plan that are still possible. There is at least one."""
        return rungs[0]

    @abstractmethod
    def with_change(self, change: Change) -> "Command":
        """Apply one step. The result equals this command if the step makes no difference."""

    @abstractmethod
    def with_rule(self, rule: SiteRule) -> "Command":
        """Add the flags and the variables of a site rule."""

    @abstractmethod
    def changes_from(self, original: "Command") -> tuple[str, ...]:
        """Return the variables and flags that differ, as they would be typed in a shell."""

    @abstractmethod
    def at_version(self, version: str | None) -> "Command":
        """Return the same command as this release of the engine reads it."""

    @abstractmethod
    def advise(self, fault: Diagnosis) -> Diagnosis:
        """Return the fault with advice that fits this engine."""

    def advice_left(self, advice: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
        """Return the advice without what this command, run with these variables, has already."""
        return tuple(advice)

    def environ_over(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return these variables together with those that `env NAME=value` sets in the command."""
        assignments = (word.partition("=") for word in self.program)
        return {**environ, **{name: value for name, equals, value in assignments if equals}}

    def secrets_in_variables(self, environ: Mapping[str, str]) -> list[str]:
        """A value that `env NAME=value` overrides is still a secret, so both values count."""
        return secrets_in(environ) + secrets_in(self.environ_over({}))

    def traits_of(self, change: Change) -> StepTraits:
        return _SITE_RULE_TRAITS if change.step == SITE_RULE else self.steps[change.step]

    def with_changes(self, changes: Iterable[Change], rules: Sequence[SiteRule] = ()) -> "Command":
        command = self
        for change in changes:
            if change.step == SITE_RULE:
                command = command.with_rule(next(r for r in rules if change_by(r) == change))
            else:
                command = command.with_change(change)
        return command


def change_by(rule: SiteRule) -> Change:
    """An edited rule counts as a new one, which has neither served nor been withdrawn."""
    cure = redact(f"{' '.join(rule.flags)} {sorted(rule.env.items())}", secrets_in(rule.env))
    return Change(SITE_RULE, f"{rule.name}@{crc32(cure.encode(errors='replace')):08x}")
