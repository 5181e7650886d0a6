"""The argument parser for the commands that pass no arguments to the engine."""

import argparse
from typing import NoReturn

from vllm_supervisor.model.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str, epilog: str | None = None) -> None:
        super().__init__(f"vllm-supervisor {command}", description=description, epilog=epilog)
        self._command = command
        self.add_argument(
            "--json", action="store_true", help="Print each result as a JSON object on one line."
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{self._command}: {message}")
