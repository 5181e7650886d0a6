"""The operator's commands, and the record of an incident."""

import json
import stat

import pytest

from tests.harness import free_port, wait_for

PROMPT = "my private question"


def test_pause_suspends_hang_detection_and_restarts_until_resume(rig):
    supervisor = rig.serve("--supervisor-hang-timeout=1.5")
    supervisor.serving()
    assert rig.command("pause").returncode == 0
    assert supervisor.metric("paused") == 1
    rig.set_mode("frozen")
    supervisor.await_probes(3, "unanswered")
    assert supervisor.status()["state"] == "serving"

    rig.set_mode("exit")
    supervisor.until(reason="held")
    assert rig.launches() == 1
    assert rig.remains_of(1) == []
    assert "until you run `vllm-supervisor resume`" in rig.command("status").stdout
    rig.command("resume")
    assert not supervisor.serving(restarts=1)["paused"]


def test_commands_find_a_supervisor_whose_state_is_elsewhere(rig):
    supervisor = rig.serve("--supervisor-hang-timeout=2m")
    supervisor.serving()
    socket = rig.state / "vllm-supervisor.sock"
    assert stat.S_IMODE(wait_for(lambda: socket.exists() and socket.stat()).st_mode) == 0o600
    rig.set_mode("exit")
    incident = rig.finished_incident()

    del rig.environ["VLLM_SUPERVISOR_STATE_DIR"]
    assert incident["id"] in rig.command("incidents", "--port", rig.port).stdout
    config = json.loads(rig.command("config", "--port", rig.port, "--json").stdout)
    assert config["settings"]["hang-timeout"] == {
        "value": "2m",
        "source": "--supervisor-hang-timeout",
    }


def test_the_port_is_asked_for_only_among_several(rig):
    assert rig.command("pause").returncode == 1
    assert rig.command("config").returncode == 0
    first = rig.serve()
    first.serving()
    rig.port = free_port()
    second = rig.serve()
    second.serving()
    unsure = rig.command("pause")
    assert unsure.returncode == 2
    assert all(f"{supervisor.port} (fake)" in unsure.stderr for supervisor in (first, second))
    assert rig.command("pause", "--port", first.port).returncode == 0
    assert first.status()["paused"] is True
    assert second.status()["paused"] is False


def test_a_state_folder_too_long_for_a_socket_still_has_commands(rig):
    rig.environ["VLLM_SUPERVISOR_STATE_DIR"] += "/deep" * 30
    rig.serve().serving()
    assert rig.command("pause").returncode == 0


def test_reset_works_on_the_memory_of_a_supervisor_that_has_left(rig):
    rig.script({"start_error": "cuda"}, {})
    supervisor = rig.serve("--supervisor-max-restarts=0")
    assert supervisor.exit_code() == 1
    assert "the next start will have" in supervisor.event("out_of_restarts")["detail"]
    reset = rig.command("reset", "--port", rig.port)
    assert reset.returncode == 0
    assert f"\n  vllm-supervisor pin sync_scheduling --port {rig.port}\n" in reset.stdout
    assert rig.serve().serving()["degraded"] == []


def test_the_commands_that_reset_prints_bring_the_steps_back(rig):
    supervisor = rig.serve()
    supervisor.serving()
    assert "no steps and no pins" in rig.command("reset").stdout
    rig.command("pin", "eager")
    said = rig.command("reset").stdout.splitlines()
    assert "These steps are forgotten: eager (pinned)." in said
    assert supervisor.status()["pinned"] == []
    assert rig.command(*said[-1].split()[1:]).returncode == 0
    assert supervisor.status()["pinned"] == ["eager"]


def test_an_incident_is_a_bug_report_without_secrets_or_prompts(rig):
    lines = [
        f"INFO Received request a: prompt: '{PROMPT}', params: x, prompt_token_ids: [7, 7].",
        f'DEBUG Request a JSON body: {{"messages": [{{"content": "{PROMPT}"}}]}}',
        json.dumps({"message": f"Received request b: prompt: {PROMPT + chr(39)!r}"}),
        "WARNING the key is key-of-the-test \x1b]0;title\x07 ``` </details>",
    ]
    (rig.folder / "emit-stdout").write_text("\n".join([*lines, ""]))
    (rig.folder / "emit-stderr").touch()
    supervisor = rig.serve("--api-key", "key-of-the-test", "--hf-token", "k1")
    supervisor.serving()
    rig.set_mode("emit")
    wait_for(lambda: rig.did("emit"))
    rig.set_mode("device_fault")
    incident = rig.finished_incident()
    assert incident["outcome"] == "recovered"
    assert incident["launch"]["versions"]["vllm"] == "0.32.0"
    assert incident["downtime_seconds"] > 0
    assert supervisor.status()["incident"] == incident["id"]

    report = rig.command("incidents", incident["id"]).stdout
    for part in ("# vLLM: device_fault", "--no-async-scheduling", "Traceback (most", "````text"):
        assert part in report
    for private in (PROMPT, "[7, 7]", "key-of-the-test", "k1", "\x1b"):
        assert private not in report + str(incident).replace("\\x1b", "").replace(
            str(rig.folder), ""
        )
    assert rig.command("incidents", "nothing").returncode == 2


def test_stacks_are_taken_before_a_hung_engine_is_killed(rig):
    rig.install("py-spy", '#!/bin/sh\necho "stack of $(cat /proc/$4/comm)"\n')
    supervisor = rig.serve("--supervisor-hang-timeout=1.5")
    supervisor.serving()
    rig.set_mode("frozen")
    stacks = rig.finished_incident()["faults"][0]["evidence"]["stacks"]
    assert next(iter(stacks.values())) == "stack of VLLM::Worker"


@pytest.mark.slow
def test_only_the_latest_incidents_are_kept(rig):
    supervisor = rig.serve("--supervisor-max-incidents=2")
    ids = []
    for launch in (1, 2, 3):
        supervisor.serving(restarts=launch - 1)
        rig.set_mode("exit", launch)
        ids.append(supervisor.serving(restarts=launch)["incident"])
    wait_for(lambda: [path.stem for path in sorted(rig.state.glob("incidents/*.json"))] == ids[1:])
    (rig.state / "incidents" / f"{ids[1]}.json").write_text("{")
    listed = rig.command("incidents", "--json")
    assert [row["id"] for row in json.loads(listed.stdout)["incidents"]] == ids[2:]
    assert ids[1] in listed.stderr


@pytest.mark.slow
def test_a_restart_that_was_asked_for_is_an_outage_if_its_start_fails(rig):
    rig.script({}, {"start_error": "cuda"}, {})
    supervisor = rig.serve()
    supervisor.serving()
    rig.command("restart")
    assert supervisor.serving(restarts=2)["downtime_seconds"] > 0
    assert rig.finished_incident()["downtime_seconds"] > 0
