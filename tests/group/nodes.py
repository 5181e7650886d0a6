"""Runs several real supervisors as one group."""

import json
import os
import signal
from contextlib import suppress

import psutil

from tests.harness import free_port, is_alive, wait_for
from tests.proxy.conftest import Site

SECRET = "the secret of the test's group"


def _folder_of(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("FAKE_VLLM")


class Group:
    """Real supervisors over a scripted engine that spans them. Each node has a rig of its own."""

    def __init__(self, rigs, session, network=None):
        self.rigs, self.network, self.nodes = rigs, network, {}
        self.site = Site(rigs[0], session)
        self.master_port = free_port()
        self.port = self.master_port + 1000
        self.site.url = f"http://{self.host(0)}:{rigs[0].port}"
        for rig in rigs:
            rig.use_engine("node.py")
            rig.environ["VLLM_SUPERVISOR_GROUP_SECRET"] = SECRET

    @property
    def leader(self):
        return self.nodes[0]

    def host(self, rank):
        return self.network.address(rank) if self.network else "127.0.0.1"

    def start_node(self, rank, *flags):
        rig, host = self.rigs[rank], self.host(rank)
        words = ["serve", "fake", "--host", host, "--port", rig.port, "--supervisor-proxy"]
        words += ["--nnodes", len(self.rigs), "--node-rank", rank, *["--headless"] * (rank > 0)]
        words += ["--master-addr", self.host(0), "--master-port", self.master_port, *flags]
        prefix = self.network.prefix(rank) if self.network else ()
        self.nodes[rank] = node = rig.start(*words, prefix=prefix)
        node.host, self.site.supervisor = host, self.nodes.get(0)
        return node

    def start(self, *flags):
        for rank in reversed(range(len(self.rigs))):
            self.start_node(rank, *flags)
        self.serving()

    def serving(self, meeting=None):
        """Wait until all nodes serve, and have met at least this many times."""
        wait_for(lambda: len(self.meetings()) >= (meeting or 1), 60)
        for node in self.nodes.values():
            node.until(state="serving")

    def meetings(self):
        file = self.rigs[0].folder / "meetings"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [json.loads(line) for line in lines]

    def strike(self, rank, blow=signal.SIGKILL):
        os.kill(self.meetings()[-1][rank]["pid"], blow)

    def break_node(self, rank, **fault):
        (self.rigs[rank].folder / "fault.json").write_text(json.dumps(fault))

    def processes(self):
        """In a long run, the id of a dead process can be given to another."""
        ours = {str(rig.folder) for rig in self.rigs}
        pids = (node["pid"] for nodes in self.meetings() for node in nodes)
        return [pid for pid in dict.fromkeys(pids) if is_alive(pid) and _folder_of(pid) in ours]

    def problem_of(self, rank, seen_by=0):
        nodes = (self.nodes[seen_by].status().get("group") or {}).get("nodes")
        return (nodes[rank]["problem"] or "") if nodes else "not asked yet"
