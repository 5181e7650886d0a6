"""Where the files and the real programs are. `make test-deploy` installs the programs."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
TOOLS = ROOT / ".deploy-tools"
ROOTFS = TOOLS / "rootfs"
CONDA = TOOLS / "conda/bin"
BOX = Path(__file__).with_name("box")


def run(*argv, **options):
    done = subprocess.run([*map(str, argv)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv} exited {done.returncode}:\n{done.stdout}\n{done.stderr}"
    return done.stdout


@contextmanager
def running(log, *argv):
    with log.open("wb") as output:
        process = subprocess.Popen([*map(str, argv)], stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        print(log.read_text()[-2000:])
