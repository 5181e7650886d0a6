"""Files that a release stored, or that were written for it, mean the same to today's code."""

import json
import socket
import subprocess
from pathlib import Path

import pytest
import trustme

from tests.compatibility.scenarios import SCENARIOS, without_local_paths
from tests.compatibility.surface import RELEASES
from tests.harness import wait_for
from tests.receiver import receiver

each_scenario = pytest.mark.parametrize("name", SCENARIOS)
UNFUSED = '"pass_config":{"fuse_allreduce_rms":false}'
GAINED = (
    "FLASHINFER_CUBIN_DIR=",
    "VLLM_ALLREDUCE_USE_FLASHINFER=0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM=0",
    f"--compilation-config '{{{UNFUSED}}}'",
)


@pytest.fixture(params=sorted(RELEASES.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text())


def cut_to(shape, value):
    """Drop the fields of `value` that `shape` lacks, because a later release may add some."""
    if isinstance(shape, dict) and isinstance(value, dict):
        return {key: cut_to(shape[key], value[key]) for key in shape if key in value}
    if isinstance(shape, list) and isinstance(value, list) and len(shape) == len(value):
        return list(map(cut_to, shape, value))
    return value


def without_corrections(value):
    """Remove what two steps and the proxy have gained, without which they did not fully work."""
    if isinstance(value, list) and value[-2:] == ["--port", "0"]:
        value = value[:-2]
    if isinstance(value, dict):
        return {key: without_corrections(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_corrections(each) for each in value if not is_gained(each)]
    return value.replace(f"{UNFUSED},", "") if isinstance(value, str) else value


def is_gained(value):
    return isinstance(value, str) and value.startswith(GAINED)


def assert_contains(found, expected):
    assert without_corrections(cut_to(expected, found)) == expected


@each_scenario
def test_a_start_takes_from_the_state_folder_what_the_release_took(rig, release, name):
    scenario = SCENARIOS[name]
    scenario.restore(rig, release / name / "state")
    with socket.socket(socket.AF_UNIX) as stale:  # Git cannot store the socket's file.
        stale.bind(str(scenario.state(rig) / "vllm-supervisor.sock"))
    assert_contains(scenario.start_again(rig), read(release / name / "next-start.json"))
    (supervisor,) = rig.supervisors
    for warning in ("state_damaged", "state_unavailable", "memory_dropped", "control_unavailable"):
        assert supervisor.events(warning) == []


def test_the_processes_in_a_stored_process_record_are_ended(rig, release):
    scenario = SCENARIOS["killed"]
    scenario.restore(rig, release / "killed/state")
    path = rig.state / "processes.json"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as survivor:
        # The recorded processes are long gone, so a live one takes the place of the last.
        record = read(path)
        started = Path(f"/proc/{survivor.pid}/stat").read_text().rpartition(")")[2].split()[19]
        record["processes"][-1] = [survivor.pid, int(started)]
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        record["realm"] = f"{boot} {Path('/proc/self/ns/pid').readlink()}"
        path.write_text(json.dumps(record))
        supervisor = rig.start(*scenario.command)
        assert str(survivor.pid) in supervisor.event("leftovers_reaped")["detail"]
        assert survivor.wait(30) < 0


def texts_to_show(incident):
    launch = incident["launch"]
    yield from (incident["id"], launch["command"], *launch["changes"])
    yield from filter(None, [*launch["versions"].values(), incident["outcome"], incident["drill"]])
    yield from incident["requests"]
    for entry in incident["timeline"]:
        yield from (entry["at"][:19], entry["event"], entry["detail"])
    for fault in incident["faults"]:
        diagnosis, evidence = fault["diagnosis"], fault["evidence"]
        yield from (diagnosis[name] for name in ("kind", "phase", "root_cause", "explanation"))
        yield from (*diagnosis["advice"], *fault["changes"], *evidence["log"], *evidence["devices"])
        yield from (f"{name}={value}" for name, value in diagnosis["facts"].items())
        yield from (
            *evidence["stacks"],
            *evidence["stacks"].values(),
            evidence["exit_status"] or "",
        )


@each_scenario
def test_stored_incidents_are_listed_and_shown_whole(rig, release, name):
    scenario = SCENARIOS[name]
    scenario.restore(rig, release / name / "state")
    folder = scenario.state(rig)
    rows = [row | {"port": folder.name} for row in read(release / name / "incidents.json")]
    assert_contains(json.loads(rig.command("incidents", "--json").stdout)["incidents"], rows)
    for row in rows:
        stored = read(folder / "incidents" / f"{row['id']}.json")
        assert_contains(json.loads(rig.command("incidents", row["id"], "--json").stdout), stored)
        # The report escapes what Markdown would interpret.
        report = rig.command("incidents", row["id"]).stdout.replace("\\", "")
        assert [
            text for text in texts_to_show(stored) if text.replace("\\", "") not in report
        ] == []


def test_a_config_file_with_every_setting_is_shown_whole(rig, release):
    rig.environ = {"HOME": str(rig.folder)}
    (rig.folder / "site.yaml").write_text((release / "every-setting.yaml").read_text())
    shown = rig.command("config", "--json", "--supervisor-config=site.yaml").stdout
    expected = read(release / "config.json")
    assert [
        name for name, entry in expected["settings"].items() if entry["source"] == "default"
    ] == []
    assert_contains(json.loads(without_local_paths(shown, rig)), expected)


def test_a_config_file_with_every_setting_is_in_effect(rig, release):
    rig.environ = {name: rig.environ[name] for name in ("PATH", "HOME", "TMPDIR", "FAKE_VLLM")}
    rig.environ["FAKE_PORT"] = str(rig.port)
    certificate = trustme.CA().issue_cert("client")
    certificate.private_key_and_cert_chain_pem.write_to_path(rig.folder / "client.pem")
    rig.script({"start_error": "KeyError: 'magic number 7'"}, {"start_error": "cuda"})
    with receiver() as hook:
        text = (release / "every-setting.yaml").read_text()
        for old, new in ((8001, rig.port), (9001, rig.port + 1000), (9002, hook.server_port)):
            text = text.replace(f"127.0.0.1:{old}", f"127.0.0.1:{new}")
        (rig.folder / "site.yaml").write_text(text)
        # These two exclude other settings in the file.
        switches = ("--supervisor-proxy=off", "--supervisor-observe-only=off")
        supervisor = rig.start("serve", "fake", "--supervisor-config=site.yaml", *switches)
        status = supervisor.until(state="failed")
        wait_for(lambda: any(post["outcome"] == "gave_up" for post in hook.posts))
    assert status["restarts"] == 2
    assert status["degraded"] == ["site_rule", "piecewise_graphs"]
    assert status["spare"]["state"] != "off"
    assert rig.launch(3)["environ"]["OUR_SWITCH"] == "0"
    assert "TRITON_ATTN" in rig.launch(3)["argv"]
    assert (rig.folder / "kept-state" / str(rig.port) / "memory.json").exists()
    assert supervisor.process.poll() is None


def test_the_webhook_gets_every_field_that_the_release_sent(rig, release):
    with receiver() as hook:
        SCENARIOS["gave-up"].run(rig, "--supervisor-webhook", hook.url)
    expected = read(release / "gave-up/notices.json")
    assert len(hook.posts) == len(expected)
    for post, old in zip(hook.posts, expected, strict=True):
        assert {name: type(post.get(name, ...)) for name in old} == {
            name: type(value) for name, value in old.items()
        }
        for name in ("version", "event", "serving", "outcome", "kind", "root_cause", "fault_count"):
            assert post[name] == old[name]
