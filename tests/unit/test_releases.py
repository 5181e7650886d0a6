"""The steps keep to the table of releases, and the check of that table notices a change."""

from pathlib import Path

import pytest

from vllm_supervisor.engines.common.versions import version_text
from vllm_supervisor.engines.vllm import releases
from vllm_supervisor.engines.vllm.adapter import VllmAdapter
from vllm_supervisor.engines.vllm.version import NEWEST, OLDEST

EDGES = sorted({OLDEST, NEWEST, *(edge for s in releases.NAMES.values() for edge in s if edge)})
SOURCES = {
    "vllm/envs.py": 'VLLM_SIZE: int = 2 * 8\nall = {"VLLM_SIZE": 1, "VLLM_UNUSED": 2}',
    "vllm/worker.py": "envs.VLLM_SIZE",
    "vllm/engine/arg_utils.py": 'group.add_argument("--moe-backend")',
    "vllm/config/kernel.py": 'MoEBackend = Literal["auto", "marlin"]',
}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return __import__("check_versions")


@pytest.mark.parametrize("release", EDGES, ids=version_text)
def test_steps_set_only_what_the_release_has(script, release):
    written = list(script.names_written(release))
    assert written
    assert [pair for pair in written if not releases.has(release, pair[1])] == []


def test_a_package_is_read_from_its_source(script):
    package = script.Package(SOURCES)
    names = ["VLLM_SIZE", "VLLM_UNUSED", "--moe-backend marlin", "--moe-backend triton", "--other"]
    assert [name for name in names if package.has(name)] == ["VLLM_SIZE", "--moe-backend marlin"]
    assert package.default("VLLM_SIZE") == 16


def test_the_check_names_what_has_moved(script):
    found = list(script.differences((9, 0, 0), SOURCES))
    assert "raise NEWEST" in found[0]
    assert "--moe-backend triton is only in the table" in found
    assert "the step triton_moe sets --moe-backend triton, which the package lacks" in found
    assert not any("--moe-backend marlin" in line for line in found)


@pytest.mark.parametrize(("version", "warnings"), [(version_text(NEWEST), 0), ("9.0.0", 1)])
def test_a_newer_release_is_reported_at_the_start(monkeypatch, version, warnings):
    adapter = VllmAdapter()
    monkeypatch.setattr(adapter, "installed_version", lambda _: version)
    command = adapter.recognise(["vllm", "serve", "m"], {})
    assert len(adapter.caveats(command, adapter.target(command, {}))) == warnings
