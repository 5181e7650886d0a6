"""Checks the table of vLLM's releases, and every step, against the packages that vLLM published.

Each package is downloaded without its dependencies, read, and deleted. Nothing is installed.
The exit code is 1 if something differs, or if a release is newer than the table.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from step_output import names_written
from vllm_package import Package

from vllm_supervisor.engines.common.versions import Version, version_text
from vllm_supervisor.engines.vllm import releases, sleep, version
from vllm_supervisor.engines.vllm.version import NEWEST, OLDEST

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# The same wheel is read on every machine, whatever its own Python and processor are.
_TARGET = (
    "--only-binary=:all:",
    "--python-version=3.12",
    "--platform=manylinux1_x86_64",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 45)),
)
# Each of these behaviours shows as a pattern in the files whose path matches.
_BEHAVIOURS = {
    "FALSE_IN_CONFIG_SINCE": ("vllm/utils/", r'no_key := f"--no-'),
    "MORE_GUARDED_ROUTES_SINCE": ("vllm/entrypoints/", r'GUARDED_PREFIX = .*"/v2"'),
    "COHERE_GUARDED_SINCE": ("vllm/entrypoints/", r'GUARDED_PREFIX = .*"/cohere"'),
    "UNFINISHED_RESPONSE_SINCE": ("vllm/entrypoints/", r"def should_continue_final_message"),
    "LENGTH_IS_ONLY_A_DEFAULT_SINCE": ("vllm/entrypoints/", r"override_max_tokens"),
    "CHAT_FROM_IDS_SINCE": ("vllm/renderers/", r'kv\w*\.(?:pop|get)\(\s*"prompt_token_ids"'),
}


def published() -> list[Version]:
    listing = _pip("index", "versions", "vllm", *_TARGET).partition("Available versions:")[2]
    found = re.findall(r" (\d+)\.(\d+)\.(\d+)(?=,|$)", listing, re.MULTILINE)
    return sorted(v for a, b, c in found if (v := (int(a), int(b), int(c))) >= OLDEST)


def download(release: Version) -> Package:
    with tempfile.TemporaryDirectory(prefix="vllm-release-") as folder:
        wanted = f"vllm=={version_text(release)}"
        _pip("download", "--no-deps", "--no-cache-dir", "--dest", folder, *_TARGET, wanted)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = (n for n in wheel.namelist() if n.endswith(".py") and "third_party" not in n)
            return Package({name: wheel.read(name).decode() for name in names})


def differences(release: Version, package: Package) -> Iterator[str]:
    if release > NEWEST:
        yield f"the table ends at {version_text(NEWEST)}; correct it, and raise NEWEST"
    known = min(release, NEWEST)
    for name in releases.NAMES:
        if (is_there := package.has(name)) != releases.has(known, name):
            yield f"{name} is {'only in the package' if is_there else 'only in the table'}"
    for name in releases.DEFAULTS:
        if (real := package.default(name)) != (ours := releases.default(known, name)):
            yield f"the default of {name} is {real}, and the table has {ours}"
    for name, sign in _BEHAVIOURS.items():
        if package.contains(*sign) != (known >= getattr(version, name)):
            yield f"{name} is wrong for this release"
    for route in package.dev_routes():
        if not sleep.is_dev_route(route):
            yield f"the proxy does not block {route}, which dev mode adds"
    for step, name in names_written(known):
        if not package.has(name):
            yield f"the step {step} sets {name}, which the package lacks"


def _pip(*words: str) -> str:
    done = subprocess.run([*_PIP, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"pip {words[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _release(text: str) -> Version:
    major, minor, patch = map(int, text.split("."))
    return major, minor, patch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "releases", nargs="*", type=_release, help="Such as 0.17.1. The default is every release."
    )
    wanted = parser.parse_args().releases or published()
    if not wanted:
        sys.exit("pip lists no release of vLLM")
    failed = 0
    for release in wanted:
        found = list(differences(release, download(release)))
        failed += bool(found)
        print(f"{version_text(release)}: {'differs' if found else 'agrees'}", flush=True)
        print("".join(f"  {line}\n" for line in found), end="")
    print(f"{len(wanted) - failed} of {len(wanted)} releases agree with the table.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
