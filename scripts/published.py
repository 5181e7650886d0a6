"""Runs a check on each package that an engine has published.

Each package is downloaded without its dependencies, read, and deleted. Nothing is installed.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from vllm_supervisor.engines.common.versions import KnownReleases, Version, version_text

Check = Callable[[Version, Mapping[str, str]], Iterator[str]]
"""It takes a release and its Python files by path, and yields each difference from our table."""

_PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# The same wheel is read on every machine, whatever its own Python and processor are.
_TARGET = (
    "--only-binary=:all:",
    "--python-version=3.12",
    "--platform=manylinux1_x86_64",
    *(f"--platform=manylinux_2_{minor}_x86_64" for minor in range(17, 45)),
)


def check_all(package: str, known: KnownReleases, check: Check, description: str) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "releases",
        nargs="*",
        type=_release,
        help=f"Such as {version_text(known.newest)}. The default is every release.",
    )
    wanted = parser.parse_args().releases or [v for v in _published(package) if v >= known.oldest]
    if not wanted:
        sys.exit(f"pip lists no release of {known.engine}")
    failed = 0
    for release in wanted:
        found = list(check(release, _download(package, release)))
        failed += bool(found)
        print(f"{version_text(release)}: {'differs' if found else 'agrees'}", flush=True)
        print("".join(f"  {line}\n" for line in found), end="")
    print(f"{len(wanted) - failed} of {len(wanted)} releases agree with the table.")
    return 1 if failed else 0


def _published(package: str) -> list[Version]:
    listing = _pip("index", "versions", package, *_TARGET).partition("Available versions:")[2]
    return sorted(map(_release, re.findall(r" (\d+\.\d+\.\d+)(?=,|$)", listing, re.MULTILINE)))


def _download(package: str, release: Version) -> dict[str, str]:
    with tempfile.TemporaryDirectory(prefix=f"{package}-release-") as folder:
        wanted = f"{package}=={version_text(release)}"
        _pip("download", "--no-deps", "--no-cache-dir", "--dest", folder, *_TARGET, wanted)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = (n for n in wheel.namelist() if n.endswith(".py") and "third_party" not in n)
            return {name: wheel.read(name).decode() for name in names}


def _pip(*words: str) -> str:
    done = subprocess.run([*_PIP, *words], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"pip {words[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _release(text: str) -> Version:
    major, minor, patch = map(int, text.split("."))
    return major, minor, patch
