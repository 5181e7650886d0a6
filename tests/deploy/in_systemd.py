"""Runs in a booted Debian, with the project at /source. Writes what it sees to /results."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

UNIT = "vllm-supervisor@test"
FAKE = Path("/var/cache/vllm/fake")
ENVIRONMENT = Path("/etc/vllm-supervisor/test.env")
KERNELS = "/opt/vllm/lib/python3.12/site-packages/flashinfer_cubin/cubins"
# What the engine can do from inside the unit. Each success leaves a file.
TRIALS = f"""
mkdir -p {KERNELS}/flashinfer/trtllm && touch {FAKE}/can-write-kernels
touch {KERNELS}/../code.py && touch {FAKE}/can-write-code
test -w /tmp/nvidia-mps/control && touch {FAKE}/can-reach-mps
test -e /tmp/source && touch {FAKE}/can-see-tmp
"""
UNSUPPORTED = "ValueError: Model architectures ['X'] are not supported for now."
SHORTER_WAITS = "TimeoutStartSec=8\nWatchdogSec=4\nTimeoutAbortSec=1\nRestartSec=100ms\n"


def sh(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def show(name):
    return sh(f"systemctl show {UNIT} --value -p {name}").strip()


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, sh(f"journalctl -u {UNIT} -n 60")
        time.sleep(0.1)


def script(*launches):
    (FAKE / "script.json").write_text(json.dumps(launches))


def launches():
    return len(list(FAKE.glob("launch-*.json")))


def status():
    return json.loads(sh("env -i /usr/local/bin/vllm-supervisor status --json"))


def latest_launch():
    return json.loads((FAKE / f"launch-{launches()}.json").read_text())


def set_variables(*lines):
    """A later line of the environment file overrides an earlier one."""
    ENVIRONMENT.write_text(ENVIRONMENT.read_text() + "".join(f"{line}\n" for line in lines))


def begin_reload(*lines):
    set_variables(*lines)
    return subprocess.Popen(["systemctl", "reload", UNIT])


def install():
    sh(f"""set -e
        mkdir /tmp/source && cd /source
        cp -r pyproject.toml README.md LICENSE supervisor /tmp/source
        PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels sh deploy/docker/install.sh /tmp/source /tmp/out
        cp -a /tmp/out/opt /tmp/out/usr /
        cp tests/fake_vllm/engine.py /opt/
        printf '#!/bin/sh{TRIALS}exec python3 /opt/engine.py "$@"\\n' >/usr/local/bin/vllm
        chmod +x /usr/local/bin/vllm
        mkdir -p {KERNELS} /tmp/nvidia-mps
        mkfifo -m 666 /tmp/nvidia-mps/control

        cd deploy/systemd
        systemd-sysusers $PWD/vllm.sysusers.conf
        install -m 644 vllm-supervisor@.service /etc/systemd/system/
        install -D -m 600 example.env /etc/vllm-supervisor/test.env

        echo FAKE_VLLM={FAKE} >>/etc/vllm-supervisor/test.env
        install -d -o vllm -g vllm {FAKE.parent} {FAKE}
        mkdir /etc/systemd/system/{UNIT}.service.d
        printf '[Service]\\n{SHORTER_WAITS}' >/etc/systemd/system/{UNIT}.service.d/test.conf
    """)


def observe():
    def now():
        names = ("ActiveState", "NRestarts", "StatusText", "ExecMainStatus", "MainPID")
        return {name: show(name) for name in names} | {"launches": launches()}

    def after(reload):
        wait_for(lambda: reload.poll() is not None)
        launch = latest_launch()
        config = json.loads(sh("vllm-supervisor config --json"))
        return now() | {
            "exit code": reload.returncode,
            "argv": launch["argv"],
            "variable": launch["environ"].get("ADDED"),
            "hang-timeout": config["settings"]["hang-timeout"]["value"],
            "journal": sh(f"journalctl -u {UNIT}"),
        }

    script({"mode": "held"}, {})
    sh(f"systemctl start --no-block {UNIT}")
    wait_for(lambda: "loading" in show("StatusText"))
    time.sleep(10)  # It has to outlast TimeoutStartSec.
    yield "slow start", now()
    (FAKE / "mode-1").write_text("ok")
    wait_for(lambda: show("ActiveState") == "active")

    (FAKE / "mode-1").write_text("device_fault")
    wait_for(lambda: show("StatusText").startswith("serving; degraded"))
    yield "crash", now()
    yield "access", sorted(path.name for path in FAKE.glob("can-*"))
    yield "status as root", status()

    os.kill(int(show("MainPID")), signal.SIGSTOP)
    wait_for(lambda: show("NRestarts") == "1" and show("ActiveState") == "active")
    yield "frozen", now() | {"journal": sh(f"journalctl -u {UNIT}")}

    reload = begin_reload(
        r'''ARGS="Qwen/Qwen3-0.6B --port 8000 --hf-overrides '{\"a\": 1}'"''',
        "ADDED=good",
        "VLLM_SUPERVISOR_HANG_TIMEOUT=2m",
    )
    yield "reloaded", after(reload)

    script({"start_error": UNSUPPORTED, "cured_by": "Qwen3-0.6B"})
    yield "rolled back", after(begin_reload('ARGS="other/model --port 8000"', "ADDED=bad"))

    sh(f"systemctl stop {UNIT}")
    yield "stopped", now()

    # With a standby the old engine keeps serving, so only the reload itself extends the timeout.
    script({})
    set_variables("VLLM_SUPERVISOR_PROXY=on", "VLLM_SUPERVISOR_STANDBY=awake")
    sh(f"systemctl start {UNIT}")
    wait_for(lambda: status()["standby"]["state"] == "ready")
    script({"mode": "held"})
    new = launches() + 1
    reload = begin_reload("ADDED=slow")
    wait_for(lambda: launches() == new)
    time.sleep(10)  # It has to outlast TimeoutStartSec.
    yield "slow reload", now()
    script({})
    (FAKE / f"mode-{new}").write_text("ok")
    wait_for(lambda: reload.poll() is not None)
    yield "slow reload's exit code", reload.returncode
    sh(f"systemctl stop {UNIT}")
    yield "launches before the hopeless one", launches()

    sh("rm -r /opt/vllm /tmp/nvidia-mps")  # The unit must also start without these.
    script({"start_error": UNSUPPORTED})
    sh(f"systemctl start --no-block {UNIT}")
    wait_for(lambda: show("ActiveState") == "failed")
    yield "hopeless", now()
    yield "incidents as root", sh("env -i /usr/local/bin/vllm-supervisor incidents")


install()
Path("/results/seen.json").write_text(json.dumps(dict(observe())))
