"""Renders the chart, and runs a rendered pod's container as a kubelet would."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.deploy.tools import CONDA, DEPLOY, ROOT, run
from tests.harness import http

CHART = DEPLOY / "helm/vllm-supervisor"
HELM = CONDA / "helm"
PROBES = ("startup", "liveness", "readiness")
PLAIN, GROUP = (
    yaml.safe_load((DEPLOY / f"helm/values/{name}.yaml").read_text())
    for name in ("plain", "multi-node")
)
EVERY_OPTION = yaml.safe_load(Path(__file__).with_name("every-option.yaml").read_text())
MODES = {
    "one replica": {},
    "no proxy": PLAIN,
    "several replicas": {"replicas": 3},
    "several nodes": GROUP,
    "several nodes that restart together": GROUP | {"restartTogether": True},
    "every option": EVERY_OPTION,
    "SGLang on several nodes": {"engine": "sglang", "nodes": 2, "restartTogether": True},
    "every option on several nodes": EVERY_OPTION | {"nodes": 2},
}


def try_to_render(values):
    """`values` is the text of a file, because Helm and Python read some YAML differently."""
    argv = [HELM, "template", "chat", CHART, "--namespace=models", "--values=-"]
    return subprocess.run(argv, input=values, capture_output=True, text=True)


def render(values):
    done = try_to_render(values if isinstance(values, str) else json.dumps(values))
    assert done.returncode == 0, done.stderr
    return list(yaml.safe_load_all(done.stdout))


def plain_manifests():
    text = run(CONDA / "kubectl", "kustomize", DEPLOY / "kubernetes")
    group = (DEPLOY / "kubernetes/multi-node/leader-worker-set.yaml").read_text()
    return [*yaml.safe_load_all(text), *yaml.safe_load_all(group)]


def of_kind(objects, kind):
    return {item["metadata"]["name"]: item for item in objects if item["kind"] == kind}


def pod_templates(objects):
    pods = [item["spec"]["template"] for item in of_kind(objects, "StatefulSet").values()]
    for item in of_kind(objects, "LeaderWorkerSet").values():
        templates = item["spec"]["leaderWorkerTemplate"]
        pods += [templates["leaderTemplate"], templates["workerTemplate"]]
    return pods


class Pod:
    """The real supervisor, with the arguments, variables and files that the chart gives it."""

    def __init__(self, rig, values, worker=False):
        self.rig, self._values = rig, values
        self._volume = rig.folder / "config"
        self._volume.mkdir()
        self.objects = self._render({})
        self.template = pod_templates(self.objects)[worker]
        (self.container,) = self.template["spec"]["containers"]
        (self._mount,) = (m for m in self.container["volumeMounts"] if m["name"] == "config")
        self._project(self.objects)
        given = {item["name"]: self._value_of(item) for item in self.container["env"]}
        group = {"GROUP_SIZE": "2", "WORKER_INDEX": str(int(worker)), "LEADER_ADDRESS": "127.0.0.1"}
        rig.environ |= given | {f"LWS_{name}": value for name, value in group.items()}

    def start(self):
        *_, entrypoint = re.findall(r"^ENTRYPOINT (.*)", (ROOT / "Dockerfile").read_text(), re.M)
        words = [
            re.sub(r"\$\((\w+)\)", lambda name: self.rig.environ[name[1]], self._moved(word))
            for word in self.container["args"]
        ]
        command = self.container.get("command") or json.loads(entrypoint)
        self.supervisor = self.rig.start(*command[1:], *words)
        return self.supervisor

    def upgrade(self, values):
        """Change the ConfigMap. The pod could not go on if its template changed too."""
        objects = self._render(values)
        assert self.template in pod_templates(objects)
        self._project(objects)

    def get(self, port_name, path):
        (port,) = (p["containerPort"] for p in self.container["ports"] if p["name"] == port_name)
        return http.get(f"http://127.0.0.1:{port}{path}")

    def failing_probes(self):
        probes = {name: self.container[f"{name}Probe"]["httpGet"] for name in PROBES}
        answers = {name: self.get(ask["port"], ask["path"]) for name, ask in probes.items()}
        assert {answer.status_code for answer in answers.values()} <= {200, 503}, answers
        return [name for name, answer in answers.items() if not answer.is_success]

    def _render(self, more):
        values = self._values | more
        local = {"port": self.rig.port, "args": [*values.get("args", ()), "--host=127.0.0.1"]}
        return render(values | local)

    def _value_of(self, variable):
        if "value" in variable:
            return self._moved(variable["value"])
        return f"the value of {variable['valueFrom']['secretKeyRef']}"

    def _moved(self, text):
        return text.replace(self._mount["mountPath"], str(self._volume))

    def _project(self, objects):
        """Like a kubelet, write a new folder, swap one link, and delete the old files."""
        assert "subPath" not in self._mount
        (volume,) = (v for v in self.template["spec"]["volumes"] if v["name"] == "config")
        files = of_kind(objects, "ConfigMap")[volume["configMap"]["name"]]["data"]
        old = list(self._volume.glob("..at-*/*"))
        folder = Path(tempfile.mkdtemp(prefix="..at-", dir=self._volume))
        for name, text in files.items():
            (folder / name).write_text(text)
            if not os.path.lexists(self._volume / name):
                (self._volume / name).symlink_to(f"..data/{name}")
        (self._volume / "..next").symlink_to(folder.name)
        (self._volume / "..next").rename(self._volume / "..data")
        for path in old:
            path.unlink()
