"""Runs in the box: builds the Dockerfile on a stand-in base, and prints what its container does."""

import json
import subprocess
import sys
from pathlib import Path

import psutil

from tests.deploy.tools import ROOT, ROOTFS, run
from tests.harness import wait_for

WORK = Path(sys.argv[1])
PODMAN = ["podman", "--root", f"{WORK}/store", "--runroot=/run/containers", "--tmpdir=/run/podman"]
PODMAN += ["--runtime=crun", "--cgroup-manager=cgroupfs", "--events-backend=none"]
BUILD = ["build", "--pull-never", "--format=docker", "--isolation=chroot"]
# Like vLLM's: a `vllm` on PATH, and a package that we need in a version that we cannot use.
STAND_IN = """
FROM localhost/debian
ENV PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels FAKE_VLLM=/fake PATH=/usr/local/bin:/usr/bin:/bin
COPY engine.py /opt/
RUN printf '#!/bin/sh\\nexec python3 /opt/engine.py "$@"\\n' >/usr/local/bin/vllm \\
 && chmod +x /usr/local/bin/vllm \\
 && echo 'raise ImportError' >/usr/lib/python3/dist-packages/pydantic.py
USER 1234
ENTRYPOINT ["vllm", "serve"]
"""


def podman(*words):
    return run(*PODMAN, *words)


def is_healthy():
    return (
        subprocess.run([*PODMAN, "healthcheck", "run", "it"], capture_output=True).returncode == 0
    )


def build():
    run(
        "sh", "-c", f'tar -C "{ROOTFS}" -c . | "$@" import --quiet - localhost/debian', "-", *PODMAN
    )
    (WORK / "Dockerfile").write_text(STAND_IN)
    podman(*BUILD, "-t", "localhost/base", "-f", WORK / "Dockerfile", ROOT / "tests/fake_vllm")
    ours = *BUILD, "--layers", "--build-arg=BASE_IMAGE=localhost/base"
    podman(*ours, "-t", "localhost/ours", ROOT)
    podman(*ours, "-t", "localhost/for-sglang", "--target=sglang", ROOT)


def observe():
    start = ["run", "--pull=never", "--network=none", "--cgroups=disabled"]
    listing = "find /usr /etc -type f,l | sort | xargs -d '\\n' cksum 2>/dev/null; true"
    base, ours = (
        set(
            podman(
                *start, "--rm", "--entrypoint=sh", f"localhost/{image}", "-c", listing
            ).splitlines()
        )
        for image in ("base", "ours")
    )
    yield (
        "files changed",
        sorted(
            {line.split()[-1] for line in base ^ ours}
            - {"/etc/hostname", "/etc/hosts", "/etc/mtab"}
        ),
    )

    refusal = subprocess.run(
        [*PODMAN, *start, "--rm", "localhost/for-sglang", "sglang", "serve"], capture_output=True
    )
    yield "without SGLang", refusal.stderr.decode()

    fake = WORK / "fake"
    fake.mkdir()
    fake.chmod(0o777)
    (fake / "script.json").write_text(json.dumps([{"mode": "held"}, {}]))
    podman(
        *start,
        "-d",
        "--name=it",
        "--read-only",
        f"-v={fake}:/fake",
        "localhost/ours",
        "m",
        "--port",
        "8123",
    )
    wait_for((fake / "launch-1.json").exists)
    yield "healthy while loading", is_healthy()
    (fake / "mode-1").write_text("ok")
    wait_for(is_healthy)
    (fake / "mode-1").write_text("exit")
    wait_for((fake / "launch-2.json").exists)
    wait_for(is_healthy)
    yield "launch", json.loads((fake / "launch-2.json").read_text())
    yield "status", json.loads(podman("exec", "it", "vllm-supervisor", "status", "--json"))
    first = psutil.Process(int(podman("inspect", "it", "--format={{.State.Pid}}")))
    yield "zombies", [p.name() for p in first.children(True) if p.status() == psutil.STATUS_ZOMBIE]
    podman("stop", "it")
    yield "exit code", int(podman("inspect", "it", "--format={{.State.ExitCode}}"))


build()
try:
    print(json.dumps(dict(observe())))
finally:
    subprocess.run([*PODMAN, "logs", "it"], stdout=sys.stderr)
    podman("rm", "--all", "--force")
