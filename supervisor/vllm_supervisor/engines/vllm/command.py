"""A command that starts vLLM: how to recognise one, and how the steps rewrite it."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_supervisor.core.command import Change, Changes
from vllm_supervisor.engines.common.command import EngineCommand
from vllm_supervisor.engines.common.program import Launcher
from vllm_supervisor.engines.vllm import flags, libraries, nodes, releases, steps, switches
from vllm_supervisor.engines.vllm.advice import advise, left_to_try
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.steps import STEPS, Situation, Step
from vllm_supervisor.engines.vllm.version import KNOWN
from vllm_supervisor.model.records import Diagnosis, SiteRule
from vllm_supervisor.model.values import Plan

LAUNCHER = Launcher(
    "vllm",
    "vllm.entrypoints.cli.main",
    re.compile(r"vllm\.entrypoints\.[\w.]*(?:api_server(?:\.entry)?|grpc_server)"),
)
# Marlin keeps activations at 16 bits, and these may not. An operator may have chosen it for that.
_AWAY_FROM_MARLIN = {
    "marlin_linear": ("cutlass_linear", "triton_linear"),
    "marlin_moe": ("cutlass_moe", "triton_moe"),
}


@dataclass(frozen=True)
class VllmCommand(EngineCommand[Arguments]):
    is_for_cpu: bool = field(default=False, compare=False)
    """True if the installed vLLM is the build for CPUs."""

    @property
    def spans_nodes(self) -> bool:
        return nodes.spans_nodes(self.arguments)

    @property
    def steps(self) -> Mapping[str, Step]:
        return STEPS

    def plan_for(self, fault: Diagnosis, ladder: Plan) -> Plan:
        return steps.plan_for(self._situation(fault), ladder)

    def targeted_plan(self, fault: Diagnosis, tried: Collection[str]) -> Plan:
        chosen = [step for step in _AWAY_FROM_MARLIN if self._has(step)]
        barred = {step for marlin in chosen for step in _AWAY_FROM_MARLIN[marlin]}
        return tuple(rung for rung in steps.targeted_plan(fault, tried) if barred.isdisjoint(rung))

    def propose(self, step: str, fault: Diagnosis, is_taken: bool) -> Change | None:
        return STEPS[step].propose(step, self._situation(fault), is_taken)

    def accepts(self, change: Change) -> bool:
        return change.step in STEPS and STEPS[change.step].accepts(change.value)

    def first_rung(self, fault: Diagnosis, rungs: Sequence[Changes]) -> Changes:
        return steps.first_rung(fault, rungs)

    def with_change(self, change: Change) -> "VllmCommand":
        step, value = STEPS[change.step], change.value
        version, in_force = self.arguments.version, self.variables_in_force
        fixed = step.switches(version, in_force)
        computed = step.variables(value, self.inherited).items()
        wanted = {name: text for name, text in computed if not releases.lacks(version, name)}
        wanted |= switches.variables_of(fixed)
        wanted |= nodes.variables_for_ray(self.arguments, wanted, in_force)
        return self.edited(
            switches.edited_by(fixed, step.edit(self.arguments, value)),
            {name: text for name, text in wanted.items() if in_force.get(name) != text},
        )

    def with_rule(self, rule: SiteRule) -> "VllmCommand":
        return self.edited(self.arguments.with_words(rule.flags), rule.env)

    def at_version(self, version: str | None) -> "VllmCommand":
        if version is None:
            return self
        arguments = replace(self.arguments, version=KNOWN.nearest(version))
        is_for_cpu = self.is_for_cpu or version.endswith("+cpu")  # The log leaves that part out.
        return replace(self, arguments=arguments, is_for_cpu=is_for_cpu)

    def advise(self, fault: Diagnosis) -> Diagnosis:
        proposed = (self.propose(step, fault, False) for (step,) in libraries.plan_for(fault, ()))
        cures = [change for change in proposed if change and self.with_change(change) != self]
        return advise(self._situation(fault), cures)

    def advice_left(self, advice: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
        taken = [name for name, step in STEPS.items() if not step.value_type and self._has(name)]
        environ = self.environ_over({**environ, **self.variables})
        return left_to_try(advice, self.arguments, environ, taken)

    def _has(self, step: str) -> bool:
        return self.with_change(Change(step)) == self

    def _situation(self, fault: Diagnosis) -> Situation:
        return Situation(self.arguments, fault, self.fresh_cache, self.inherited)


PLAIN_COMMAND = VllmCommand(("vllm", "serve"), Arguments(()))


def logged_command(fault: Diagnosis) -> VllmCommand:
    """Return a command with what a saved log shows of the real one, for choosing a step."""
    failed = {library.name for library in libraries.named_in(fault)}
    words: list[str] = []
    if libraries.DRAFT_MODEL in failed:
        words += [flags.SPECULATIVE_CONFIG.name, '{"method":"draft_model"}']
    if libraries.CUSTOM_ALL_REDUCE in failed:
        words += [flags.TENSOR_PARALLEL_SIZE.name, "2"]
    command = replace(PLAIN_COMMAND, arguments=Arguments(tuple(words)))
    return command.at_version(str(fault.facts.get("version", "")))


def recognise(argv: Sequence[str]) -> VllmCommand | None:
    program = LAUNCHER.program_in(argv)
    return VllmCommand(program, Arguments(tuple(argv[len(program) :]))) if program else None
