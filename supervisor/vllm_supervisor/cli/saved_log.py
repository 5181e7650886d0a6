"""Reads a saved log from a file or a pipe, and returns it in chunks of UTF-8."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import cast

from vllm_supervisor.engines.saved_logs import LoggedEngine, engine_of
from vllm_supervisor.logs.lines import unwrap
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.util.decoding import decode

_CHUNK = 2**20
"""A log smaller than this may have been pasted, so it is checked for wrapped lines."""
_GZIP = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"\xfd7zX": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh9": "bzip2",
}
_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x0b\x0e-\x1a\x1c-\x1f]")


def read_log(path: str) -> tuple[LoggedEngine, Iterator[bytes]]:
    """Read the log at this path, or standard input if the path is `-`, and say whose it is."""
    texts = _read_text(path)
    engine = engine_of(head := next(texts))
    if (second := next(texts, None)) is None:
        return engine, iter([unwrap(head, engine.logs.line_format).encode()])
    return engine, (text.encode() for text in chain([head, second], texts))


def _read_text(path: str) -> Iterator[str]:
    name = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else Path(path).open("rb") as file:
            # A pipe may deliver one byte at a time. With a second buffer, `peek` waits for more.
            chunks = _unpacked(io.BufferedReader(cast(io.RawIOBase, file)))
            yield from _as_text(chunks, name)
    except (OSError, zlib.error) as error:
        raise UsageError(f"cannot read {name}: {getattr(error, 'strerror', 0) or error}") from None


def _unpacked(file: io.BufferedReader) -> Iterator[bytes]:
    """Yield at least one chunk. Only the last chunk is smaller than `_CHUNK`."""
    source = gzip.GzipFile(fileobj=file) if file.peek().startswith(_GZIP) else file
    pending = bytearray()
    # If a gzip file is truncated, the part before the cut is still a log.
    with suppress(EOFError):
        while piece := source.read1(_CHUNK):
            pending += piece
            if len(pending) >= _CHUNK:
                yield bytes(pending)
                pending.clear()
    yield bytes(pending)


def _as_text(chunks: Iterator[bytes], name: str) -> Iterator[str]:
    first = next(chunks)
    if archive := _OTHER_ARCHIVES.get(first[:4]):
        raise UsageError(f"{name} is a {archive} archive; unpack it first")
    # A crash, or logrotate's copytruncate, leaves runs of NULs in a good log.
    texts = (text.replace("\0", "") for text in decode(first, chunks, errors="replace"))
    is_whole = len(first) < _CHUNK
    head = "".join(texts) if is_whole else next(texts)
    if is_whole and not head.strip():
        raise UsageError(f"{name} is empty")
    sample = head[:8192]
    if len(_CONTROL_CHARACTER.findall(sample)) > len(sample) / 25:
        raise UsageError(f"{name} is a binary file, not a log")
    if is_whole and "\n" not in head:
        head = head.replace("\r", "\n")
    yield head
    yield from texts
