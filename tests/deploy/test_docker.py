"""The Dockerfile under podman, and the Compose file under Compose."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import BOX, CONDA, DEPLOY, ROOT, run


@pytest.fixture(scope="module")
def seen():
    work = tempfile.mkdtemp(prefix="podman-")
    try:
        return json.loads(run(BOX, sys.executable, "-m", "tests.deploy.in_podman", work, cwd=ROOT))
    finally:
        shutil.rmtree(work)


def test_the_image_adds_one_link_and_changes_no_package(seen):
    assert seen["files changed"] == ["/usr/local/bin/vllm-supervisor"]


def test_vllm_gets_the_arguments_and_none_of_our_packages(seen):
    assert seen["launch"]["argv"] == ["serve", "m", "--port", "8123"]
    assert "PYTHONPATH" not in seen["launch"]["environ"]


def test_the_image_for_sglang_takes_a_whole_command(seen):
    assert "cannot run sglang: no such program" in seen["without SGLang"]


def test_it_recovers_without_zombies_and_stops_with_0(seen):
    assert seen["status"]["restarts"] == 1
    assert seen["zombies"] == []
    assert seen["exit code"] == 0


def test_the_health_check_fails_until_the_engine_serves(seen):
    assert seen["healthy while loading"] is False
    assert seen["status"]["ready"] is True


def test_compose_accepts_its_file_and_what_it_names_exists():
    shown = run(CONDA / "docker-compose", "-f", DEPLOY / "compose/compose.yaml", "config")
    services = yaml.safe_load(shown)["services"]
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")

    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    config += (DEPLOY / "grafana/provisioning/datasources/prometheus.yaml").read_text()
    for name in ("vllm", "alertmanager", "prometheus"):
        assert all(f"{name}:{port['target']}" in config for port in services[name]["ports"])
