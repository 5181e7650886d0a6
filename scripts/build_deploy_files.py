"""Writes the generated files in deploy/.

They are the dashboard, the chart's values schema, the chart's copies of the rules and the
dashboard, and the plain manifests, which Helm renders from the chart.
"""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/vllm-supervisor"
SOURCE = {"type": "prometheus", "uid": "${datasource}"}
STATES = {"serving": "green", "starting": "blue", "stopping": "yellow"}
STATES |= {"backoff": "orange", "failed": "red"}
DESCRIPTIONS = {
    "Serving": "The number of servers whose engine is serving now.",
    "Not serving": "The number of servers that are down or starting, or that do not answer.",
    "Degraded": "The number of servers that run with flags that the supervisor has changed.",
    "Availability": "The share of the time range in which the engines served.",
    "Downtime after faults": "The total time from faults until the engines served again.",
    "Mean time to recover": "The mean time from a fault until the engine served again.",
    "State": "The state of each engine. In backoff, the supervisor waits to restart the engine.",
    "Faults by kind": "The number of faults in the time range. Drills are not counted.",
    "Active steps": "A step is a change that the supervisor has made to the engine's flags.",
    "Speed with the active steps": (
        "Tokens a second at like load, as a share of those with your own flags. "
        "A gap means that there has not been enough traffic to tell."
    ),
    "Time since the engine last served": "Each peak is one outage, and its height is its length.",
    "Phases of the latest start": "The time spent in each phase, on the server that took longest.",
    "Probe latency": "The time that the engine takes to answer the supervisor's small requests.",
    "Engine: tokens per second": "The prompt tokens that it reads, and the tokens it generates.",
    "Engine: requests": "The number of requests that are running, or waiting in the queue.",
    "Engine: time between tokens": "The time between two tokens of one answer.",
    "Proxy: requests affected by restarts": "One request can be counted under several outcomes.",
    "Proxy: requests waiting": "The number of requests that the proxy is holding.",
    "Ready standbys and replicas": "The places to which each server could move its requests now.",
    "Failovers and stalls": "A stall is an unusually long time without progress.",
    "Time until requests move": "It is five times the longest normal gap in progress, by default.",
    "Groups of nodes": "The nodes that each supervisor misses, and the messages that it rejects.",
    "Cordons, pauses and reloads": (
        "The number of servers in each condition. A server differs if a restart of its supervisor "
        "would run something else."
    ),
}

Json = dict[str, Any]


def query(expression: str) -> str:
    """Replace @ with the prefix of our metrics, and limit every series to the chosen servers."""

    def confined(match: re.Match[str]) -> str:
        labels = ",".join(filter(None, ['server=~"$server"', match[2]]))
        return f"{match[1].replace('@', 'vllm_supervisor_')}{{{labels}}}"

    return re.sub(r"((?:@|vllm:|sglang:|instance:)[\w:]+)(?:{(.*?)})?", confined, expression)


def panel(
    kind: str, title: str, width: int, unit: str, *series: tuple[str, str], **more: Any
) -> Json:
    targets = [
        {"refId": chr(ord("A") + index), "expr": query(expression), "legendFormat": legend}
        | ({"instant": True} if kind in {"stat", "bargauge"} else {})
        for index, (expression, legend) in enumerate(series)
    ]
    return {
        "type": kind,
        "title": title,
        "description": DESCRIPTIONS[title],
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": 4 if kind == "stat" else 8},
        "targets": targets,
        "options": more.pop("options", {}),
        "fieldConfig": {"defaults": {"unit": unit, **more}, "overrides": []},
    }


def colours(base: str, **from_value: float) -> Json:
    steps = [
        {"color": base, "value": None},
        *({"color": c, "value": v} for c, v in from_value.items()),
    ]
    return {"mode": "absolute", "steps": steps}


def quantile(share: float, histogram: str) -> tuple[str, str]:
    rates = f"sum by (le) (rate({histogram}_bucket[$__rate_interval]))"
    return f"histogram_quantile({share}, {rates})", f"p{share * 100:.0f}"


def per_server(expression: str, legend: str = "") -> tuple[str, str]:
    return f"sum by (server) ({expression})", f"{{{{server}}}} {legend}".strip()


def either_engine(series: tuple[str, str]) -> tuple[str, str]:
    """Add the same query with SGLang's names."""
    expression, legend = series
    other = expression.replace("vllm:", "sglang:").replace("requests_running", "running_reqs")
    return f"{expression} or {other.replace('requests_waiting', 'queue_reqs')}", legend


def panels() -> Iterator[Json]:
    available = "instance:vllm_supervisor_available:bool"
    alarming = colours("green", red=1)
    yield panel(
        "stat", "Serving", 4, "none", (f"sum({available})", ""), thresholds=colours("red", green=1)
    )
    yield panel(
        "stat", "Not serving", 4, "none", (f"sum(1 - {available})", ""), thresholds=alarming
    )
    degraded = "sum(max by (instance) (@degraded))"
    yield panel(
        "stat", "Degraded", 4, "none", (degraded, ""), thresholds=colours("green", orange=1)
    )
    share = (f"avg(avg_over_time({available}[$__range]))", "")
    goals = colours("red", orange=0.99, green=0.999)
    yield panel("stat", "Availability", 4, "percentunit", share, decimals=3, thresholds=goals)
    down = ("sum(increase(@downtime_seconds_total[$__range]))", "")
    yield panel("stat", "Downtime after faults", 4, "s", down, thresholds=colours("text"))
    mean = "sum(increase(@recovery_duration_seconds_{}[$__range]))"
    recovery = (f"{mean.format('sum')} / ({mean.format('count')} > 0)", "")
    yield panel(
        "stat", "Mean time to recover", 4, "s", recovery, thresholds=colours("text"), noValue="none"
    )

    numbered = " or ".join(f'{n} * (@state{{state="{s}"}} == 1)' for n, s in enumerate(STATES))
    names = {str(n): {"text": s, "color": STATES[s]} for n, s in enumerate(STATES)}
    yield panel(
        "state-timeline",
        "State",
        24,
        "none",
        (f"max by (server) ({numbered})", "{{server}}"),
        mappings=[{"type": "value", "options": names}],
        color={"mode": "fixed"},
    )
    faults = ("round(sum by (kind) (increase(@faults_total[$__range]))) > 0", "{{kind}}")
    lying = {"orientation": "horizontal", "displayMode": "basic"}
    yield panel(
        "bargauge",
        "Faults by kind",
        8,
        "none",
        faults,
        options=lying,
        min=0,
        noValue="none",
        displayName="${__field.labels.kind}",
    )
    steps = ("max by (server, step) (@degraded == 1)", "{{server}} {{step}}")
    orange = {"mode": "fixed", "fixedColor": "orange"}
    bare = {"showValue": "never", "legend": {"showLegend": False}}
    yield panel("state-timeline", "Active steps", 8, "none", steps, color=orange, options=bare)
    speed = ("min by (server) (@speed_ratio)", "{{server}}")
    yield panel("timeseries", "Speed with the active steps", 8, "percentunit", speed, min=0)

    outage = ("max by (server) (@unready_seconds)", "{{server}}")
    yield panel("timeseries", "Time since the engine last served", 8, "s", outage)
    phases = ("max by (phase) (@startup_phase_seconds) > 0", "{{phase}}")
    yield panel(
        "bargauge",
        "Phases of the latest start",
        8,
        "s",
        phases,
        options=lying,
        min=0,
        color={"mode": "palette-classic"},
    )
    probes = (quantile(share, "@probe_duration_seconds") for share in (0.5, 0.99))
    yield panel("timeseries", "Probe latency", 8, "s", *probes)

    tokens = (
        per_server(f"rate(vllm:{kind}_tokens_total[$__rate_interval])", kind)
        for kind in ("generation", "prompt")
    )
    yield panel("timeseries", "Engine: tokens per second", 8, "short", *map(either_engine, tokens))
    queue = (per_server(f"vllm:num_requests_{state}", state) for state in ("running", "waiting"))
    yield panel("timeseries", "Engine: requests", 8, "short", *map(either_engine, queue))
    gaps = (quantile(share, "vllm:inter_token_latency_seconds") for share in (0.5, 0.99))
    yield panel("timeseries", "Engine: time between tokens", 8, "s", *map(either_engine, gaps))

    outcomes = ("sum by (fate) (increase(@requests_total[$__rate_interval]))", "{{fate}}")
    yield panel("timeseries", "Proxy: requests affected by restarts", 12, "short", outcomes)
    yield panel("timeseries", "Proxy: requests waiting", 12, "short", per_server("@held_requests"))

    standbys = per_server('@standby_state{state="ready"}', "standby")
    replicas = per_server('@replicas{state="ready"}', "replicas")
    yield panel("timeseries", "Ready standbys and replicas", 8, "short", standbys, replicas, min=0)
    failovers = per_server("increase(@failovers_total[$__rate_interval])", "failovers")
    stalls = per_server("@stalled", "stalled")
    yield panel("timeseries", "Failovers and stalls", 8, "short", failovers, stalls, min=0)
    timeout = ("max by (server) (@failover_after_seconds)", "{{server}} timeout")
    gap = ("max by (server) (@longest_gap_seconds)", "{{server}} longest gap")
    yield panel("timeseries", "Time until requests move", 8, "s", timeout, gap, min=0)

    conditions = {name: name for name in ("cordoned", "paused", "reloading")}
    conditions["command_differs"] = "differs"
    counts = ((f"sum(@{metric})", legend) for metric, legend in conditions.items())
    yield panel("timeseries", "Cordons, pauses and reloads", 12, "short", *counts, min=0)
    missing = per_server("@group_node_missing", "missing")
    rejected = per_server("increase(@group_rejected_messages_total[$__rate_interval])", "rejected")
    yield panel("timeseries", "Groups of nodes", 12, "short", missing, rejected, min=0)


def laid_out(items: Iterator[Json]) -> Iterator[Json]:
    x = y = 0
    for number, item in enumerate(items, 1):
        size = item["gridPos"]
        yield {"id": number, **item, "gridPos": {**size, "x": x, "y": y}}
        x, y = (x + size["w"], y) if x + size["w"] < 24 else (0, y + size["h"])


def dashboard() -> str:
    restarts = {
        "name": "Restarts",
        "datasource": SOURCE,
        "enable": True,
        "iconColor": "red",
        "target": {
            "refId": "A",
            "expr": query("increase(@restarts_total[1m]) > 0 or changes(@ready[1m]) > 0"),
        },
    }
    servers = {
        "name": "server",
        "type": "query",
        "datasource": SOURCE,
        "query": "label_values(vllm_supervisor_ready, server)",
        "refresh": 2,
        "multi": True,
        "includeAll": True,
        "allValue": ".*",
    }
    document = {
        "uid": "vllm-supervisor",
        "title": "vLLM supervisor",
        "schemaVersion": 41,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-6h", "to": "now"},
        "annotations": {"list": [restarts]},
        "templating": {
            "list": [{"name": "datasource", "type": "datasource", "query": "prometheus"}, servers]
        },
        "panels": list(laid_out(panels())),
    }
    return json.dumps(document, indent=1) + "\n"


def setting_names() -> list[str]:
    # This module needs only the standard library, so the package need not be installed.
    sys.path.insert(0, str(ROOT / "supervisor"))
    from vllm_supervisor.model.settings import NAMES

    # The chart sets these itself, because its probes, mounts and Services depend on them.
    return sorted({*NAMES, "rules"} - {"config", "listen", "proxy", "state-dir"})


def values_schema() -> str:
    def fields(**properties: Json) -> Json:
        return {"type": "object", "additionalProperties": False, "properties": properties}

    def of_type(name: str, **limits: Any) -> Json:
        return {"type": name, **limits}

    def one_of(*choices: str) -> Json:
        return {"enum": choices}

    text, switch, mapping = map(of_type, ("string", "boolean", "object"))
    mappings = of_type("array", items=mapping)
    labels = of_type("object", additionalProperties=text)
    size = of_type("string", pattern=r"^[0-9.]+[KMGTP]i?$")
    volume = {"size": size, "storageClassName": text, "hostPath": of_type("string", pattern="^/")}
    schema = fields(
        nameOverride=of_type("string", pattern="^([a-z]([-a-z0-9]{0,50}[a-z0-9])?)?$"),
        image=fields(
            repository=of_type("string", minLength=1),
            tag=text,
            pullPolicy=one_of("", "Always", "IfNotPresent", "Never"),
        ),
        model=text,
        args=of_type("array", items={"type": ["string", "number"]}),
        port=of_type("integer", minimum=1, maximum=65535 - 1000),
        vllmConfig=mapping,
        settings=fields(**{name: {} for name in setting_names()}),
        engine=one_of("vllm", "sglang"),
        onConfigChange=one_of("wait", "roll"),
        secret=text,
        env=mappings,
        replicas=of_type("integer", minimum=0),
        autoscaled=switch,
        proxy=switch,
        failover=switch,
        readinessPath=one_of("", "/accepting", "/readyz"),
        nodes=of_type("integer", minimum=1),
        restartTogether=switch,
        resources=mapping,
        storage=fields(
            state=fields(**volume, folderPerPod=switch),
            cache=fields(**volume, existingClaim=text),
            sharedMemory=size,
        ),
        service=fields(type=one_of("ClusterIP", "NodePort", "LoadBalancer"), annotations=labels),
        networkPolicy=fields(
            enabled=switch, adminFrom=mappings, apiFrom=mappings, extraIngress=mappings
        ),
        monitoring=fields(
            podMonitor=switch,
            rules=switch,
            dashboard=switch,
            labels=labels,
            otherReleases=of_type("array", items=text),
        ),
        # A worker's wait for its leader is 25 s shorter, and a wait of 0 would have no limit.
        terminationGracePeriodSeconds=of_type("integer", minimum=30),
        podSecurityContext=mapping,
        securityContext=mapping,
        podLabels=labels,
        podAnnotations=labels,
        extraVolumes=mappings,
        extraVolumeMounts=mappings,
        imagePullSecrets=mappings,
        nodeSelector=labels,
        tolerations=mappings,
        affinity=mapping,
        topologySpreadConstraints=mappings,
        priorityClassName=text,
        runtimeClassName=text,
        serviceAccountName=text,
    )
    schema["properties"]["global"] = mapping  # Helm adds it when this is a subchart.
    head = {"$schema": "http://json-schema.org/draft-07/schema#"}
    return json.dumps(head | schema, indent=1) + "\n"


def chart_rules() -> str:
    """Helm packages only what is inside a chart, so the chart needs a copy."""
    rules = (DEPLOY / "prometheus/rules.yml").read_text()
    return "# The source is deploy/prometheus/rules.yml.\n" + rules[rules.index("groups:") :]


def manifest(release: str, values: str, *templates: str) -> str:
    helm = shutil.which("helm", path=ROOT / ".deploy-tools/conda/bin") or shutil.which("helm")
    if helm is None:
        sys.exit("This needs Helm. Put it on PATH, or run `make .deploy-tools/.installed`.")
    argv = [helm, "template", release, str(CHART), f"--values={DEPLOY}/helm/values/{values}.yaml"]
    argv += [f"--show-only=templates/{name}.yaml" for name in templates]
    rendered = subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True).stdout
    documents = re.split(r"^---\n# Source: .*\n", rendered, flags=re.MULTILINE)[1:]
    head = f"# Made by `make deploy-files` from the chart, with deploy/helm/values/{values}.yaml.\n"
    return head + "---\n".join(document.strip() + "\n" for document in documents)


def files() -> Iterator[tuple[Path, str]]:
    """The chart's files come first, because the manifests are rendered from them."""
    yield DEPLOY / "grafana/dashboards/vllm-supervisor.json", dashboard()
    yield CHART / "files/dashboard.json", dashboard()
    yield CHART / "files/rules.yml", chart_rules()
    yield CHART / "values.schema.json", values_schema()
    for folder, names in (
        ("base", ("statefulset", "service", "config-map", "disruption-budget")),
        ("monitoring", ("pod-monitor", "prometheus-rule")),
    ):
        for name in names:
            path = DEPLOY / "kubernetes" / folder / f"{name}.yaml"
            yield path, manifest("vllm-supervisor", "plain", name)
    group = manifest("vllm-multi-node", "multi-node", "leader-worker-set", "service", "config-map")
    yield DEPLOY / "kubernetes/multi-node/leader-worker-set.yaml", group


if __name__ == "__main__":
    for path, content in files():
        path.write_text(content)
