from pathlib import Path
from typing import NamedTuple

import aiohttp
import pytest

from tests.proxy.conftest import Site


class Engine(NamedTuple):
    name: str
    sync_flag: str
    """The flag of the step sync_scheduling."""
    length_flag: str


VLLM = Engine("vLLM", "--no-async-scheduling", "--max-model-len")
SGLANG = Engine("SGLang", "--disable-overlap-schedule", "--context-length")


class EngineSite(Site):
    """The real supervisor, over either engine's scripted fake."""

    def __init__(self, rig, session, engine):
        super().__init__(rig, session)
        self.engine, self.program = engine, engine.name.lower()
        script = Path(__file__).parents[1] / f"fake_{self.program}" / "streaming.py"
        rig.install_engine(self.program, script)

    @property
    def arguments(self):
        return "fake", "--host", "127.0.0.1", "--port", str(self.rig.port)

    def launch(self, *flags):
        ours = [flag for flag in flags if flag.startswith("--supervisor-")]
        theirs = [flag for flag in flags if flag not in ours]
        command = self.program, "serve", *self.arguments, *theirs
        self.supervisor = self.rig.start("run", *ours, "--", *command)
        return self.supervisor

    def start(self, *flags):
        self.launch("--supervisor-proxy", *flags).serving()
        return self.supervisor


@pytest.fixture
async def session():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


@pytest.fixture(params=[VLLM, SGLANG], ids=lambda engine: engine.name)
def site(request, rig, session):
    return EngineSite(rig, session, request.param)


@pytest.fixture
def sglang(rig, session):
    return EngineSite(rig, session, SGLANG)
