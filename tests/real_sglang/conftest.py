import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import SUPERVISOR, Supervisor, free_port
from tests.real_vllm.broken_models import MODEL

ON_A_CPU = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
FLAGS = ("--device=cpu", "--attention-backend=torch_native", "--max-total-tokens=4096")
FLAGS += ("--sleep-on-idle", "--served-model-name=small", "--api-key=a-key-for-tests")


@pytest.fixture(scope="session")
def sglang_python():
    sglang = shutil.which("sglang")
    assert sglang, "these tests need a real SGLang on PATH; run `make test-sglang`"
    return Path(sglang).with_name("python")


@pytest.fixture(scope="session")
def real_server(sglang_python, tmp_path_factory):
    """The folder `faults` is on the engine's path, so its `sitecustomize.py` can inject faults."""

    @contextmanager
    def start(*words, model=MODEL, **environ):
        folder, port = tmp_path_factory.mktemp("real"), free_port()
        ours = [word for word in words if word.startswith("--supervisor-")]
        theirs = [word for word in words if word not in ours]
        faults = f"PYTHONPATH={Path(__file__).with_name('faults')}"
        argv = [SUPERVISOR, "run", *ours, "--", "env", faults, "sglang", "serve", model]
        argv += [f"--port={port}", *FLAGS, *theirs]
        environ |= {"VLLM_SUPERVISOR_STATE_DIR": str(folder / "state"), "TMPDIR": str(folder)}
        environ = {**os.environ, **ON_A_CPU, "FAULTS": str(folder), **environ}
        supervisor = Supervisor(folder, port, argv, environ, patience=400)
        supervisor.folder = folder
        try:
            yield supervisor
        finally:
            supervisor.close()

    return start
