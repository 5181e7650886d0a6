"""Chooses, among the errors of one failure, the error that caused the others."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.logs.errors import Chain, Error, Form
from vllm_supervisor.logs.rules.rule import Rule, Weight
from vllm_supervisor.model.faults import FaultKind

_PROSE = re.compile(r"\b(?:I|[Ww]e|[Mm]y|maybe|anyone|[Tt]hanks)\b(?![/:])|\?$")


class Cause(NamedTuple):
    error: Error
    rule: Rule | None
    """The rule is None if the exception matches no rule."""

    @property
    def kind(self) -> FaultKind:
        return self.rule.kind if self.rule else FaultKind.ENGINE_CRASH

    @property
    def weight(self) -> Weight | None:
        return self.rule.weight if self.rule else None

    @property
    def is_consequence(self) -> bool:
        return self.weight in {Weight.SECONDARY, Weight.WRAPPER}


def choose(errors: Sequence[Error]) -> Cause | None:
    chains: dict[Chain, list[Cause]] = {}
    for error in errors:
        if error.form is Form.LEAD and error.chain.has_exception:
            continue
        chains.setdefault(error.chain, []).append(Cause(error, error.find_rule()))
    causes = [
        min(links, key=lambda cause: (_rank_in_chain(cause), _says_nothing(cause.error)))
        for links in chains.values()
    ]
    # A person's comments and caught exceptions count only if there is no better evidence.
    if any(cause.error.has_fatal_notice and not cause.is_consequence for cause in causes):
        causes = [cause for cause in causes if not _may_be_prose(cause)]
    if any(c.weight is not Weight.WRAPPER and not c.error.was_caught for c in causes):
        causes = [cause for cause in causes if not cause.error.was_caught]
    if any(c.weight is not Weight.WRAPPER and not c.error.is_noise for c in causes):
        causes = [cause for cause in causes if not cause.error.is_noise]
    certain = [cause for cause in causes if cause.weight is Weight.CAUSE]

    # Broken hardware causes many other errors before the driver reports it.
    if hardware := [cause for cause in certain if cause.kind is FaultKind.HARDWARE_FAULT]:
        return hardware[0]
    first = min(causes, key=_rank_in_log, default=None)
    if first is None or first.weight is Weight.CAUSE:
        return _prefer_exception(first, certain)
    # A worker's fault can be logged later than the errors that it caused in other processes.
    if first.weight is None and not first.error.in_worker:
        certain = [cause for cause in certain if cause.error.in_worker]
    elif first.weight is None:
        # If the same worker reports a fatal error later, it survived the first error.
        worker = first.error.record.process
        certain = [
            c for c in certain if c.error.has_fatal_notice and c.error.record.process == worker
        ]
    return (
        _prefer_exception(certain[0], certain) if certain else _death_before(first, causes) or first
    )


def message_without_class(lines: Sequence[Error]) -> Cause | None:
    """Find a known exception's message that was pasted, or printed, without the exception's class.

    Such a line may only quote the message, so it is no proof.
    """
    for line in lines:
        message = line.record.message
        rule = line.dialect.rules.for_exception(message, message, (), was_serving=False)
        if rule and rule.weight is Weight.CAUSE and not rule.is_inferred:
            cause = Cause(line, replace(rule, is_inferred=True, curable=None))
            if not _may_be_prose(cause):
                return cause
    return None


def _death_before(unknown: Cause, causes: Sequence[Cause]) -> Cause | None:
    """A process that has seen its worker die can raise anything while it shuts down."""
    error = unknown.error
    for cause in causes if unknown.rule is None else ():
        is_death = cause.kind is FaultKind.ENGINE_CRASH and cause.weight is Weight.SECONDARY
        is_own = cause.error.in_engine and cause.error.record.process == error.record.process
        if is_death and is_own and cause.error.position < error.position:
            return cause
    return None


def _rank_in_chain(cause: Cause) -> int:
    """Put a known message first, even a late one, because code often wraps a vague exception."""
    if cause.rule is None:
        return 4
    if cause.is_consequence:
        return 5 if cause.weight is Weight.SECONDARY else 6
    return 3 if cause.rule.is_inferred else 1 if cause.weight is Weight.CAUSE else 2


def _says_nothing(error: Error) -> bool:
    return error.is_bare and not error.statement.startswith("assert")


def _rank_in_log(cause: Cause) -> int:
    """Causes of equal rank keep their order, so the first real failure is chosen."""
    if cause.is_consequence:
        return 3 if cause.weight is Weight.SECONDARY else 4
    return 1 if cause.rule or cause.error.in_engine or cause.error.has_fatal_notice else 2


def _may_be_prose(cause: Cause) -> bool:
    """Say whether a person may have written this line around a pasted log.

    Errors from native code have no header either, but they do not use the first person.
    """
    record = cause.error.record
    is_untagged_line = cause.error.form is Form.LINE and not (record.process or record.level)
    return is_untagged_line and bool(_PROSE.search(record.message))


def _prefer_exception(first: Cause | None, certain: Sequence[Cause]) -> Cause | None:
    """If the first cause is a line that only quotes an exception, return that exception."""
    if first is None or first.error.is_exception:
        return first
    same = (c for c in certain if c.error.is_exception and _quotes(first.error, c.error))
    return next(same, first)


def _quotes(line: Error, exception: Error) -> bool:
    message = exception.record.message.partition(": ")[2][:40]
    return bool(message) and message in line.record.message
