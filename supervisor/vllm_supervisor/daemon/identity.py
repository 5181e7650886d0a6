"""Finds out from the disk what a spec stands for. Each of these calls may block."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.storage.folder import digest
from vllm_supervisor.storage.key import Key, key_of
from vllm_supervisor.util.text_file import read_text


def history_key(spec: ServiceSpec) -> Key:
    adapter, command = spec.adapter, spec.command
    identity, of_engine = adapter.identity(command), adapter.engine_identity(command)
    return key_of(identity, adapter.model(command), spec.installed_version, spec.environ, of_engine)


def model_identity(spec: ServiceSpec) -> str:
    """Return a text that changes with the model, even if new weights are put at the old path.

    Another release of the engine counts too, since it may join an answer in another way. The text
    is empty if the command does not show its model.
    """
    if (arguments := spec.adapter.model_identity(spec.command)) is None:
        return ""
    files = _describe_files(spec.adapter.model(spec.command))
    return digest(repr([arguments, spec.installed_version, files]))


def digests_of(paths: Iterable[str]) -> dict[str, str | None]:
    """Only regular files count. A pipe, such as `<(…)` in a shell, can be read only once."""
    digests: dict[str, str | None] = {}
    for path in paths:
        digests[path] = None
        with suppress(UsageError, OSError, RuntimeError):
            if Path(path).expanduser().is_file():
                digests[path] = digest(read_text(path))
    return digests


def _describe_files(model: str | None) -> list[tuple[str, int, int]]:
    described = []
    with suppress(OSError, RuntimeError, ValueError):
        if model and (path := Path(model).expanduser()).exists():
            for file in sorted(path.iterdir()) if path.is_dir() else [path]:
                if file.is_file():
                    status = file.stat()
                    described.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    return described
