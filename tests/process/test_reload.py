"""What a reload reads, refuses, keeps and stores. The requests are in tests/proxy."""

import json
import os
import random
import subprocess
import time

import pytest

from tests.checkpoints import write_safetensors
from tests.harness import is_alive, wait_for
from tests.receiver import receiver

KILLS = int(os.environ.get("KILLS", 3))
CANNOT_LOAD = {"start_error": "ValueError: Model architectures ['New'] are not supported for now."}


def arguments(rig, *words, model="fake"):
    return ["--", model, "--host", "127.0.0.1", "--port", str(rig.port), *words]


def test_both_config_files_are_read_again_and_a_rollback_has_their_old_content(rig):
    ours, theirs = rig.folder / "ours.yaml", rig.folder / "vllm.yaml"
    ours.write_text("max-restarts: 4")
    theirs.write_text("max-num-seqs: 1")
    rig.script({}, {}, CANNOT_LOAD, {})
    supervisor = rig.serve("--config", theirs, "--supervisor-config", ours)
    supervisor.serving()
    ours.write_text("max-restarts: 5")
    theirs.write_text("max-num-seqs: 2")
    assert rig.command("reload").returncode == 0
    assert rig.launch(2)["config"] == "max-num-seqs: 2"

    ours.write_text("max-restarts: 6")
    theirs.write_text("max-num-seqs: 3")
    failed = rig.command("reload")
    lines = [line for line in failed.stderr.splitlines() if not line.startswith(" ")]
    assert (failed.returncode, len(lines)) == (1, 5)
    assert "['New'] are not supported" in lines[2]
    assert rig.launch(4)["config"].strip() == "max-num-seqs: 2"
    assert "of at most 5 in a row" in supervisor.serving(restarts=3)["next"]
    assert rig.finished_incident()["faults"][0]["diagnosis"]["action"] == "roll_back"
    wait_for(lambda: supervisor.metric("command_differs"))
    assert f"{theirs} differs from what runs" in rig.command("status").stdout


def test_settings_alone_apply_to_the_running_engine(rig):
    supervisor = rig.serve("--supervisor-hang-timeout=1h")
    engine = supervisor.serving()["engine_pid"]
    with receiver() as hook:
        words = ("--supervisor-hang-timeout=1", "--supervisor-webhook", hook.url)
        assert (
            "new hang-timeout, webhook; the engine runs on"
            in rig.command("reload", "--", *words).stdout
        )
        assert supervisor.status()["engine_pid"] == engine
        assert hook.url not in rig.command("status").stdout
        supervisor.await_probes(2)
        rig.set_mode("frozen")
        assert wait_for(lambda: hook.posts)[0]["kind"] == "engine_hang"


def test_what_cannot_work_is_refused_by_name_and_stops_nothing(rig):
    supervisor = rig.serve()
    engine, model = supervisor.serving()["engine_pid"], rig.folder / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    write_safetensors(model / "model.safetensors", {"weight": ("F32", [64])})
    os.truncate(model / "model.safetensors", 200)
    for words, named in (
        (["--", "fake", "--host", "127.0.0.1"], f"the port (now {rig.port}) cannot change"),
        (
            arguments(rig, "--supervisor-listen=127.0.0.1:1", "--supervisor-proxy"),
            "listen and proxy",
        ),
        (arguments(rig, "--supervisor-hang-timeout=soon"), "--supervisor-hang-timeout"),
        (arguments(rig, "--config", "missing.yaml"), "cannot read missing.yaml"),
        (arguments(rig, model="/no/such/model"), "/no/such/model is neither"),
        (arguments(rig, model=model), "model.safetensors"),
        (["--cancel"], "no reload is in progress"),
    ):
        refused = rig.command("reload", *words)
        assert (refused.returncode, named in refused.stderr) == (1, True), refused.stderr
    secrets = ("--api-k", "SECRET", "--supervisor-standby-env=MY_TOKEN=SECRET")
    rig.command("reload", "--replace-all", *arguments(rig, *secrets, "--supervisor-backoff=soon"))
    assert supervisor.status()["command"]["differs"]
    assert "SECRET" not in rig.command("status").stdout
    assert rig.command("reload", "fake").returncode == 2
    assert supervisor.serving()["engine_pid"] == engine
    assert rig.command("reload", "--force", *arguments(rig, model=model)).returncode == 0


@pytest.mark.slow
def test_no_restart_is_taken_while_a_reload_is_checked_and_a_cancel_stops_nothing(rig):
    supervisor = rig.serve()
    engine = supervisor.serving()["engine_pid"]
    os.mkfifo(rig.folder / "blocks.yaml")
    argv = [rig.program, "reload", *arguments(rig, "--config", "blocks.yaml")]
    with subprocess.Popen(argv, env=rig.environ) as command:
        wait_for(lambda: supervisor.metric("reloading"))
        assert "a reload is in progress" in rig.command("restart").stderr
        assert rig.command("reload", "--cancel").returncode == 0
        assert command.wait(30) == 1
    assert supervisor.serving()["engine_pid"] == engine


@pytest.mark.slow
def test_steps_stay_with_the_arguments_that_needed_them(rig):
    rig.script({}, CANNOT_LOAD, {})
    supervisor = rig.serve()
    supervisor.serving()
    rig.command("pin", "eager")
    assert rig.command("reload", *arguments(rig, "--max-num-seqs=2")).returncode == 1
    assert rig.command("reload", *arguments(rig, "--uvicorn-log-level=info")).returncode == 0
    assert rig.command("reload", *arguments(rig, "--max-num-seqs=2")).returncode == 0
    has_step = ["--enforce-eager" in rig.launch(number)["argv"] for number in (2, 3, 4, 5)]
    assert has_step == [False, True, True, False]
    assert "goes without eager" in supervisor.events("reload_asked")[-1]["detail"]
    assert supervisor.status()["command"]["running"] is None
    command = json.loads(rig.command("status", "--json").stdout)["command"]
    assert ("--max-num-seqs" in command["running"], "--max-num" in command["on_restart"]) == (
        True,
        False,
    )

    rig.command("pin", "eager")
    rig.command("stop")
    assert rig.serve("--max-num-seqs=2").serving()["degraded"] == ["eager"]


@pytest.mark.slow
def test_new_weights_at_the_old_path_and_new_variables_need_a_launch(rig):
    weights = rig.folder / "fake" / "weights.bin"
    weights.parent.mkdir()
    weights.write_text("old")
    supervisor = rig.serve("--supervisor-max-restarts=3")
    supervisor.serving()
    weights.write_text("newer")
    rig.command("reload", "--force")
    supervisor.serving(restarts=1)

    rig.environ["NEW"] = "yes" * 20_000
    words = ("--force", "--replace-all", "--pid", supervisor.process.pid, *arguments(rig))
    assert rig.command("reload", *words).returncode == 0
    assert rig.launch(3)["environ"]["NEW"] == rig.environ["NEW"]
    status = supervisor.serving(restarts=2)
    assert ("at most 10" in status["next"], status["command"]["differs"]) == (True, False)


@pytest.mark.slow
def test_a_reload_ends_a_crash_loop_that_has_been_given_up(rig):
    rig.script({"start_error": CANNOT_LOAD["start_error"], "cured_by": "--trust-remote-code"})
    supervisor = rig.serve("--supervisor-on-give-up=stay")
    supervisor.until(state="failed")
    assert "NOT serving" in rig.command("reload", *arguments(rig, "--seed=1")).stderr
    assert rig.command("reload", *arguments(rig, "--trust-remote-code")).returncode == 0
    assert supervisor.status()["ready"]


@pytest.mark.slow
def test_new_settings_reach_a_start_and_launch_an_engine_that_is_down(rig):
    rig.script(CANNOT_LOAD, {}, {"mode": "held"})
    supervisor = rig.serve("--supervisor-on-give-up=stay")
    supervisor.until(state="failed")
    assert rig.command("reload").returncode == 0
    rig.command("restart")
    supervisor.until(state="starting", restarts=2)
    assert rig.command("reload", "--", "--supervisor-startup-timeout=1").returncode == 0
    supervisor.event("startup_timeout")


@pytest.mark.slow
@pytest.mark.timeout(60 + 10 * KILLS)
def test_a_kill_at_any_moment_of_a_reload_leaves_no_process_and_a_state_that_opens(rig):
    chance = random.Random(15)
    rig.script({"start_error": CANNOT_LOAD["start_error"], "cured_by": "--good"})
    for _ in range(KILLS):
        standby = chance.choice(["off", "awake"])
        supervisor = rig.serve("--good", "--supervisor-proxy", f"--supervisor-standby={standby}")
        supervisor.serving()
        assert not supervisor.events("state_damaged")
        words = arguments(rig, "--max-num-seqs=2", *["--good"] * chance.randrange(2))
        with subprocess.Popen([rig.program, "reload", *words], env=rig.environ) as command:
            wait_for(lambda supervisor=supervisor: supervisor.status()["reload"], every=0.01)
            time.sleep(chance.uniform(0, 1.5))  # The random moment is the point.
            left = [process.pid for process in supervisor.descendants()]
            supervisor.process.kill()
            assert command.wait(30) in {0, 1}
        wait_for(lambda left=left: not any(map(is_alive, left)))
        wait_for(lambda: not any(rig.remains_of(n + 1) for n in range(rig.launches())))
    assert rig.serve("--good").serving()
    assert not rig.supervisors[-1].events("state_damaged")
