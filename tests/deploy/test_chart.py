"""What the chart renders, and its pods against the real daemon. No kubelet runs."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.deploy.chart import (
    CHART,
    EVERY_OPTION,
    GROUP,
    HELM,
    MODES,
    PLAIN,
    Pod,
    of_kind,
    plain_manifests,
    pod_templates,
    render,
    try_to_render,
)
from tests.deploy.tools import DEPLOY, ROOT, run
from tests.harness import SUPERVISOR, free_port, http, wait_for
from tests.proxy.conftest import Site
from tests.proxy.crowd import body_of
from tests.rig import Rig
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.settings.loader import load


@pytest.mark.parametrize("mode", MODES)
def test_helm_lint_passes(mode, tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(MODES[mode]))
    run(HELM, "lint", "--strict", CHART, "--values", tmp_path / "values.json")


def test_every_value_has_a_default_a_schema_and_a_test():
    defaults = yaml.safe_load((CHART / "values.yaml").read_text())
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert defaults.keys() == EVERY_OPTION.keys() == schema["properties"].keys() - {"global"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ("replica: 2", "replica"),
        ("nodes: 0", "nodes"),
        ("port: 65000", "port"),
        ("image: {tag: 1.10}", "tag"),
        ("onConfigChange: reload", "onConfigChange"),
        ("settings: {hang-timout: 2m}", "hang-timout"),
        ("settings: {listen: '127.0.0.1:1'}", "listen"),
        ("args: [--port=8001]", "Take --port=8001 out of args"),
        ("model: ''", "Set model"),
        ("{args: [--config, a.yaml], vllmConfig: {seed: 1}}", "Take --config out of args"),
        ("{proxy: false, settings: {standby: awake}}", "standby needs the proxy"),
        (f"{{nodes: 2, nameOverride: {'a' * 49}}}", "at most 48 characters"),
    ],
)
def test_a_wrong_value_is_refused_by_name(values, named):
    done = try_to_render(values)
    assert done.returncode == 1
    assert named in done.stderr


@pytest.mark.parametrize(
    ("values", "text", "count"),
    [
        ("nodes: 2", "$(POD_NAMESPACE)/$(POD_NAME)", 2),
        ("{replicas: 3, autoscaled: true}", "replicas: 3", 0),
        (
            "{networkPolicy: {apiFrom: [{podSelector: {}}]}, monitoring: {podMonitor: true}}",
            "- port: 8000",
            2,
        ),
    ],
)
def test_the_rarer_values_reach_the_objects(values, text, count):
    done = try_to_render(values)
    assert (done.returncode, done.stdout.count(text)) == (0, count)


def test_the_supervisor_reads_the_settings_as_they_were_written(tmp_path):
    objects = render("""
        args: [--max-model-len, 1048576]
        settings:
          spare: on
          standby: off
          failover-after: off
          max-held: 2000000
          ladder: [[smaller_graphs, sync_scheduling], eager]
          rules: [{name: mine, pattern: 'a: "b"', kind: engine_crash}]
    """)
    path = tmp_path / "supervisor.yaml"
    path.write_text(of_kind(objects, "ConfigMap")["chat"]["data"][path.name])
    flags = {"spare": "on", "standby": "off", "failover-after": "off", "max-held": "2000000"}
    flags["ladder"] = "smaller_graphs+sync_scheduling,eager"
    read, meant = load({"config": str(path)}).settings, load(flags).settings
    for field in (name.replace("-", "_") for name in flags):
        assert getattr(read, field) == getattr(meant, field)
    assert read.rules[0].pattern.pattern == 'a: "b"'
    assert pod_templates(objects)[0]["spec"]["containers"][0]["args"][-1] == "1048576"


@pytest.mark.parametrize("values", [{"onConfigChange": "roll"}, GROUP], ids=["asked", "group"])
def test_new_settings_can_replace_the_pods(values):
    changes = ({}, {"settings": {"hang-timeout": "2m"}})
    before, after = (pod_templates(render(values | change)) for change in changes)
    assert [old == new for old, new in zip(before, after, strict=True)] == [False] * len(before)


def test_a_secret_that_is_named_must_exist():
    for values, expected in (
        ({}, {"name": "vllm-supervisor", "optional": True}),
        ({"secret": "keys"}, {"name": "keys", "optional": False}),
    ):
        (pod,) = pod_templates(render(values))
        assert pod["spec"]["containers"][0]["envFrom"] == [{"secretRef": expected}]


@pytest.mark.parametrize("admins", [[], [{"podSelector": {"matchLabels": {"app": "scraper"}}}]])
def test_the_policy_opens_the_admin_port_only_to_its_own_pods_and_named_peers(admins):
    objects = render({"port": 8100, "networkPolicy": {"adminFrom": admins}})
    policy = of_kind(objects, "NetworkPolicy")["chat"]["spec"]
    own = {"matchLabels": pod_templates(objects)[0]["metadata"]["labels"]}
    assert policy["podSelector"] == own

    def peers(port):
        """A rule without ports covers all of them, and one without peers admits everyone."""
        rules = [r for r in policy["ingress"] if "ports" not in r or {"port": port} in r["ports"]]
        return [peer for rule in rules for peer in rule.get("from") or ["everyone"]]

    assert peers(9100) == [{"podSelector": own}, *admins]
    assert "everyone" in peers(8100)


def test_the_rules_and_the_dashboard_arrive_whole():
    objects = render(EVERY_OPTION)
    rules = yaml.safe_load((DEPLOY / "prometheus/rules.yml").read_text())
    assert of_kind(objects, "PrometheusRule")["other"]["spec"] == rules
    ((name, text),) = of_kind(objects, "ConfigMap")["other-dashboard"]["data"].items()
    assert text == (DEPLOY / "grafana/dashboards" / name).read_text()


def test_the_plain_pod_monitor_selects_every_plain_pod():
    objects = plain_manifests()
    (monitor,) = of_kind(objects, "PodMonitor").values()
    (selector,) = monitor["spec"]["selector"]["matchExpressions"]
    names = {pod["metadata"]["labels"][selector["key"]] for pod in pod_templates(objects)}
    assert names == set(selector["values"])


@pytest.mark.parametrize("values", [PLAIN, GROUP], ids=["no proxy", "leader"])
def test_without_the_proxy_a_pod_is_ready_only_while_it_serves(rig, values):
    rig.script({"mode": "held"})
    pod = Pod(rig, values | {"monitoring": {"podMonitor": True}})
    pod.start().until(state="starting")
    assert pod.failing_probes() == ["readiness"]
    rig.set_mode("ok")
    pod.supervisor.serving()
    assert pod.failing_probes() == []
    for endpoint in of_kind(pod.objects, "PodMonitor")["chat"]["spec"]["podMetricsEndpoints"]:
        assert "vllm" in pod.get(endpoint["port"], endpoint["path"]).text
    if values is PLAIN:
        rig.set_mode("exit")
        pod.supervisor.until(state="starting", restarts=1)
        assert pod.failing_probes() == ["readiness"]


def test_a_worker_is_ready_and_waits_for_its_leader_and_no_longer(rig):
    """The worker's port is the leader's too, so its own supervisor stands in for the leader's."""
    pod = Pod(rig, GROUP, worker=True)
    supervisor = pod.start()
    supervisor.serving()
    assert pod.failing_probes() == []
    assert {"--headless", "--node-rank=1", "--nnodes=2"} <= set(rig.launch(1)["argv"])
    # VllmHangsUndetected leaves out a server whose probes have never finished.
    assert supervisor.metric("probes_total", outcome="passed") == 0

    rig.install("sleep", '#!/bin/sh\necho >>"$HOME/waits"\nexec /bin/sleep "$@"\n')
    path = f"{rig.environ['PATH']}{os.pathsep}{Path(SUPERVISOR).parent}"
    hook = pod.container["lifecycle"]["preStop"]["exec"]["command"]
    with subprocess.Popen(hook, env=rig.environ | {"PATH": path}) as waiting:
        wait_for((rig.folder / "waits").exists)
        assert waiting.poll() is None
        supervisor.process.terminate()
        assert waiting.wait(20) == 0


def test_the_pods_of_a_group_run_sglang(rig):
    with Rig(fork=True) as second:
        values = GROUP | {"engine": "sglang", "restartTogether": True}
        values["settings"] = {"group-port": free_port()}
        pods = [Pod(rig, values), Pod(second, values, worker=True)]
        for pod in pods:
            pod.rig.install_engine("sglang", ROOT / "tests/fake_sglang/streaming.py")
            pod.start()
        assert [pod.supervisor.serving()["engine"] for pod in pods] == ["SGLang"] * 2
        assert [pod.failing_probes() for pod in pods] == [[], []]


def test_the_pods_of_a_group_restart_together_and_the_leader_stays_ready_meanwhile(rig):
    values = GROUP | {"restartTogether": True, "args": [f"--master-port={free_port()}"]}
    with Rig(fork=True) as second:
        pods = [Pod(rig, values), Pod(second, values, worker=True)]
        for pod in pods:
            pod.rig.use_engine("node.py")
        leader, worker = (pod.start() for pod in pods)
        worker.serving()
        assert [pod.failing_probes() for pod in pods] == [[], []]

        (rig.folder / "loading").touch()
        os.kill(worker.status()["engine_pid"], signal.SIGKILL)
        worker.until(state="starting", restarts=1)
        assert [pod.failing_probes() for pod in pods] == [[], ["readiness"]]
        (rig.folder / "loading").unlink()
        assert leader.serving(restarts=1)["last_fault"]["root_cause"].startswith("node 1 (")


def take_down(site):
    site.keep_down()
    site.strike(signal.SIGUSR1)
    site.supervisor.until(state="starting", restarts=1)


def ask(site):
    return http.post(f"{site.url}/v1/completions", json=body_of(0, stream=False))


def test_the_only_replica_stays_ready_while_it_holds_requests_but_not_when_cordoned(rig):
    site, pod = Site(rig, None), Pod(rig, {})
    site.keep_down()
    site.supervisor = pod.start()
    site.supervisor.until(state="starting")
    assert pod.failing_probes() == ["readiness"]
    site.keep_down(False)
    site.supervisor.serving()

    take_down(site)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, site)
        wait_for(lambda: site.supervisor.metric("held_requests") == 1)
        assert pod.failing_probes() == []
        site.keep_down(False)
        assert answer.result().status_code == 200

    site.order("cordon")
    assert pod.failing_probes() == ["readiness"]


def test_one_of_several_replicas_leaves_its_service_and_passes_requests_on(rig):
    with Rig(fork=True) as second:
        sites = [Site(each, None) for each in (rig, second)]
        pods = [Pod(site.rig, {"replicas": 2}) for site in sites]
        for site, pod in zip(sites, pods, strict=True):
            service = of_kind(pod.objects, "Service")["chat-replicas"]["spec"]
            assert (service["clusterIP"], service["publishNotReadyAddresses"]) == ("None", True)
            assert service["selector"] == pod.template["metadata"]["labels"]
            name = site.rig.environ["VLLM_SUPERVISOR_FAILOVER"]
            assert name == f"http://chat-replicas.models.svc:{site.rig.port}"
            # No cluster's DNS runs here, so the addresses take the place of that name.
            site.rig.environ["VLLM_SUPERVISOR_FAILOVER"] = ",".join(each.url for each in sites)
            site.supervisor = pod.start()
        sites[0].supervisor.serving()
        sites[0].supervisor.replicas(1)

        take_down(sites[0])
        assert [pod.failing_probes() for pod in pods] == [["readiness"], []]
        assert ask(sites[0]).status_code == 200
        assert sites[0].requests()["forwarded"] == 1


def test_a_changed_config_map_waits_for_a_reload(rig):
    pod = Pod(rig, {"vllmConfig": {"model": "first"}})
    supervisor = pod.start()
    supervisor.serving()
    assert yaml.safe_load(rig.launch(1)["config"]) == {"model": "first"}

    pod.upgrade({"vllmConfig": {"model": "second"}, "settings": {"hang-timeout": "2m"}})
    wait_for(lambda: supervisor.metric("command_differs") == 1)
    assert rig.launches() == 1
    supervisor.command("reload")
    assert yaml.safe_load(rig.launch(2)["config"]) == {"model": "second"}
    settings = json.loads(supervisor.command("config", "--json"))["settings"]
    assert settings["hang-timeout"]["value"] == "2m"
    assert pod.failing_probes() == []
    wait_for(lambda: supervisor.metric("command_differs") == 0)


def test_every_grace_period_has_room_for_the_drain():
    defaults, pods = Settings(), pod_templates(plain_manifests())
    pre_stop = int(pods[0]["spec"]["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1])
    compose = yaml.safe_load((DEPLOY / "compose/compose.yaml").read_text())
    unit = (DEPLOY / "systemd/vllm-supervisor@.service").read_text()
    periods = [pod["spec"]["terminationGracePeriodSeconds"] - pre_stop for pod in pods]
    periods.append(int(compose["services"]["vllm"]["stop_grace_period"].removesuffix("s")))
    periods.append(int(unit.partition("\nTimeoutStopSec=")[2].split()[0]))
    assert min(periods) > defaults.drain_timeout + defaults.stop_timeout
