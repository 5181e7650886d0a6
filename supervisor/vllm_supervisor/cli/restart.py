"""The `restart` command."""

import time

from vllm_supervisor.cli.finding import NotDoneError, Search, ask, parser_for
from vllm_supervisor.cli.output import print_done, remark
from vllm_supervisor.cli.progress import follow_start
from vllm_supervisor.cli.running import Running, Status
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.names import StandbyState, State
from vllm_supervisor.model.text import duration
from vllm_supervisor.report.failover import BEING_RESTARTED
from vllm_supervisor.settings.loader import load


def restart(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for("restart", "Stop the engine and launch it again.")
    parser.add_argument(
        "--wait",
        action="store_true",
        help="Show the start-up phases until the engine serves. Exit with 1 if it does not.",
    )
    options = parser.parse_args(words)
    supervisor = Running(Search(load(flags).settings, options.port).running())
    before, began = ask(supervisor.socket, "/status").json(), time.monotonic()
    ask(supervisor.socket, "/restart", body={})
    if changed := (before.get("command") or {}).get("changed_files"):
        remark(
            f"A restart does not apply the changes to {', '.join(changed)}. "
            "Run `vllm-supervisor reload` for that."
        )
    done = "The engine is restarting. `vllm-supervisor status` shows the progress."
    if options.wait:
        remark("The engine is restarting. Ctrl-C stops this command, but not the restart.")
        after = _await_engine(supervisor, before)
        done = f"The restarted engine serves, after {duration(time.monotonic() - began)}."
        if after["incident"] != before["incident"]:
            done += f" It had a fault first; see `vllm-supervisor incidents {after['incident']}`."
    print_done("restart", done, options.json)
    return ExitCode.OK


def _await_engine(supervisor: Running, before: Status) -> Status:
    for status in follow_start(supervisor):
        if _is_back(status, before):
            return status
        if why := _why_not_coming(status):
            raise NotDoneError(f"the engine did not come back: {why}")
    raise NotDoneError(
        "the engine did not come back: the supervisor has exited; `vllm-supervisor events` says why"
    )


def _is_back(status: Status, before: Status) -> bool:
    """A standby that serves meanwhile is not the restarted engine."""
    if status["state"] != State.SERVING or status.get("is_restarting"):
        return False
    standby = status.get("standby") or {}
    if standby.get("mode") == "asleep":  # In an outage, a restart may only wake the sleeper.
        return True
    old_pids = {before["engine_pid"], (before.get("standby") or {}).get("pid")}
    is_standby_new = standby.get("state") == StandbyState.READY and standby["pid"] not in old_pids
    return status["engine_pid"] not in old_pids or is_standby_new


def _why_not_coming(status: Status) -> str | None:
    if status["state"] == State.FAILED:
        return f"{status['detail']}; `vllm-supervisor status` has the diagnosis"
    if status["state"] == State.BACKOFF and status["paused"]:
        return "its start failed, and automatic restarts are paused"
    standby = status.get("standby") or {}
    has_failed = status.get("last_fault") and not status.get("is_restarting")
    if status["state"] == State.SERVING and has_failed:
        problem = standby.get("problem")
        if problem and problem != BEING_RESTARTED:
            return f"the standby serves in its place; {problem}"
    return None
