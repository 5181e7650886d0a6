import asyncio
import json
import os
import resource
import ssl
from pathlib import Path

import aiohttp
import pytest
import trustme

from tests.harness import wait_for

ENGINE = Path(__file__).parents[1] / "fake_vllm" / "streaming.py"


class Site:
    """The real supervisor with its proxy, over the scripted engine that generates."""

    engine = ENGINE

    def __init__(self, rig, session):
        self.rig, self.session, self.tls = rig, session, True
        self.url = f"http://127.0.0.1:{rig.port}"
        rig.use_engine(ENGINE.name)

    def start(self, *flags, **options):
        self.supervisor = self.rig.serve("--supervisor-proxy", *flags, **options)
        self.supervisor.serving()
        return self.supervisor

    def use_tls(self):
        """Make a certificate that the clients trust, and return the flags that serve it."""
        authority, self.tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(self.tls)
        file = self.rig.folder / "server.pem"
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(file)
        self.url = self.url.replace("http", "https")
        return f"--ssl-certfile={file}", f"--ssl-keyfile={file}"

    def order(self, *words):
        assert self.rig.command(*words).returncode == 0

    def strike(self, blow):
        os.kill(self.supervisor.status()["engine_pid"], blow)

    def keep_down(self, down=True):
        path = self.rig.folder / "loading"
        path.touch() if down else path.unlink()

    def open_gate(self):
        """Let the requests that wait at their `gate_at_token` go on."""
        (self.rig.folder / "gate-open").touch()

    def break_every_launch(self, **fault):
        draft = self.rig.folder / "next-fault.json"
        draft.write_text(json.dumps(fault))
        draft.rename(draft.with_name("fault.json"))

    def notes(self):
        path = self.rig.folder / "notes"
        return path.read_text().splitlines() if path.exists() else []

    def requests(self):
        return self.supervisor.status()["requests"]

    def last_incident(self):
        return json.loads(self.rig.command("incidents", "last", "--json").stdout)

    async def load_lora(self, name):
        (self.rig.folder / name).write_text("weights")
        body = {"lora_name": name, "lora_path": name}
        async with self.session.post(self.url + "/v1/load_lora_adapter", json=body) as reply:
            assert reply.status == 200

    async def until(self, condition):
        return await asyncio.to_thread(wait_for, condition, 60)

    async def ask(self, body, **options):
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        async with self.session.post(self.url + path, json=body, ssl=self.tls, **options) as reply:
            return reply, await reply.read()


@pytest.fixture
def many_descriptors():
    """Raises the test's own soft limit, and gives the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 16384:
        pytest.skip("this needs a hard limit of 16,384 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65535), hard))
    yield hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
async def site(rig):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield Site(rig, session)
