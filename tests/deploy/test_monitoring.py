"""The rules, the route and the dashboard, against real Prometheus and Alertmanager."""

import json
import re
import runpy
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.deploy.tools import DEPLOY, ROOT, TOOLS, run, running
from tests.harness import free_port, http, wait_for
from tests.receiver import receiver

RULES = DEPLOY / "prometheus/rules.yml"
ROUTE = DEPLOY / "alertmanager/alertmanager.yml"
DASHBOARD = DEPLOY / "grafana/dashboards/vllm-supervisor.json"
VARIABLES = {"$server": ".*", "$__range": "10m", "$__rate_interval": "1m"}


def rules():
    return [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]


def dashboard_queries():
    store = json.loads(DASHBOARD.read_text())
    targets = [target for panel in store["panels"] for target in panel["targets"]]
    targets += [annotation["target"] for annotation in store["annotations"]["list"]]
    return [re.sub(r"\$\w+", lambda name: VARIABLES[name[0]], target["expr"]) for target in targets]


def test_the_generated_files_are_current():
    for path, content in runpy.run_path(ROOT / "scripts/build_deploy_files.py")["files"]():
        assert path.read_text() == content, "run `make deploy-files`"


def test_promtool_and_amtool_accept_the_files():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", DEPLOY / "prometheus/rules_test.yml")
    for severity in ("page", "ticket"):
        routed = run(
            "amtool", "config", "routes", "test", f"--config.file={ROUTE}", f"severity={severity}"
        )
        assert routed.strip() == severity


@pytest.mark.parametrize("alert", [r for r in rules() if "alert" in r], ids=lambda r: r["alert"])
def test_each_alert_is_seen_to_fire_and_has_its_section_in_the_runbook(alert):
    assert f'alertname="{alert["alert"]}"' in (DEPLOY / "prometheus/rules_test.yml").read_text()
    assert alert["annotations"]["runbook_url"].endswith(f"/runbook.md#{alert['alert'].lower()}")
    assert f"\n## {alert['alert']}\n" in (ROOT / "docs/runbook.md").read_text()


def test_the_dashboard_passes_grafanas_schema(tmp_path):
    (tmp_path / "node_modules").symlink_to(TOOLS / "node/node_modules")
    # JSON has strings where the schema has enums, and a query's fields are its data source's own.
    (tmp_path / "check.ts").write_text(f"""
        import type {{AnnotationQuery, Dashboard, DataQuery}} from "@grafana/schema";
        type Json<T> = T extends string ? `${{T}}`
            : T extends object ? {{[K in keyof T]: Json<T[K]>}} : T;
        type Annotations = {{list: AnnotationQuery<DataQuery & {{expr: string}}>[]}};
        export const board: Json<Omit<Dashboard, "annotations"> & {{annotations: Annotations}}> =
        {DASHBOARD.read_text()}
    """)
    options = "--noEmit --strict --skipLibCheck --module preserve check.ts"
    run(tmp_path / "node_modules/.bin/tsc", *options.split(), cwd=tmp_path)


@pytest.fixture
def stack(rig):
    """The shipped files, with loopback addresses and short waits."""
    prometheus, alertmanager = (f"127.0.0.1:{free_port()}" for _ in range(2))
    addresses = {"alertmanager:9093": alertmanager, "15s": "1s", "rules.yml": str(RULES)}
    addresses |= {"vllm:8000": f"127.0.0.1:{rig.port}", "vllm:9000": f"127.0.0.1:{rig.port + 1000}"}
    config = (DEPLOY / "prometheus/prometheus.yml").read_text()
    (rig.folder / "prometheus.yml").write_text(
        re.sub("|".join(addresses), lambda m: addresses[m[0]], config)
    )

    def ask(query):
        reply = http.get(f"http://{prometheus}/api/v1/query", params={"query": query})
        assert reply.status_code == 200, f"{query}: {reply.text}"
        return reply.json()["data"]["result"]

    def is_up():
        with suppress(httpx.TransportError):
            return http.get(f"http://{prometheus}/-/ready").is_success

    with receiver() as hook:
        route = yaml.safe_load(re.sub(r"group_wait: \w+", "group_wait: 1s", ROUTE.read_text()))
        for entry in route["receivers"]:
            entry["webhook_configs"] = [{"url": hook.url}]
        (rig.folder / "alertmanager.yml").write_text(yaml.dump(route))
        alone = ("--config.file=alertmanager.yml", "--storage.path=am", "--cluster.listen-address=")
        local = ("--config.file=prometheus.yml", "--storage.tsdb.path=tsdb")
        with (
            running(
                rig.folder / "am.log",
                "prometheus-alertmanager",
                f"--web.listen-address={alertmanager}",
                *alone,
            ),
            running(
                rig.folder / "prometheus.log",
                "prometheus",
                f"--web.listen-address={prometheus}",
                *local,
            ),
        ):
            wait_for(is_up)
            yield ask, hook


def test_faults_reach_a_receiver_and_every_query_runs(rig, stack):
    ask, hook = stack

    def alert(name):
        arrived = wait_for(
            lambda: [p for p in hook.posts if p["groupLabels"]["alertname"] == name], 60
        )
        return arrived[0]["receiver"], arrived[0]["alerts"][0]["annotations"]

    rig.script({}, {}, {"start_error": "ValueError: Model architectures ['X'] are not supported."})
    supervisor = rig.serve()
    supervisor.serving()
    wait_for(lambda: ask("count_over_time(vllm_supervisor_ready[1m]) > 1"), 60)
    run("promtool", "check", "metrics", input=supervisor.get("/metrics").text)
    assert ask('ALERTS{alertstate="firing"}') == []

    rig.set_mode("device_fault")
    route, words = alert("VllmRecovered")
    assert route == "ticket"
    assert words["summary"] == "vllm is serving again after a fault: device_fault"

    for query in [*dashboard_queries(), *(rule["expr"] for rule in rules())]:
        ask(query)
        for name in re.findall(r"(?:\w+:)?vllm_supervisor_[\w:]+", query):
            assert ask(name) or "_group_" in name, name  # Only a group has those; see tests/group.
    # vLLM's own names are checked against the real one, in `make test-real`.
    ours = [query for query in dashboard_queries() if not re.search("vllm:|_group_", query)]
    assert [query for query in ours if not ask(query)] == []

    rig.set_mode("exit", launch=2)
    assert supervisor.exit_code() == 78
    route, words = alert("VllmGaveUp")
    assert route == "page"
    assert words["summary"].endswith("gave up: model_unsupported")
    assert ask('ALERTS{severity="page",kind!=""}') == []
    assert words["runbook_url"] == "http://localhost:9090/user/runbook.md#vllmgaveup"
