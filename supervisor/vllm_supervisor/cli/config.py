"""The `config` command."""

import json

from vllm_supervisor.cli.finding import Search, ask, parser_for
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.text import printable
from vllm_supervisor.settings import show as config_report
from vllm_supervisor.settings.loader import load


def config(flags: dict[str, str], words: list[str]) -> int:
    description = (
        "Show the settings of the running supervisor, and where each value comes from. If no "
        "supervisor is running, or if you give --supervisor- flags, check and show the settings "
        "that a new supervisor would have."
    )
    options = parser_for("config", description).parse_args(words)
    loaded = load(flags)
    search = Search(loaded.settings, options.port)
    socket = None if flags.keys() - {"state-dir"} else search.socket()
    if socket is None and options.port:
        raise search.not_found_error()
    document = (
        ask(socket, "/config").json() if socket else config_report.document(loaded, search.root)
    )
    if options.json:
        print(json.dumps(document | {"running": socket is not None}))
    else:
        heading = (
            f"The supervisor for {socket.parent.name} has these settings:"
            if socket
            else "A new supervisor would have these settings:"
        )
        print(f"{printable(heading)}\n{config_report.summary(document)}")
    return ExitCode.OK
