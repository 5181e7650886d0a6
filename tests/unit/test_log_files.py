"""The stored output and events are private, redacted and bounded, and never block a caller."""

import errno
import os
import stat
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_supervisor.engines.generic.command import GenericCommand
from vllm_supervisor.storage import log_parts, logs
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.launches import MOST_LAUNCHES, stored_launches
from vllm_supervisor.storage.log_events import decode_event, events_folder
from vllm_supervisor.storage.log_parts import PartReader, PartWriter
from vllm_supervisor.storage.log_text import ACCESS_LINES_A_MINUTE, LineGatherer, Redactor
from vllm_supervisor.storage.logs import LogFiles

PRIVATE = "confidential"
FAULT = "RuntimeError: the fault"
ACCESS = b'(APIServer pid=1) INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 503 Oh no\n'
EVENT = {"logger": "vllm-supervisor", "level": "info", "event": "ready", "timestamp": "10:00:00"}


class Disk:
    """Holds the log files of one test, on a disk that can stall or fill up."""

    def __init__(self, path, monkeypatch):
        self.folder, self.secrets, self.errors = Folder(path / "8000"), set(), []
        self.answers, self.is_stuck, self.is_full = threading.Event(), threading.Event(), False
        self.answers.set()
        append = log_parts._append_if_room

        def unreliable(path, lines):
            if not self.answers.is_set():
                self.is_stuck.set()
                self.answers.wait()
            if self.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return append(path, lines)

        monkeypatch.setattr(log_parts, "_append_if_room", unreliable)
        self.restart()

    def restart(self):
        self.files = LogFiles(self.folder, self.secrets, self.errors.append)

    def stall(self):
        self.files.flush(30)
        self.answers.clear()
        self.files.add_event(EVENT)
        assert self.is_stuck.wait(30)

    def launches(self):
        self.answers.set()
        self.files.flush(30)
        return stored_launches(self.folder)

    def output(self):
        return PartReader(self.launches()[-1].path).read()

    def events(self):
        self.launches()
        return [decode_event(x) for x in PartReader(events_folder(self.folder)).read() if x]


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return Disk(tmp_path, monkeypatch)


def chunks_of(data, size=2**16):
    return [data[at : at + size] for at in range(0, len(data), size)]


def cleaned(text, size=2**16):
    gatherer, redactor = LineGatherer(), Redactor({"key-of-the-test"})
    blocks = [block for chunk in chunks_of(text.encode(), size) for block in gatherer.feed(chunk)]
    return [line for block in (*blocks, *gatherer.finish()) for line in redactor.clean(block)]


@pytest.mark.parametrize("size", [7, 2**16])
@pytest.mark.parametrize(
    "text",
    [
        f"Received a: prompt: '{PRIVATE}', params: x",
        f"prompt='first\n{PRIVATE}\nit's {PRIVATE}', done",
        f"prompt='first\r{PRIVATE}'",
        f"prompt='{f'{PRIVATE} ' * 300}\n{PRIVATE}\nlast'",
        f"{'word ' * 500} prompt='first\n{PRIVATE}\nlast'",
        f'''prompt="{f"it's {PRIVATE} " * 300}"''',
        f"prompt='{f'{PRIVATE} ' * 300}Answer: '",
    ],
    ids=["plain", "lines", "CR", "long first line", "late label", "apostrophes", "ends in a colon"],
)
def test_a_prompt_is_removed_and_the_next_line_is_kept(text, size):
    lines = cleaned(f"{text}\n{FAULT}", size)
    assert PRIVATE not in str(lines)
    assert lines[-1] == FAULT


@pytest.mark.parametrize("before", [0, 2**16 - 3, 2**17 - 8, 2**17 - 7, 2**17 - 3, 150_000])
def test_a_prompt_that_begins_anywhere_in_a_huge_line_is_removed(before):
    head = ("word " * before)[: before - 1] + " " if before else ""
    lines = cleaned(f"{head}prompt='{f'{PRIVATE} ' * 20_000}\n{PRIVATE}\nlast'\n{FAULT}\n")
    assert PRIVATE not in str(lines)
    assert (len(lines), lines[-1]) == (4, FAULT)
    assert len(lines[0]) < 2100


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["prompt='", 'text="', "'", '"', "a", " ", "\n", "\n"]), max_size=25),
    st.data(),
)
def test_a_dropped_block_never_uncovers_a_prompt(parts, data):
    lines = f"{''.join(parts)}\n{PRIVATE}\n".encode().splitlines(keepends=True)
    at = data.draw(st.integers(0, len(lines) - 2))
    whole, gapped = Redactor(()), Redactor(())
    for index, line in enumerate(lines):
        (block,) = LineGatherer().feed(line)
        expected = list(whole.clean(block))
        if index == at:
            block = block._replace(lines=b"", then_quotes=block.quotes_if_dropped())
        found = list(gapped.clean(block))
    assert PRIVATE in expected or PRIVATE not in found


def test_lines_are_safe_on_a_terminal_and_a_progress_bar_keeps_its_last_state():
    bar = "".join(f"\rLoading: {step}/9000" for step in range(9001))
    text = f"\x1b[31mred\x1b[0m \x1b]0;title\x07 key-of-the-test\r\n{bar}\n"
    assert cleaned(text, 5000) == [r"red \x1b]0;title\x07 [redacted]", "Loading: 9000/9000"]


def test_files_are_private_and_a_secret_that_comes_later_is_redacted(disk):
    launch = disk.files.open_launch(1, 0)
    disk.secrets.add("a-later-secret")
    launch.add("stdout", b"it is a-later-")
    launch.add("stderr", b"the other stream\n")
    launch.add("stdout", b"secret")
    launch.close()
    disk.files.add_event(EVENT)
    assert disk.output() == ["the other stream", "it is [redacted]"]
    for path in (disk.folder.path, *disk.folder.path.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)


def test_access_lines_do_not_push_out_the_fault(disk):
    launch = disk.files.open_launch(1, 0)
    disk.stall()
    for chunk in chunks_of(ACCESS * 30_000 + f"{FAULT}\n".encode() + ACCESS * 30_000):
        launch.add("stdout", chunk)
    launch.close()
    assert disk.output()[ACCESS_LINES_A_MINUTE:] == [
        FAULT,
        f"[vllm-supervisor] {60_000 - ACCESS_LINES_A_MINUTE} access lines were left out above.",
    ]


def test_a_stalled_disk_loses_the_oldest_output_and_uncovers_no_prompt(disk, monkeypatch):
    monkeypatch.setattr(logs, "QUEUE_LIMIT", 20_000)
    launch = disk.files.open_launch(1, 0)
    disk.stall()
    text = "prompt='" + f"it's {PRIVATE}\n" * 10_000 + f"last'\n{FAULT}\n"
    for chunk in chunks_of(text.encode(), 1000):
        launch.add("stdout", chunk)
    for number in range(500):
        disk.files.add_event(EVENT | {"attempt": number})

    first, *middle, last = disk.output()
    assert "bytes of output were dropped here" in first
    assert (set(middle), last) == ({"[redacted]"}, FAULT)
    assert len(middle) < 2000
    _, gap, *kept = disk.events()
    assert gap["detail"].startswith(f"{500 - len(kept)} of the earlier events could not be stored")
    assert kept[-1]["attempt"] == 499


def test_a_full_disk_is_reported_once_and_the_gap_is_marked(disk):
    launch = disk.files.open_launch(1, 0)
    disk.is_full = True
    for _ in range(3):
        launch.add("stdout", b"lost\n")
        disk.files.flush(30)
    disk.is_full = False
    launch.add("stdout", b"kept\n")
    assert disk.output() == [
        "[vllm-supervisor] 3 lines were dropped here, because a write failed.",
        "kept",
    ]
    assert [error.errno for error in disk.errors] == [errno.ENOSPC]


def test_a_crash_loop_keeps_the_latest_launches_and_the_one_that_runs(disk):
    disk.files.open_launch(1, 0)
    for number in range(2, 15):
        disk.files.open_launch(number, 1).close()
        disk.files.flush(30)
    numbers = [launch.record.number for launch in disk.launches()]
    assert numbers == [1, *range(16 - MOST_LAUNCHES, 15)]

    disk.restart()
    disk.files.open_launch(1, 0)
    *earlier, latest = (launch.record for launch in disk.launches())
    assert all(record.ended_at for record in earlier)
    assert (len(earlier), latest.number, latest.ended_at) == (MOST_LAUNCHES - 1, 1, None)


def test_launches_do_not_pile_up_behind_a_stalled_disk(disk):
    disk.stall()
    for number in range(1, 21):
        disk.files.open_launch(number, 0).close()
    numbers = [launch.record.number for launch in disk.launches()]
    assert (numbers[0], numbers[-1], len(numbers)) == (1, 20, 6)
    assert [event["event"] for event in disk.events()].count("logs_dropped") == 14


def test_rotation_keeps_the_start_and_the_end_and_a_follower_misses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(log_parts, "PART_SIZE", 6)
    writer, follower, followed = PartWriter(tmp_path, keeps_first=True), PartReader(tmp_path), []
    for number in range(10, 20):
        writer.append(b"%d\n" % number)
        followed += follower.read()
    assert followed == [str(number) for number in range(10, 20)]
    assert PartReader(tmp_path).read() == ["10", "11", None, "16", "17", "18", "19"]


def test_half_a_line_is_not_left_on_a_full_disk(tmp_path, monkeypatch):
    writer, write = PartWriter(tmp_path, keeps_first=True), os.write

    def fills_up(descriptor, data):
        if len(data) < 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:4])

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", fills_up)
        with pytest.raises(OSError, match="No space"):
            writer.append(b"broken\n")
    writer.append(b"whole\n")
    assert PartReader(tmp_path).read() == ["whole"]


@pytest.mark.parametrize(
    ("argv", "shell"),
    [
        (("bash", "-lc", "cd /m && vllm serve m"), "bash"),
        (("env", "A=1", "/bin/sh", "-e", "-c", "/venv/bin/vllm \\\n serve m"), "sh"),
        (("bash", "start-vllm", "serve"), None),
        (("bash", "-c", "exec vllm-supervisor serve m"), None),
        (("python", "-c", "print('vllm serve')"), None),
    ],
)
def test_a_shell_around_vllm_gets_a_hint(argv, shell):
    hint = GenericCommand(argv).wrapped_vllm_hint
    if shell:
        assert f"run {shell} without" in hint
        assert "exec vllm-supervisor serve" in hint
    else:
        assert hint is None
