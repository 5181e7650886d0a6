"""Logs captured from real vLLM: each is diagnosed rightly, in whatever shape it arrives."""

import gzip
import io
import json
import re
import textwrap
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.unit.logs import API, CUDA, read, record, traceback
from vllm_supervisor.cli.saved_log import read_log
from vllm_supervisor.core.remedy.choose import first_action
from vllm_supervisor.engines.vllm.command import PLAIN_COMMAND
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.logs.reader import LogReader
from vllm_supervisor.model.settings import Settings

LOGS = Path(__file__).parents[1] / "logs"
# The kind, phase and action; a part of the root cause; a part of the explanation or advice.
EXPECTED = {
    "cuda-fault": ("device_fault serving degrade", CUDA, "--enforce-eager"),
    "worker-killed": ("engine_crash serving restart", "VllmWorker-0 died unexpectedly", "dmesg"),
    "mlx-style": ("weight_mismatch startup stop", "exceeds dimension size (288)", "6/32"),
    "truncated": ("model_unavailable startup stop", "deserializing header", "broken download"),
    "kv-cache-too-small": ("kv_cache_too_small startup stop", "KV cache", "--max-model-len 2"),
    "unknown-architecture": ("model_unsupported startup stop", "NewForCausalLM", "Upgrade"),
    "context-too-long": ("invalid_config startup stop", "(100000)", "--max-model-len 8192"),
    "unknown-flag": ("invalid_config startup stop", "--no-such-flag", "--help"),
    "busy-port": ("port_in_use startup restart", "Address already in use", "--port"),
    "forged-then-stopped": ("none serving none", "", "no failure"),
}
PREFIXES = [
    "vllm-1  | ",
    "[pod/llm-0/vllm] 2026-01-02T03:04:05.123456789Z ",
    "2026-01-02T03:04:05.123456789+01:00 stderr F ",
    "Jan 02 03:04:05 node-1 vllm[12]: ",
    "2026-01-02T03:04:05+0000 node-1 docker[12]: ",
    "2026-01-02 03:04:05.123 | ",
    "\x1b[36m(ServeReplica pid=9, ip=192.0.2.1)\x1b[0m ",
    "> ",
]
NOISE = [
    record("CUDA out of memory; retrying with a smaller tile", level="WARNING"),
    traceback("ImportError: optional", level="WARNING"),
    "[ERROR] `fps` is part of Kwargs, but not documented.",
    "[W102 03:04:05.1 Allocator.cpp:1] memory allocation failed with OOM on device 0",
    record(f"Error with model error=ErrorInfo(message='The model `{CUDA}`', code=404)", API),
    traceback(f"ValueError: {CUDA}", process=API, source="serving.py:1"),
    "",
]


def text_of(name):
    return (LOGS / f"{name}.log").read_bytes().decode()


def per_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.split("\n")).encode()


def coloured(escape):
    return lambda text: re.sub(
        r"\(\w+ pid=\d+\)", rf"{escape}[1;36m\g<0>{escape}[0;0m", text
    ).encode()


def as_vllm_json(line):
    header = re.match(r"\((\w+) pid=(\d+)\) ([A-Z]+) [\d-]+ [\d:]+ \[(\S+):\d+\] (.*)", line)
    keys = ("processName", "process", "levelname", "name", "message")
    return json.dumps(dict(zip(keys, header.groups(), strict=True))) if header else line


SHAPES = {
    "as captured": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-le"),
    "big-endian UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "cut-off gzip": lambda text: gzip.compress(text.encode())[:-6],
    "NULs in front": lambda text: b"\0" * 9000 + text.encode(),
    "megabytes of NULs in gzip": lambda text: gzip.compress(b"\0" * 2**21 + text.encode()),
    "colour": coloured("\x1b"),
    "colour without its escape": coloured(""),
    "Docker's JSON": per_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
    "vLLM's JSON": per_line(as_vllm_json),
    "no indentation": per_line(lambda line: " ".join(line.split())),
    "collapsed": lambda text: " ".join(text.split()).encode(),
    "wrapped at words": per_line(
        lambda line: textwrap.fill(" ".join(line.split()), 100, break_on_hyphens=False)
    ),
    "wrapped by a terminal": per_line(lambda line: "\n".join(re.findall(".{1,120}", line))),
    "in prose": lambda text: f"Help, I get an error!\n```text\n{text}```\nAny idea?".encode(),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", EXPECTED)
def test_every_capture_in_every_shape(name, shape, tmp_path):
    (tmp_path / "log").write_bytes(SHAPES[shape](text_of(name)))
    engine, chunks = read_log(str(tmp_path / "log"))
    assert engine.logs is VLLM_LOGS
    found = read(*chunks).diagnose()
    verdict, cause, words = EXPECTED[name]
    assert f"{found.kind} {found.phase} {first_action(found, PLAIN_COMMAND, Settings())}" == verdict
    assert cause in (found.root_cause or "")
    assert words in " ".join([found.explanation, *PLAIN_COMMAND.advise(found).advice])


def test_gzip_is_recognised_in_a_pipe_that_delivers_one_byte_at_a_time(monkeypatch):
    class SlowPipe(io.BytesIO):
        def readinto(self, buffer):
            return super().readinto(memoryview(buffer)[:1])

    pipe = io.BufferedReader(SlowPipe(gzip.compress(b"one line\n")))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(pipe))
    assert b"".join(read_log("-")[1]) == b"one line\n"


def test_the_line_number_and_the_facts():
    text = text_of("mlx-style")
    found = read(text.encode()).diagnose()
    assert text.split("\n")[found.line - 1].rstrip().endswith(found.root_cause)
    facts = {
        "version": "0.32.0",
        "platform": "cpu",
        "tensor_parallel_size": 1,
        "model": "/models/a",
    }
    assert facts.items() <= found.facts.items()


names = st.sampled_from(list(EXPECTED))


@given(names, st.lists(st.floats(0, 1), max_size=40))
def test_chunk_boundaries_change_nothing(name, cuts):
    data = text_of(name).encode()
    edges = [0, *sorted(int(cut * len(data)) for cut in cuts), len(data)]
    chunks = (data[start:end] for start, end in pairwise(edges))
    assert read(*chunks).diagnose() == read(data).diagnose()


@given(names, st.lists(st.sampled_from(PREFIXES), min_size=1, max_size=2))
def test_prefixes_change_nothing(name, prefixes):
    text = text_of(name)
    prefixed = per_line(lambda line: "".join(prefixes) + line)(text)
    assert read(prefixed).diagnose() == read(text.encode()).diagnose()


@given(names, st.lists(st.tuples(st.floats(0, 1), st.sampled_from(NOISE)), max_size=12))
@example("unknown-architecture", [(0.96875, NOISE[2])])
def test_harmless_noise_changes_nothing_but_the_line(name, noise):
    lines = text_of(name).split("\n")
    for place, text in noise:
        lines.insert(int(place * len(lines)), text)
    noisy, clean = (read(text.encode()).diagnose() for text in ("\n".join(lines), text_of(name)))
    assert vars(noisy) | {"line": 0} == vars(clean) | {"line": 0}


FRAGMENTS = [b"{", b"{}", b"\n", b"\r", b'File "', b"(a pid=1) ", b"ERROR 01-02 03:04:05 [a.py:1] "]
FRAGMENTS += [
    CUDA.encode(),
    b"Traceback (most recent call last):",
    b'{"logger": "vllm-supervisor"}',
]


@settings(max_examples=300)
@given(st.lists(st.binary() | st.sampled_from(FRAGMENTS), max_size=30), st.booleans())
def test_no_bytes_break_the_reader(chunks, one_launch):
    reader = LogReader(VLLM_LOGS, one_launch=one_launch)
    for chunk in chunks:
        reader.feed("log", chunk)
    assert len(reader.diagnose().root_cause or "") <= 500


def test_a_cause_at_the_end_of_a_line_of_megabytes_is_found():
    collapsed = " ".join(
        (text_of("forged-then-stopped")[:9000] * 300 + text_of("cuda-fault")).split()
    )
    assert read(collapsed.encode()).diagnose().root_cause == CUDA


def test_a_repeated_line_is_not_new():
    def new_lines(*lines):
        reader = LogReader(VLLM_LOGS, one_launch=True)
        reader.feed("log", "\n".join([*lines, ""]).encode())
        return reader.novelty.count

    assert new_lines(*(f"at 2026-01-02 03:04:0{n},5 waited {n}.5 seconds" for n in range(9))) == 1
    assert new_lines(*(f"shards: 3% | 1/35 [00:0{n}<?, {n}.1s/it]" for n in range(9))) == 1
    assert new_lines(*(f"shards: 3% | {n}/35" for n in range(9))) == 9
