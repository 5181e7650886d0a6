"""The commands that list, watch, wait on and stop a supervisor, and that show its logs."""

import json
import os
import signal
import socketserver
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest

from tests.forked import Forked
from tests.harness import free_port, is_alive, wait_for
from vllm_supervisor.admin import control_socket
from vllm_supervisor.cli.listing import list_supervisors

PROMPT = "my private question"
AWAKE = ("--supervisor-proxy", "--supervisor-standby=awake", "--supervisor-stable-after=1")


@contextmanager
def in_background(rig, *words):
    """Yield the process of a command, and the paths of its stdout and stderr."""
    paths = [rig.folder / f"{words[0]}.{name}" for name in ("out", "err")]
    for path in paths:
        path.write_text("")
    process = Forked([rig.program, *words], rig.environ, rig.folder, *paths)
    try:
        yield process, *paths
    finally:
        process.kill()


def emit(rig, text, launch=1):
    (rig.folder / "emit-stdout").write_text(text)
    (rig.folder / "emit-stderr").touch()
    rig.set_mode("emit", launch)
    wait_for(lambda: rig.did("emit", launch))


def shown_launch(rig, *flags):
    return int(rig.command("logs", *flags).stderr.split()[1])


def test_logs_and_events_follow_a_crash_and_outlast_the_supervisor(rig):
    supervisor = rig.serve("--api-key", "key-of-the-test")
    supervisor.serving()
    with (
        in_background(rig, "logs", "--follow") as (logs, output, headings),
        in_background(rig, "events", "--follow", "--json") as (events, followed, _),
    ):
        emit(rig, f"first key-of-the-test prompt='one\n{PROMPT}\nthree'\n\x1b]0;title\x07\n")
        wait_for(lambda: "first [redacted] prompt=[redacted]" in output.read_text())
        assert rig.command("logs", "--previous").returncode == 1
        rig.set_mode("device_fault")
        supervisor.serving(restarts=1)
        emit(rig, "second\n", launch=2)
        wait_for(lambda: "second" in output.read_text())
        assert "illegal memory access" in rig.command("logs", "--previous").stdout

        assert rig.command("stop").returncode == 0
        assert not is_alive(supervisor.process.pid)
        assert (supervisor.exit_code(), logs.wait(30), events.wait(30)) == (0, 0, 0)

    assert [line.split()[1] for line in headings.read_text().splitlines()[:2]] == ["1", "2"]
    assert output.read_text().count("illegal memory access") >= 1
    stored = "".join(path.read_text() for path in rig.state.glob("logs/*/*"))
    for private in (PROMPT, "key-of-the-test", "\x1b"):
        assert private not in stored + output.read_text()
    names = [json.loads(line)["event"] for line in followed.read_text().splitlines()]
    assert (names.count("ready"), names[-1]) == (2, "stopped")
    assert "device_fault during serving" in rig.command("events").stdout
    assert "second" in rig.command("logs").stdout


@pytest.mark.slow
def test_previous_reaches_the_launch_of_a_supervisor_that_was_killed(rig):
    killed = rig.serve()
    killed.serving()
    emit(rig, "last words\n")
    wait_for(lambda: "last words" in rig.command("logs").stdout)
    killed.close()
    assert "last words" in rig.command("logs", "--previous").stdout
    rig.serve().serving()
    wait_for((rig.state / "logs/2/0.log").exists)
    assert "last words" in rig.command("logs", "--previous").stdout
    assert "last words" not in rig.command("logs").stdout


@pytest.mark.slow
def test_with_a_standby_logs_and_restart_mean_the_engine_that_takes_requests(rig):
    rig.use_engine("streaming.py")
    supervisor = rig.serve(*AWAKE)
    supervisor.standby()
    wait_for((rig.state / "logs/2/launch.json").exists)
    assert shown_launch(rig) == 1

    (loading := rig.folder / "loading").touch()
    with in_background(rig, "restart", "--wait") as (restart, _, progress):
        wait_for(lambda: "while the other engine serves" in progress.read_text())
        wait_for((rig.state / "logs/3/launch.json").exists)
        assert (shown_launch(rig), shown_launch(rig, "--previous")) == (2, 1)
        assert restart.poll() is None
        loading.unlink()
        assert restart.wait(30) == 0
    assert supervisor.status()["launch"] == 3
    supervisor.until(launches=4)
    rig.command("stop")
    assert shown_launch(rig) == 3


@pytest.mark.parametrize("on_give_up", ["exit", pytest.param("stay", marks=pytest.mark.slow)])
def test_restart_waits_and_says_whether_the_engine_came_back(rig, on_give_up):
    rig.script({}, {}, {"start_error": "MemoryError"})
    (config := rig.folder / "vllm.yaml").write_text("seed: 1")
    flags = ("--supervisor-max-restarts=1", f"--supervisor-on-give-up={on_give_up}")
    supervisor = rig.serve("--config", config, *flags)
    supervisor.serving()
    config.write_text("seed: 22")
    wait_for(lambda: supervisor.status()["command"]["changed_files"])

    done = rig.command("restart", "--wait")
    assert done.returncode == 0
    assert {"ready": True, "launch": 2}.items() <= supervisor.status().items()
    assert "vllm-supervisor reload" in done.stderr
    failed = rig.command("restart", "--wait")
    assert (failed.returncode, rig.launches()) == (1, 4)
    assert "the engine did not come back" in failed.stderr


@pytest.mark.slow
def test_watch_prints_each_change_and_ends_with_the_supervisor(rig):
    supervisor = rig.serve()
    supervisor.serving()
    with in_background(rig, "status", "--watch") as (watch, output, errors):
        wait_for(lambda: "serving" in output.read_text())
        rig.command("pause")
        wait_for(lambda: "paused" in output.read_text())
        supervisor.process.kill()
        assert watch.wait(30) == 1
    assert output.read_text().count("Restarts") == 2
    assert "\x1b" not in output.read_text()
    assert "the supervisor has exited" in errors.read_text()


def test_cordon_and_a_timed_pause_reach_the_supervisor(rig):
    supervisor = rig.serve()
    supervisor.serving()
    assert rig.command("cordon").returncode == 0
    assert "off for 30m" in rig.command("pause", "--for", "30m").stdout
    assert supervisor.get("/readyz").status_code == 503
    assert supervisor.status()["paused_until"]
    listed = rig.command("list", "--supervisor-state-dir", rig.state.parent).stdout
    assert " ".join(listed.split()) == (
        f"PORT MODEL STATE STEPS {rig.port} fake serving (paused) (cordoned) none"
    )
    assert rig.command("uncordon").returncode == 0
    assert supervisor.get("/readyz").status_code == 200


@pytest.mark.slow
def test_list_finds_other_state_folders_and_a_frozen_supervisor(rig, monkeypatch, capsys):
    frozen = rig.serve()
    frozen.serving()
    rig.port = free_port()
    rig.serve("--supervisor-state-dir", rig.folder / "elsewhere").serving()
    ours = [path for path in control_socket.bound_sockets() if rig.folder in path.parents]
    monkeypatch.setattr(control_socket, "bound_sockets", lambda: ours)
    monkeypatch.setenv("VLLM_SUPERVISOR_STATE_DIR", str(rig.folder / "state"))
    os.kill(frozen.process.pid, signal.SIGSTOP)
    assert list_supervisors({}, ["--json"]) == 0
    found = json.loads(capsys.readouterr().out)["supervisors"]
    assert {each["port"]: (each["model"], each["state"], each["state_dir"]) for each in found} == {
        frozen.port: (None, None, str(rig.folder / "state")),
        rig.port: ("fake", "serving", str(rig.folder / "elsewhere")),
    }


class EarlierRelease(BaseHTTPRequestHandler):
    """Answers as the control socket did before it knew models, launches, `stop` or `cordon`."""

    def do_GET(self):
        status = {"state": "serving", "ready": True, "paused": False, "incident": None}
        status |= {"degraded": ["eager"], "rungs": [{"steps": ["eager"]}]}
        self.reply(200, status | {"engine_pid": self.server.engine_pid})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.engine_pid += self.path == "/restart"
        self.reply(202 if self.path in {"/restart", "/reset"} else 404, {})

    def reply(self, code, document):
        self.wfile.write(f"HTTP/1.0 {code} X\r\n\r\n{json.dumps(document)}".encode())


def test_commands_cope_with_a_supervisor_of_the_earlier_release(rig):
    rig.state.mkdir(parents=True)
    path = str(rig.state / control_socket.NAME)
    with socketserver.UnixStreamServer(path, EarlierRelease) as server:
        server.engine_pid = 1
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        listed = rig.command("list", "--supervisor-state-dir", rig.state.parent)
        assert listed.stdout.split()[4:] == [str(rig.port), "-", "serving", "eager"]
        assert "eager" in rig.command("reset").stdout
        assert rig.command("restart", "--wait").returncode == 0
        assert f"run `kill {os.getpid()}` instead" in rig.command("stop").stderr
        for words in (["logs", "--follow"], ["pause", "--for", "1h"]):
            refused = rig.command(*words)
            assert refused.returncode == 1
            assert "earlier release" in refused.stderr
        server.shutdown()
