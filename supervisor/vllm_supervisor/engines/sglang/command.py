"""A command that starts SGLang: how to recognise one, and how the steps rewrite it."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_supervisor.core.command import Change, Changes
from vllm_supervisor.engines.common.command import EngineCommand, changed_variables
from vllm_supervisor.engines.common.program import Launcher
from vllm_supervisor.engines.common.steps import is_valid
from vllm_supervisor.engines.sglang import flags, libraries, releases, steps
from vllm_supervisor.engines.sglang.advice import STEPS_TO_TRY, THEN, TRY, advise, in_turn
from vllm_supervisor.engines.sglang.arguments import Arguments, split
from vllm_supervisor.engines.sglang.steps import STEPS, Situation, Step
from vllm_supervisor.model.records import Diagnosis, SiteRule
from vllm_supervisor.model.values import Plan

LAUNCHER = Launcher("sglang", "sglang.cli.main", re.compile(r"sglang\.launch_server"))
_NO_SPECULATION = "no speculation"
HAS_RECIPE = (
    "`sglang serve MODEL` without flags may launch a built-in recipe, which any added flag would "
    "replace. Run it once with --dry-run, and give the supervisor the command that this prints, "
    "with at least one flag"
)


@dataclass(frozen=True)
class SglangCommand(EngineCommand[Arguments]):
    @property
    def may_use_recipe(self) -> bool:
        words = self.arguments.words
        return self.program[-1] == "serve" and len(words) == 1 and not words[0].startswith("-")

    @property
    def spans_nodes(self) -> bool:
        """Under Ray, one launch configures every node."""
        is_on_ray = self.arguments.has(flags.USE_RAY)
        return (self.arguments.number(flags.NNODES) or 1) > 1 and not is_on_ray

    @property
    def steps(self) -> Mapping[str, Step]:
        return {} if self.may_use_recipe else STEPS

    def plan_for(self, fault: Diagnosis, ladder: Plan) -> Plan:
        return steps.plan_for(self._situation(fault), ladder)

    def targeted_plan(self, fault: Diagnosis, tried: Collection[str]) -> Plan:
        return libraries.plan_for(fault)

    def propose(self, step: str, fault: Diagnosis, is_taken: bool) -> Change | None:
        situation = self._situation(fault)
        if is_taken or not STEPS[step].helps(situation):
            return None
        change = Change(step, STEPS[step].computed_value(situation))
        return change if is_valid(change.value, STEPS[step].value_type) else None

    def accepts(self, change: Change) -> bool:
        return change.step in self.steps and is_valid(change.value, STEPS[change.step].value_type)

    def first_rung(self, fault: Diagnosis, rungs: Sequence[Changes]) -> Changes:
        return steps.with_fixed_fraction(self._situation(fault), rungs[0])

    def with_change(self, change: Change) -> "SglangCommand":
        step, in_force = STEPS[change.step], self.variables_in_force
        variables = {
            name: text
            for name, text in step.variables(change.value, self.inherited).items()
            if releases.has(self.arguments.version, name) and in_force.get(name) != text
        }
        return self.edited(step.edit(self.arguments, change.value), variables)

    def with_rule(self, rule: SiteRule) -> "SglangCommand":
        flags_of_rule = () if self.may_use_recipe else rule.flags
        return self.edited(self.arguments.with_words(flags_of_rule), rule.env)

    def at_version(self, version: str | None) -> "SglangCommand":
        if version is None:
            return self
        known = releases.KNOWN.nearest(version)
        return replace(self, arguments=replace(self.arguments, version=known))

    def advise(self, fault: Diagnosis) -> Diagnosis:
        cures = self._settings_of((step for (step,) in libraries.plan_for(fault)), fault)
        usual = self._settings_of(STEPS_TO_TRY.get(fault.kind, ()), fault)
        return advise(fault, cures, [each for each in usual if each not in cures])

    def advice_left(self, advice: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
        left: list[str] = []
        for line in advice:
            if line.startswith(TRY):
                settings = line[len(TRY) : -1].split(THEN)
                left += in_turn([each for each in settings if not self._has(each)])
            else:
                left.append(line)
        return tuple(left)

    def _settings_of(self, names: Iterable[str], fault: Diagnosis) -> list[str]:
        """Return what each of these steps would change, if it would change anything."""
        changes = filter(None, (self.propose(name, fault, False) for name in names))
        settings = (
            _NO_SPECULATION if change.step == "no_speculation" else " ".join(changed)
            for change in changes
            if (changed := self.with_change(change).changes_from(self))
        )
        return list(settings)

    def _has(self, setting: str) -> bool:
        if setting == _NO_SPECULATION:
            return not self.arguments.has(flags.SPECULATION)
        if setting in changed_variables(self.variables, {}):
            return True
        return all(option in self.arguments.options for option in split(setting.split()))

    def _situation(self, fault: Diagnosis) -> Situation:
        return Situation(self.arguments, fault, self.fresh_cache)


def recognise(argv: Sequence[str]) -> SglangCommand | None:
    program = LAUNCHER.program_in(argv)
    return SglangCommand(program, Arguments(tuple(argv[len(program) :]))) if program else None


def logged_command(fault: Diagnosis) -> SglangCommand:
    """Return a command with what a saved log shows of the real one, for choosing a step."""
    words = [flags.MODEL, "model", flags.TP_SIZE, str(fault.facts.get("tensor_parallel_size", 2))]
    if "draft_model" in fault.libraries or "speculation" in fault.facts:
        words += [flags.SPECULATION, "EAGLE"]
    return SglangCommand(("sglang", "serve"), Arguments(tuple(words)))
