"""The `diagnose` and `check` commands."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace

from vllm_supervisor.checkpoint import reader
from vllm_supervisor.cli.parser import Parser
from vllm_supervisor.cli.saved_log import read_log
from vllm_supervisor.core.remedy.choose import first_action
from vllm_supervisor.engines.saved_logs import DEFAULT_ENGINE
from vllm_supervisor.logs.explain import without_secrets
from vllm_supervisor.logs.reader import LogReader
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.text import printable, secrets_in
from vllm_supervisor.report.diagnosis import describe

_LISTED_FAILURES = 10


def diagnose(words: list[str]) -> int:
    parser = Parser("diagnose", "Find the cause of the last failure in a saved log.")
    parser.add_argument(
        "file", nargs="?", help="Read this log file. With - or no file, read standard input."
    )
    parser.add_argument(
        "--supervisor-config", metavar="FILE", help="Apply the site rules in this settings file."
    )
    options = parser.parse_args(words)
    if options.file in {None, "-"} and (
        sys.stdin is None or (options.file is None and os.isatty(0))
    ):
        raise UsageError("diagnose: name a log file, or pipe one in")

    settings = _settings(options.supervisor_config)
    engine, chunks = read_log(options.file or "-")
    reader = LogReader(engine.logs, secrets_in(os.environ), site_rules=settings.rules)
    for chunk in chunks:
        reader.feed("log", chunk)
    last, others, count = reader.diagnose(), list(reader.failures), reader.failure_count
    if last.kind is FaultKind.NONE and others:
        last, count = others.pop(), count - 1
        last = replace(last, explanation=f"{last.explanation} A later launch shows no failure.")
    elif last.kind is FaultKind.NONE and not reader.saw_engine:
        hint = (
            "No line looks like an engine's. Is this the right file, with both stdout and stderr?"
        )
        last = replace(last, explanation=f"{last.explanation} {hint}")
    command = engine.command_of(last)
    last = replace(last, action=first_action(last, command, settings))
    _show(command.advise(last), options.json, others, count)
    return ExitCode.OK


def check(words: list[str]) -> int:
    parser = Parser(
        "check", "Check a checkpoint without loading it. The exit code is 78 if it has a problem."
    )
    parser.add_argument(
        "model", help="Check this folder, or this model in the local Hugging Face cache."
    )
    parser.add_argument(
        "--revision",
        default="main",
        help="Check this cached branch, tag or commit (default: main).",
    )
    parser.add_argument(
        "--download-dir", help="Look in this cache folder instead of the default one."
    )
    options = parser.parse_args(words)
    if not options.model:
        raise UsageError("check: the model's name is empty")

    path = reader.locate(options.model, os.environ, options.revision, options.download_dir)
    found = reader.check(path) if path else reader.not_found(options.model)
    command = DEFAULT_ENGINE.command_of(found)
    found = replace(found, action=first_action(found, command, Settings()))
    _show(without_secrets(found, secrets_in(os.environ)), options.json)
    return ExitCode.OK if found.kind is FaultKind.NONE else ExitCode.INCURABLE


def _settings(config: str | None) -> Settings:
    if config is None:
        return Settings()
    # The settings import pydantic, which doubles this command's memory use and start-up time.
    from vllm_supervisor.settings.loader import load

    return load({"config": config}).settings


def _show(
    found: Diagnosis, as_json: bool, others: Sequence[Diagnosis] = (), count: int = 0
) -> None:
    document = asdict(found)
    if as_json:
        brief = ("kind", "phase", "root_cause", "line")
        listed = [{name: getattr(other, name) for name in brief} for other in others]
        print(json.dumps(document | {"earlier_failures": listed, "earlier_failure_count": count}))
        return
    print("\n".join(describe(document)))
    if others:
        print(f"\nEarlier failures in this log: {count}")
        for other in others[-_LISTED_FAILURES:]:
            print(printable(f"  line {other.line}: {other.kind}: {other.root_cause}"[:160]))
