"""Defines what the log reader needs to know about one engine family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from re import Pattern

from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.logs.markers import Markers
from vllm_supervisor.logs.records import LineFormat
from vllm_supervisor.logs.rules.rule import RuleSet
from vllm_supervisor.model.records import Diagnosis


@dataclass(frozen=True, kw_only=True)
class LogDialect:
    signs: Pattern[str]
    """This finds the texts that show a saved log to be from this engine."""
    line_format: LineFormat
    markers: Markers
    rules: RuleSet
    is_routine: Callable[[str], bool]
    """This function says whether a raw line can be skipped while no error is pending.

    The reader calls it for every line of a serving engine, so it must be much faster than parsing.
    """
    gather_facts: Callable[[Facts, str, str], None]
    """This function updates the facts from the message and the source of one record."""
    refine: Callable[[Diagnosis, str, Sequence[str]], Diagnosis]
    """This function improves a diagnosis from the error's text and frames, where no rule can."""
