"""Finds out from the disk what a spec stands for. Each plain function here may block."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.storage.folder import digest
from vllm_supervisor.storage.key import Key, key_of
from vllm_supervisor.util.text_file import read_text
from vllm_supervisor.util.waiting import in_thread, within

_FILE_TIMEOUT = 2.0
_MODEL_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors"}
_MODEL_SUFFIXES |= {".json", ".jinja", ".model", ".tiktoken", ".py"}


def history_key(spec: ServiceSpec) -> Key:
    adapter, command = spec.adapter, spec.command
    identity, of_engine = adapter.identity(command), adapter.engine_identity(command)
    return key_of(identity, adapter.model(command), spec.installed_version, spec.environ, of_engine)


def model_identity(spec: ServiceSpec) -> str:
    """Return a text that changes with the model, even if new weights are put at the old path.

    Another release of the engine counts too, since it may join an answer in another way. The text
    is empty if the command does not show its model.
    """
    if (model := spec.adapter.model_identity(spec.command)) is None:
        return ""
    files = [file for path in model.paths for file in _describe_files(path)]
    return digest(repr([model.arguments, spec.adapter.installed_version(spec.command), files]))


class ModelIdentifier:
    """Identifies the model before each launch, since its files can be replaced at any time."""

    def __init__(self, spec: ServiceSpec) -> None:
        self._spec = spec
        self._latest = repr(spec.adapter.model_identity(spec.command))

    async def identify(self) -> str:
        """If the disk does not answer, the files count as unchanged."""
        found = await within(_FILE_TIMEOUT, in_thread(partial(model_identity, self._spec)))
        self._latest = self._latest if found is None else found
        return self._latest


def digests_of(paths: Iterable[str]) -> dict[str, str | None]:
    """Only regular files count. A pipe, such as `<(…)` in a shell, can be read only once."""
    digests: dict[str, str | None] = {}
    for path in paths:
        digests[path] = None
        with suppress(UsageError, OSError, RuntimeError):
            if Path(path).expanduser().is_file():
                digests[path] = digest(read_text(path))
    return digests


def _describe_files(name: str) -> list[tuple[str, int, int]]:
    described = []
    with suppress(OSError, RuntimeError, ValueError):
        files = [path := Path(name).expanduser()]
        if path.is_dir():
            files = sorted(file for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES)
        for file in filter(Path.is_file, files):
            status = file.stat()
            described.append((str(file.resolve()), status.st_size, status.st_mtime_ns))
    return described
