"""The thread that writes our files, and the key under which they are stored."""

import errno
from dataclasses import replace
from pathlib import Path

import pytest

from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.remedy.speed import Speeds
from vllm_supervisor.core.setup import Setup
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.model.records import Generation
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.storage import store
from vllm_supervisor.storage.files import Writer, read
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.key import key_of


def test_the_writer_outlives_any_error_of_a_job_or_of_its_report():
    errors, done = [], []

    def report(error):
        errors.append(type(error))
        raise RuntimeError("the report fails too")

    writer = Writer(report)
    writer.submit("first", lambda: 1 / 0)
    writer.submit("second", lambda: done.append("second"))
    assert writer.flush(10)
    assert (errors, done) == ([ZeroDivisionError], ["second"])


def test_devices_that_cannot_be_read_now_count_as_unchanged(monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    stored = key_of("arguments", "model", "0.32.0", {"CUDA_VISIBLE_DEVICES": "0"})
    monkeypatch.setattr(Path, "iterdir", fail)
    assert key_of("arguments", "model", "0.32.0", {}).changes_since(stored) == []


def key_for(line):
    adapter, command = recognise(["vllm", "serve", *line.split()], {})
    return key_of(adapter.identity(command), None, None, {}, adapter.engine_identity(command))


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("m -tp 2 --dtype half --served-model-name a b --max_log_len=9", []),
        ("--enable-log-requests m --dtype=half --tensor-parallel-size 2", []),
        ("--enable-log-requests other -tp 2 --dtype half", ["arguments"]),
        ("m -tp 4 --dtype half", ["arguments"]),
        ("m -tp 2 --dtype half --a-flag-of-a-later-release", ["arguments"]),
    ],
)
def test_only_arguments_that_can_bear_on_a_fault_change_the_key(line, changes):
    assert key_for(line).changes_since(key_for("m -tp 2 --dtype half")) == changes


def test_a_key_with_only_the_hash_of_all_arguments_is_still_compared():
    stored = replace(key_for("m"), engine_arguments=None)
    assert key_for("m").changes_since(stored) == []
    assert key_for("other").changes_since(stored) == ["arguments"]


async def test_a_change_to_the_speeds_alone_is_seldom_written(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "8000")
    state = store.StateStore(folder, Settings(), lambda change: True)
    await state.open(lambda: key_for("m"))

    async def stored_after(tokens, failures):
        speeds = Speeds((Generation(tokens, 2, 1),))
        state.save_history(Setup(Settings(), None, History(failures=failures, speeds=speeds)))
        await state.flush()
        return read(folder.history, store.StoredHistory).memory.speeds.original[0].tokens

    assert await stored_after(100, failures=1) == 100
    assert await stored_after(200, failures=1) == 100
    assert await stored_after(300, failures=2) == 300
    monkeypatch.setattr(store, "_SAVE_SPEEDS_EVERY", 0)
    assert await stored_after(400, failures=2) == 400
