"""The chart and the plain manifests, against a real API server. No kubelet runs."""

import json
import os
import secrets
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import (
    CHART,
    HELM,
    MODES,
    of_kind,
    plain_manifests,
    pod_templates,
    render,
)
from tests.deploy.tools import CONDA, run, running
from tests.harness import free_port, wait_for

CUSTOM_KINDS = {"PodMonitor", "PrometheusRule", "LeaderWorkerSet"}
RELEASED = [
    item
    for path in sorted(Path(__file__).with_name("released").glob("*.yaml"))
    for item in yaml.safe_load_all(path.read_text())
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Runs kubectl or helm against an API server of our own."""
    folder = tmp_path_factory.mktemp("cluster")
    client, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    token = secrets.token_hex(16)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "sa.key", "2048")
    etcd = f"""--data-dir=etcd --listen-client-urls=http://{client} --listen-peer-urls=http://{peer}
        --advertise-client-urls=http://{client} --initial-advertise-peer-urls=http://{peer}
        --initial-cluster=default=http://{peer}"""
    api = f"""--etcd-servers=http://{client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
        --secure-port={port.partition(":")[2]} --endpoint-reconciler-type=none --cert-dir=certs
        --token-auth-file=tokens.csv --service-account-issuer=https://{port}
        --service-account-key-file=sa.key --service-account-signing-key-file=sa.key"""
    server = {"server": f"https://{port}", "certificate-authority": "certs/apiserver.crt"}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    environ = {"PATH": os.defpath, "HOME": str(folder), "KUBECONFIG": str(folder / "kubeconfig")}

    def is_up():
        ask = [CONDA / "kubectl", "get", "namespace", "default"]
        return subprocess.run(ask, env=environ, capture_output=True).returncode == 0

    with (
        running(folder / "etcd.log", CONDA / "etcd", *etcd.split()),
        running(folder / "api.log", CONDA / "kube-apiserver", *api.split()),
    ):
        wait_for(is_up, 120, every=0.5)
        yield lambda program, *words, **more: run(CONDA / program, *words, env=environ, **more)


def apply(cluster, objects, *options):
    built_in = [item for item in objects if item["kind"] not in CUSTOM_KINDS]
    words = ("apply", "--validate=strict", "--warnings-as-errors", "-f", "-", *options)
    accepted = cluster("kubectl", *words, input=yaml.dump_all(built_in)).splitlines()
    assert len(accepted) == len(built_in) > 0


@pytest.mark.parametrize("mode", [*MODES, "plain manifests"])
def test_the_api_server_accepts_the_built_in_kinds_and_the_pods(cluster, mode):
    objects = render(MODES[mode]) if mode in MODES else plain_manifests()
    for number, pod in enumerate(pod_templates(objects)):
        # A StatefulSet adds its claims to each pod, and the API checks mounts only against a pod.
        claims = [
            {"name": claim["metadata"]["name"], "persistentVolumeClaim": {"claimName": "claim"}}
            for owner in of_kind(objects, "StatefulSet").values()
            if owner["spec"]["template"] is pod
            for claim in owner["spec"]["volumeClaimTemplates"]
        ]
        whole = pod | {"spec": pod["spec"] | {"volumes": pod["spec"]["volumes"] + claims}}
        head = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": f"pod-{number}"}}
        objects.append(head | {"template": whole})
    apply(cluster, objects, "--dry-run=server")


def test_the_plain_manifests_apply_over_the_released_ones(cluster):
    cluster("kubectl", "create", "namespace", "plain")
    objects = plain_manifests()
    for version in (RELEASED, objects):
        apply(cluster, version, "--namespace=plain")

    # The API lets these change, but the old objects would be left over or lose their pods.
    for old in RELEASED:
        new = of_kind(objects, old["kind"])[old["metadata"]["name"]]
        assert new["spec"].get("selector") == old["spec"].get("selector")
    pairs = zip(*(sorted(pod_templates(v), key=labels) for v in (RELEASED, objects)), strict=True)
    for old, new in pairs:
        assert labels(new) == labels(old)
        assert all(volume in new["spec"]["volumes"] for volume in old["spec"]["volumes"])


def labels(pod):
    return sorted(pod["metadata"]["labels"].items())


def test_helm_takes_over_a_released_install_and_scales_it(cluster):
    cluster("kubectl", "create", "namespace", "helm")
    apply(cluster, RELEASED, "--namespace=helm")

    def look():
        words = ("get", "statefulset", "vllm-supervisor", "--namespace=helm", "--output=json")
        return json.loads(cluster("kubectl", *words))

    before, release = look(), ("vllm-supervisor", CHART, "--namespace=helm")
    # With server-side apply, kubectl would still own some fields, and the upgrade would fail.
    cluster(HELM, "install", *release, "--take-ownership", "--server-side=false")
    notes = cluster(HELM, "upgrade", *release, "--set=replicas=3")
    after = look()
    assert (after["metadata"]["uid"], after["spec"]["replicas"]) == (before["metadata"]["uid"], 3)
    assert "kubectl -n helm exec vllm-supervisor-0 -- vllm-supervisor reload" in notes
    cluster("kubectl", "get", "service", "vllm-supervisor-replicas", "--namespace=helm")
