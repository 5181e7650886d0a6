"""The `events` command. It reads the stored events, so it works without a supervisor."""

import json
from collections.abc import Iterator

from vllm_supervisor.cli.finding import Search, parser_for
from vllm_supervisor.cli.output import print_lines, warn
from vllm_supervisor.cli.stored_logs import stored_logs
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.report.incident import parse_time
from vllm_supervisor.report.log import as_text
from vllm_supervisor.settings.loader import load
from vllm_supervisor.storage.log_events import decode_event, events_folder
from vllm_supervisor.storage.log_parts import PartReader


def events(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for("events", "Show what the supervisor has seen and done.")
    parser.add_argument(
        "--follow", "-f", action="store_true", help="Show new events until the supervisor exits."
    )
    options = parser.parse_args(words)
    with stored_logs(Search(load(flags).settings, options.port)) as stored:
        folder = events_folder(stored.folder)
        if not (folder.is_dir() or (options.follow and stored.supervisor)):
            raise stored.nothing_stored_error("events")
        reader = PartReader(folder)
        for _ in stored.rounds(options.follow):
            print_lines(_shown(reader.read(), options.json))
    return ExitCode.OK


def _shown(lines: list[str | None], as_json: bool) -> Iterator[str]:
    unreadable = 0
    for line in lines:
        if line is None:
            warn("some older events have been deleted")
        elif shown := _render(line, as_json):
            yield from shown.split("\n")
        else:
            unreadable += 1
    if unreadable:
        warn(f"left out {unreadable} of the events, which are damaged or from a newer release")


def _render(line: str, as_json: bool) -> str | None:
    if (event := decode_event(line)) is None:
        return None
    if as_json:
        return json.dumps(event)
    try:
        local = parse_time(event["timestamp"]).astimezone()
        return as_text(event | {"timestamp": f"{local:%F %T}"})
    except (AttributeError, KeyError, TypeError, ValueError):  # Someone has edited the file.
        return None
