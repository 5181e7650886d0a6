"""Describes vLLM's log to the log reader."""

from vllm_supervisor.engines.vllm.logs.facts import gather_facts, refine
from vllm_supervisor.engines.vllm.logs.lines import LINE_FORMAT, MARKERS, SIGNS, is_routine
from vllm_supervisor.engines.vllm.logs.rules import RULES
from vllm_supervisor.logs.dialect import LogDialect

VLLM_LOGS = LogDialect(
    signs=SIGNS,
    line_format=LINE_FORMAT,
    markers=MARKERS,
    rules=RULES,
    is_routine=is_routine,
    gather_facts=gather_facts,
    refine=refine,
)
