"""Sets up a folder in which the real supervisor runs a scripted engine."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.forked import Forked
from tests.harness import SUPERVISOR, Supervisor, free_port, is_alive, wait_for

ENGINES = Path(__file__).with_name("fake_vllm")
ENGINE = ENGINES / "engine.py"
QUICK = {"PROBE_INTERVAL": "0.1", "BACKOFF": "0.05", "MAX_BACKOFF": "0.2"}


class Rig:
    """Runs the real supervisor, with the scripted engine on its PATH as `vllm`.

    `program` and `engines` may name the supervisor and the scripted engines of another commit.
    With `fork`, a process that needs no prefix and no options skips its imports; see `forked.py`.
    """

    def __init__(self, program=SUPERVISOR, engines=ENGINES, fork=False):
        # pytest's tmp_path is too long for the path of a Unix socket.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="rig-"))
        self.program, self.engines, self.fork = program, engines, fork
        self.port = free_port()
        self.supervisors = []
        self.vllm = folder / "bin" / "vllm"
        self.vllm.parent.mkdir()
        self.use_engine("engine.py")
        self.environ = {
            "PATH": f"{self.vllm.parent}:{os.defpath}",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            # Named, so that no command finds the supervisor of another test.
            "VLLM_SUPERVISOR_STATE_DIR": str(folder / "state"),
            "FAKE_VLLM": str(folder),
            # aiohttp would load the system's certificates on import, and no test needs them.
            "SSL_CERT_FILE": os.devnull,
            **{f"VLLM_SUPERVISOR_{name}": value for name, value in QUICK.items()},
        }
        self.script({})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for supervisor in self.supervisors:
            supervisor.close()
        shutil.rmtree(self.folder)
        shutil.rmtree(self.runtime_root, ignore_errors=True)

    @property
    def runtime_root(self):
        """The folder in /tmp where the supervisor puts the runtime folder of each port."""
        state_root = Path(self.environ.get("VLLM_SUPERVISOR_STATE_DIR", ""))
        digest = hashlib.sha256(bytes(state_root)).hexdigest()
        return Path(f"/tmp/vllm-supervisor-{os.getuid()}-{digest[:8]}")

    def use_engine(self, name):
        self.install_engine("vllm", self.engines / name)

    def install_engine(self, program, script):
        self.install(program, f'#!/bin/sh\nexec "{sys.executable}" "{script}" "$@"\n')

    def script(self, *launches):
        (self.folder / "script.json").write_text(json.dumps(launches))

    def start(self, *words, prefix=(), **options):
        argv = [*prefix, self.program, *map(str, words)]
        options["fork"] = self.fork and not prefix
        self.supervisors.append(Supervisor(self.folder, self.port, argv, self.environ, **options))
        return self.supervisors[-1]

    def serve(self, *words, **options):
        address = ("--host", "127.0.0.1", "--port", self.port)
        return self.start("serve", "fake", *address, *words, **options)

    def command(self, *words):
        argv = [self.program, *map(str, words)]
        if self.fork:
            return self._run_forked(argv)
        return subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            env=self.environ,
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=30,
        )

    def _run_forked(self, argv):
        with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
            process = Forked(argv, self.environ, self.folder, stdout.name, stderr.name)
            try:
                code = process.wait(30)
            finally:
                process.kill()
            return subprocess.CompletedProcess(argv, code, stdout.read(), stderr.read())

    @property
    def state(self):
        return self.folder / "state" / str(self.port)

    def incidents(self):
        return [json.loads(p.read_text()) for p in sorted(self.state.glob("incidents/*.json"))]

    def finished_incident(self):
        return wait_for(lambda: [found for found in self.incidents() if found["outcome"]])[-1]

    def install(self, name, text):
        path = self.vllm.with_name(name)
        path.write_text(text)
        path.chmod(0o755)

    def install_package(self, engine=ENGINE):
        """Make `vllm` a Python script over a package, as the real one is."""
        self.packages = self.folder / "site-packages"
        self.module = self.packages / "vllm/entrypoints/cli/main.py"
        self.module.parent.mkdir(parents=True)
        self.module.write_text(ENGINE.with_name("importable.py").read_text())
        script = "from vllm.entrypoints.cli.main import main\nif __name__ == '__main__': main()\n"
        self.install("vllm", f"#!{sys.executable}\n{script}")
        self.environ |= {"PYTHONPATH": str(self.packages), "FAKE_ENGINE": str(engine)}

    def launch(self, number):
        path = self.folder / f"launch-{number}.json"
        wait_for(path.exists)
        return json.loads(path.read_text())

    def launches(self):
        return len(list(self.folder.glob("launch-*.json")))

    def requests(self, launch=1):
        path = self.folder / f"requests-{launch}"
        return path.read_text().split() if path.exists() else []

    def set_mode(self, mode, launch=1):
        draft = self.folder / "next-mode"
        draft.write_text(mode)
        draft.rename(self.folder / f"mode-{launch}")

    def did(self, what, launch=1):
        return (self.folder / f"did-{launch}-{what}").exists()

    def remains_of(self, number):
        launch = self.launch(number)
        files = [name for name in launch["files"] if Path(name).exists()]
        return files + [name for name, pid in launch["pids"].items() if is_alive(pid)]
