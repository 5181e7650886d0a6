"""The `incidents` command. It reads the incident files, so it works without a supervisor."""

import json
import os
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from vllm_supervisor.cli.finding import NotDoneError, Search, ask, parser_for
from vllm_supervisor.cli.output import warn
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.text import printable
from vllm_supervisor.report.incident import Incident, IncidentOutcome, still_down_at, timestamp
from vllm_supervisor.report.incident_list import document, table
from vllm_supervisor.report.markdown import report
from vllm_supervisor.report.problem import problems_of
from vllm_supervisor.settings.loader import load
from vllm_supervisor.storage import files
from vllm_supervisor.storage.folder import SYSTEM_ROOT, Folder, oldest_first


def incidents(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "incidents", "List the incidents by problem, or print one as Markdown for a bug report."
    )
    parser.add_argument(
        "id",
        nargs="?",
        help="Print this incident. Give its id, any unique part of the id, or `last`.",
    )
    options = parser.parse_args(words)
    search = Search(load(flags).settings, options.port)
    paths = oldest_first(_incident_files(search))
    ongoing = set(_ongoing(search))
    if options.id is not None:
        _print_one(_choose(paths, options.id), paths, ongoing, options.json)
        return ExitCode.OK
    found = list(_load_all(paths, ongoing, on_error=warn))
    problems = problems_of(found)
    if options.json:
        print(json.dumps(document(found, problems)))
    else:
        print("\n".join(table(problems)) if found else printable(f"No incidents in {search.root}."))
    return ExitCode.OK


def _print_one(path: Path, paths: list[Path], ongoing: Collection[str], as_json: bool) -> None:
    incident = _load(path, ongoing)
    if as_json:
        print(json.dumps({"version": files.VERSION, **asdict(incident)}))
        return
    neighbours = [other for other in paths if other.parent == path.parent]
    problems = problems_of(_load_all(neighbours, ongoing, on_error=lambda _: None))
    own = (p for p in problems if any(each.id == incident.id for each in p.incidents))
    print(report(incident, next(own, None)))


def _ongoing(search: Search) -> Iterator[str]:
    """Yield the latest incident of each running supervisor whose engine does not serve."""
    for socket in search.sockets():
        with suppress(NotDoneError, KeyError):
            status = ask(socket, "/status").json()
            if status["incident"] and not status["ready"]:
                yield status["incident"]


def _incident_files(search: Search) -> set[Path]:
    roots = {search.root} if search.settings.state_dir else {search.root, SYSTEM_ROOT}
    for socket in search.sockets():
        with suppress(NotDoneError, KeyError):
            roots.add(Path(ask(socket, "/config").json()["state_root"]))
    found = set()
    for place in (place for root in roots for place in root.glob("*")):
        if search.port in {None, place.name} and place.is_dir():
            if not os.access(place, os.R_OK | os.X_OK):
                warn(f"cannot read {place}; run this as its owner, or as root")
            found |= set(Folder(place).incidents())
    return found


def _choose(paths: list[Path], wanted: str) -> Path:
    matches = paths[-1:] if wanted == "last" else [path for path in paths if wanted in path.stem]
    if len(matches) != 1:
        count = f"{len(matches)} incidents match" if matches else "no incident matches"
        raise UsageError(f"{count} {wanted[:80]!r}; `vllm-supervisor incidents` lists them")
    return matches[0]


def _load(path: Path, ongoing: Collection[str]) -> Incident:
    try:
        incident = files.read(path, Incident)
    except (files.DamagedError, OSError) as error:
        raise NotDoneError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    if incident is None:
        raise NotDoneError(f"{path} has just been removed")
    # The file is written only when something happens, and a start can take many minutes.
    if incident.id in ongoing and incident.outcome in {None, IncidentOutcome.GAVE_UP}:
        return still_down_at(incident, timestamp())
    return incident


def _load_all(
    paths: list[Path], ongoing: Collection[str], on_error: Callable[[str], None]
) -> Iterator[tuple[str, Incident]]:
    """Yield each incident that can be read, with its port."""
    for path in paths:
        try:
            yield path.parent.parent.name, _load(path, ongoing)
        except NotDoneError as error:
            on_error(str(error))
