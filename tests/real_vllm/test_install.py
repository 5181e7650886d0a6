"""The package installs and runs outside the checkout, and leaves vLLM's packages alone."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*argv, **options):
    return subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "supervisor", folder / "supervisor")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for words in (("init", "-q"), ("add", "."), (*identity, "commit", "-qm", "test")):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, repository)
    (path,) = folder.glob("*.whl")
    return path


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_supervises(source, wheel, repository, tmp_path):
    run(sys.executable, "-m", "venv", tmp_path)
    run(
        tmp_path / "bin/pip",
        "install",
        "-q",
        wheel if source == "wheel" else f"git+file://{repository}",
    )
    flags = ("--supervisor-max-restarts=1", "--supervisor-engine-url=http://127.0.0.1:11999")
    argv = [
        tmp_path / "bin/vllm-supervisor",
        "run",
        *flags,
        "--supervisor-state-dir=.",
        "--",
        "echo",
        "launched",
    ]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "launched\n" * 2)


def test_it_changes_no_package_in_vllms_environment(wheel, vllm_python):
    pip = (vllm_python, "-m", "pip", "-q")
    plan = json.loads(run(*pip, "install", "--dry-run", "--report", "-", wheel))["install"]
    assert {item["metadata"]["name"] for item in plan} == {"vllm-supervisor", "structlog"}
    assert "structlog" not in run(*pip[:-1], "freeze")  # So it is an addition, not an upgrade.
