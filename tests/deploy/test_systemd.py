"""The shipped unit, under a real systemd that boots in a small Debian."""

import json

import pytest

from tests.deploy.tools import BOX, DEPLOY, ROOT, ROOTFS, run

UNIT = DEPLOY / "systemd/vllm-supervisor@.service"
CHECK = """
[Unit]
Wants=dbus.service
SuccessAction=exit-force
FailureAction=exit-force
[Service]
Type=oneshot
ExecStart=/usr/bin/python3 /source/tests/deploy/in_systemd.py
StandardError=file:/results/errors
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    results = tmp_path_factory.mktemp("systemd")
    (results / "check.service").write_text(CHECK)
    options = "--quiet --volatile=overlay --register=no --keep-unit --private-network"
    options += " --link-journal=no --console=passive"
    binds = (f"--bind-ro={ROOT}:/source", f"--bind={results}:/results")
    binds += (f"--bind-ro={results}:/usr/local/lib/systemd/system",)
    try:
        run(
            BOX,
            "systemd-nspawn",
            "-D",
            ROOTFS,
            *options.split(),
            *binds,
            "-b",
            "--",
            "--unit=check.service",
            # Nobody reads the console, so systemd would block once its status lines had filled it.
            "--show-status=no",
        )
    finally:
        print((results / "errors").read_text())
    return json.loads((results / "seen.json").read_text())


def test_systemd_knows_every_key_and_finds_the_unit_hardened(tmp_path):
    instance = tmp_path / "vllm-supervisor@test.service"
    instance.write_text(UNIT.read_text())
    run("systemd-analyze", "verify", "--recursive-errors=no", instance)
    run("systemd-analyze", "security", "--offline=true", "--threshold=40", instance)


def test_a_slow_start_outlasts_the_start_timeout(seen):
    expected = {
        "ActiveState": "activating",
        "NRestarts": "0",
        "StatusText": "starting; loading weights",
    }
    assert seen["slow start"].items() >= expected.items()


def test_a_crash_is_the_supervisors_business(seen):
    assert (
        seen["crash"].items() >= {"ActiveState": "active", "NRestarts": "0", "launches": 2}.items()
    )


def test_the_watchdog_restarts_a_frozen_supervisor_with_its_steps(seen):
    assert "Watchdog timeout" in seen["frozen"]["journal"]
    assert seen["frozen"]["launches"] == 3
    assert "degraded" in seen["frozen"]["StatusText"]


def test_the_engine_can_write_flashinfers_kernels_and_reach_mps_but_no_more(seen):
    assert seen["access"] == ["can-reach-mps", "can-write-kernels"]


def test_a_slow_reload_outlasts_the_start_timeout(seen):
    assert seen["slow reload"]["ActiveState"] == "reloading"
    assert seen["slow reload"]["StatusText"].startswith("serving")
    assert seen["slow reload's exit code"] == 0


def test_a_reload_applies_the_new_arguments_and_variables_in_the_same_supervisor(seen):
    expected = {"exit code": 0, "ActiveState": "active", "variable": "good", "hang-timeout": "2m"}
    assert seen["reloaded"].items() >= expected.items()
    assert {"--hf-overrides", '{"a": 1}'} <= set(seen["reloaded"]["argv"])
    assert seen["reloaded"]["MainPID"] == seen["frozen"]["MainPID"]


def test_a_bad_reload_fails_and_leaves_the_unit_active_as_it_was(seen):
    before, after = seen["reloaded"], seen["rolled back"]
    assert after["exit code"] == 1
    assert after["launches"] == before["launches"] + 2
    for name in ("ActiveState", "MainPID", "argv", "variable"):
        assert after[name] == before[name]
    assert after["StatusText"].startswith("serving")
    assert "model_unsupported" in after["journal"]


def test_a_stop_is_clean(seen):
    assert seen["stopped"]["ActiveState"] == "inactive"
    assert seen["stopped"]["ExecMainStatus"] == "0"


def test_exit_78_stays_failed_after_one_launch(seen):
    assert seen["hopeless"]["ExecMainStatus"] == "78"
    assert seen["hopeless"]["launches"] == seen["launches before the hopeless one"] + 1
    assert "model_unsupported" in seen["hopeless"]["StatusText"]


def test_root_finds_the_service_and_its_incidents_unaided(seen):
    assert "reset" in seen["status as root"]["undo"]
    assert all(word in seen["incidents as root"] for word in ("recovered", "gave_up"))
