"""The `logs` command. It reads the stored output, so it works without a supervisor."""

import json
import time
from datetime import datetime
from pathlib import Path

from vllm_supervisor.cli.finding import Search, parser_for
from vllm_supervisor.cli.output import print_lines, remark
from vllm_supervisor.cli.stored_logs import StoredLogs, stored_logs
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.names import Reason
from vllm_supervisor.settings.loader import load
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.launches import StoredLaunch, stored_launches
from vllm_supervisor.storage.log_events import decode_event, events_folder
from vllm_supervisor.storage.log_parts import PartReader
from vllm_supervisor.storage.log_text import note

_WAIT_FOR_LAST_LINES = 5.0
"""After a failover, `--follow` stays this long with an engine that has not ended."""
_TAKES_REQUESTS = {Reason.LAUNCHED, Reason.RELAUNCHED, Reason.READY}
_TAKES_REQUESTS |= {Reason.FAILED_OVER, Reason.SWITCHED_BACK}


def logs(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "logs", "Show the output of the engine that takes requests, without secrets or prompts."
    )
    parser.add_argument(
        "--previous", "-p", action="store_true", help="Show the latest launch that has ended."
    )
    parser.add_argument(
        "--follow",
        "-f",
        action="store_true",
        help="Show new output, also that of later launches, until the supervisor exits.",
    )
    options = parser.parse_args(words)
    with stored_logs(Search(load(flags).settings, options.port)) as stored:
        launches = _launches(stored)
        first = _previous(launches) if options.previous else _current(stored, launches)
        printer = _Printer(options.json)
        if options.follow and stored.supervisor:
            _follow(stored, first, printer)
        elif first:
            printer.print_news(first)
        else:
            raise stored.nothing_stored_error("launch that has ended" if launches else "launch")
    return ExitCode.OK


class _Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._readers: dict[Path, PartReader] = {}
        self._latest: Path | None = None

    def print_news(self, launch: StoredLaunch) -> None:
        if launch.path != self._latest:
            remark(_heading(launch))
            # Requests can move back to the launch before, so its reader is kept.
            self._readers = {
                path: self._readers.get(path) or PartReader(path)
                for path in (self._latest, launch.path)
                if path
            }
            self._latest = launch.path
        gap = note("Some output has been deleted here, to limit the size of the log.")
        lines = (gap if line is None else line for line in self._readers[launch.path].read())
        if self._as_json:
            lines = (json.dumps({"launch": launch.record.number, "line": line}) for line in lines)
        print_lines(lines)


def _heading(launch: StoredLaunch) -> str:
    record = launch.record
    began = f"Launch {record.number} began at {datetime.fromtimestamp(record.began_at):%F %T}"
    if record.ended_at is None:
        return f"{began}."
    return f"{began}, and ended at {datetime.fromtimestamp(record.ended_at):%F %T}."


def _follow(stored: StoredLogs, shown: StoredLaunch | None, printer: _Printer) -> None:
    was_current_at = time.monotonic()
    for is_last in stored.rounds(follow=True):
        # The records are read before the output, so a launch that has ended is shown whole.
        launches = _launches(stored)
        current = _current(stored, launches)
        shown = next((each for each in launches if shown and each.path == shown.path), current)
        if shown is None or current is None:
            continue
        printer.print_news(shown)
        has_waited = time.monotonic() - was_current_at > _WAIT_FOR_LAST_LINES
        if shown != current and (shown.record.ended_at or has_waited or is_last):
            for launch in (*_between(launches, shown, current), current):
                printer.print_news(launch)
            shown = current
        if shown == current:
            was_current_at = time.monotonic()


def _between(
    launches: list[StoredLaunch], old: StoredLaunch, new: StoredLaunch
) -> list[StoredLaunch]:
    """Return the launches that began and failed between two looks, without those of a standby."""
    passed = launches[launches.index(old) + 1 : launches.index(new)]
    return [each for each in passed if each.record.slot == old.record.slot == new.record.slot]


def _launches(stored: StoredLogs) -> list[StoredLaunch]:
    launches = stored_launches(stored.folder)
    return launches if stored.supervisor else [launch.ended() for launch in launches]


def _previous(launches: list[StoredLaunch]) -> StoredLaunch | None:
    ended = (launch for launch in launches if launch.record.ended_at)
    return max(ended, key=lambda launch: launch.record.ended_at or 0, default=None)


def _current(stored: StoredLogs, launches: list[StoredLaunch]) -> StoredLaunch | None:
    """Return the launch that takes requests, or that was the last to do so."""
    if not launches:
        return None
    status = stored.supervisor and stored.supervisor.status()
    number = status["launch"] if status else _last_to_take_requests(stored.folder)
    # Each supervisor numbers its launches from 1, so look only among those of the latest one.
    own = [launches[-1]]
    for launch in reversed(launches[:-1]):
        is_same = launch.record.supervisor_pid == own[-1].record.supervisor_pid
        if not (is_same and launch.record.number < own[-1].record.number):
            break
        own.append(launch)
    return next((launch for launch in own if launch.record.number == number), own[0])


def _last_to_take_requests(folder: Folder) -> int | None:
    lines = filter(None, reversed(PartReader(events_folder(folder)).read()))
    for event in filter(None, map(decode_event, lines)):
        if event["event"] in _TAKES_REQUESTS and not event.get("standby"):
            return event.get("attempt")
    return None
