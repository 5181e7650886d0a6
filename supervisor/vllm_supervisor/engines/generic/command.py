"""A command whose flags are not known. It is restarted, and never rewritten."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_supervisor.core.command import Change, Command, StepTraits
from vllm_supervisor.engines.generic.shell import shell_around_vllm
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.nodes import spans_nodes
from vllm_supervisor.model.records import Diagnosis, SiteRule
from vllm_supervisor.model.values import Plan

# The log rules are vLLM's, and their texts can name its flags. Docker's flags fit any engine.
_NAMES_A_VLLM_OPTION = re.compile(r"(?<![\w-])(?:--(?!gpus|ipc|shm-size)|VLLM_)\w")


@dataclass(frozen=True)
class GenericCommand(Command):
    program: tuple[str, ...]

    @property
    def argv(self) -> tuple[str, ...]:
        return self.program

    @property
    def environ(self) -> Mapping[str, str]:
        return {}

    @property
    def hints(self) -> Arguments:
        """The words as vLLM would read them. Most servers spell --port and --api-key alike."""
        words = (part.strip("'\";") for word in self.program[1:] for part in word.split())
        # In another program's command line, -n is not a count of nodes.
        words = ("--other" if word == "-n" else word for word in words if word != "--")
        return Arguments(tuple(words))

    @property
    def spans_nodes(self) -> bool:
        return spans_nodes(self.hints)

    @property
    def wrapped_vllm_hint(self) -> str | None:
        """Say where to put the supervisor, if this is a shell whose script starts vLLM."""
        if (shell := shell_around_vllm(self.program)) is None:
            return None
        return (
            f"to get steps and the proxy, run {shell} without the supervisor, and change "
            "`vllm serve …` inside its script to `exec vllm-supervisor serve …`"
        )

    @property
    def steps(self) -> Mapping[str, StepTraits]:
        return {}

    def plan_for(self, fault: Diagnosis, ladder: Plan) -> Plan:
        return ladder

    def propose(self, step: str, fault: Diagnosis, is_taken: bool) -> Change | None:
        return None

    def accepts(self, change: Change) -> bool:
        return False

    def with_change(self, change: Change) -> "GenericCommand":
        return self

    def with_rule(self, rule: SiteRule) -> "GenericCommand":
        return self

    def changes_from(self, original: Command) -> tuple[str, ...]:
        return ()

    def at_version(self, version: str | None) -> "GenericCommand":
        return self

    def advise(self, fault: Diagnosis) -> Diagnosis:
        if "site_rule" in fault.facts:  # That advice is the operator's own.
            return fault
        advice = tuple(line for line in fault.advice if not _NAMES_A_VLLM_OPTION.search(line))
        traits, explanation = fault.kind.traits, fault.explanation
        if _NAMES_A_VLLM_OPTION.search(explanation):
            explanation = traits.explanation
        return replace(fault, explanation=explanation, advice=advice or traits.advice)
