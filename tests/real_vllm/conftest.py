import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.harness import SUPERVISOR, Supervisor, free_port
from tests.real_vllm.broken_models import MODEL


@pytest.fixture(scope="session")
def vllm_python():
    vllm = shutil.which("vllm")
    assert vllm, "these tests need a real vLLM on PATH; run `make test-real`"
    return Path(vllm).with_name("python")


@pytest.fixture(scope="session")
def real_server(vllm_python, tmp_path_factory):
    @contextmanager
    def start(*words, model=MODEL, port=None, **environ):
        folder, port = tmp_path_factory.mktemp("real"), port or free_port()
        environ["VLLM_SUPERVISOR_STATE_DIR"] = str(folder / "state")
        argv = [SUPERVISOR, "serve", model, "--host", "127.0.0.1", "--port", str(port), *words]
        environ = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **environ}
        environ = {name: value for name, value in environ.items() if value is not None}
        supervisor = Supervisor(folder, port, argv, environ, patience=400)
        try:
            yield supervisor
        finally:
            supervisor.close()

    return start
