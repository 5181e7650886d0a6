"""A tour on the scripted engine of the tests: a crash, its diagnosis, a degraded restart."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENGINE = Path(__file__).parents[1] / "tests/fake_vllm/engine.py"
SUPERVISOR = str(Path(sys.executable).with_name("vllm-supervisor"))
PAUSE = float(os.environ.get("DEMO_PAUSE", 6))


class Tour:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._log = folder / "log"
        self._shown = 0
        self._environ = {
            "PATH": f"{folder}:{os.defpath}",
            "FAKE_VLLM": str(folder),
            "VLLM_SUPERVISOR_STATE_DIR": str(folder),
            "VLLM_SUPERVISOR_LOG_FORMAT": "console",
        }
        (folder / "script.json").write_text(json.dumps([{}]))
        (folder / "vllm").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ENGINE}" "$@"\n')
        (folder / "vllm").chmod(0o755)

    def run(self) -> None:
        print("SIMULATED: the supervisor is real, but the engine is a script. No GPU is used.")
        self._say("Start it: vllm-supervisor serve demo-model", pause=0)
        where = [
            "--host=127.0.0.1",
            f"--port={_free_port()}",
            f"--supervisor-listen={_free_port()}",
        ]
        with self._log.open("wb") as log:
            argv = [SUPERVISOR, "serve", "demo-model", *where]
            supervisor = subprocess.Popen(
                argv, env=self._environ, stdout=subprocess.DEVNULL, stderr=log
            )
        try:
            self._follow_until("serving, ")
            self._say("A CUDA kernel faults")
            (self._folder / "mode-1").write_text("device_fault")
            self._follow_until("serving, ")
            for command in ("status", "incidents"):
                self._say(f"vllm-supervisor {command}")
                subprocess.run([SUPERVISOR, command], env=self._environ, check=True)
            time.sleep(PAUSE)
        finally:
            supervisor.terminate()
            supervisor.wait()

    def _say(self, heading: str, pause: float = PAUSE) -> None:
        time.sleep(pause)
        print(f"\n== {heading}", flush=True)

    def _follow_until(self, words: str) -> None:
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            for line in self._log.read_text().split("\n")[self._shown : -1]:
                self._shown += 1
                print(line.removeprefix("[vllm-supervisor] "), flush=True)
                if words in line:
                    return
            time.sleep(0.05)
        sys.exit("The engine did not come up.")


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="demo-") as temporary:
        Tour(Path(temporary)).run()
