"""Finds the names that users and their programs depend on, mostly by running the supervisor.

Each function in PARTS returns lines such as `flag status --json`. Routes and event names cannot
be asked of a running supervisor, so their candidates are the strings in its source.
"""

import ast
import json
import re
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.checkpoints import write_safetensors
from tests.compatibility.scenarios import SCENARIOS, stop
from tests.harness import wait_for
from tests.receiver import receiver

RELEASES = Path(__file__).with_name("releases")
RELEASE_LIST = "public-surface.txt"
ADDITIONS = Path(__file__).with_name("added-names.txt")
# The keys of these objects are data, and differ from one fault to the next.
_OPEN_OBJECTS = {"facts", "stacks", "env", "settings"}


def listed_names(part):
    """Return the lines under the heading `[part]`, from every release and from the additions."""
    names = set()
    for path in (*RELEASES.glob(f"*/{RELEASE_LIST}"), ADDITIONS):
        section = path.read_text().partition(f"[{part}]\n")[2].partition("\n[")[0]
        names.update(filter(None, section.splitlines()))
    return names


def fields(title, *documents):
    return {f"{title} {path}" for document in documents for path in _paths(document)}


def _paths(value, prefix=""):
    if isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{prefix}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            yield (path := f"{prefix}.{key}".removeprefix("."))
            if key not in _OPEN_OBJECTS:
                yield from _paths(item, path)


def _json_of(rig, *words):
    return json.loads(rig.command(*words, "--json").stdout)


def _nodes(source):
    return [node for path in source.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]


def _strings(nodes):
    return {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}


def commands(rig, source):
    usage = rig.command("--help").stdout
    lines = {"flag --help"} if usage else set()
    if rig.command("--version").returncode == 0:
        lines.add("flag --version")
    for name in ", ".join(re.findall(r"^  ([a-z]+(?:, [a-z]+)*)", usage, re.M)).split(", "):
        if (shown := rig.command(name, "--help")).returncode != 0:
            continue
        lines.add(f"command {name}")
        # A flag is declared where it begins a line, unlike one that a sentence mentions.
        for declared in re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", shown.stdout, re.M):
            lines |= {f"flag {name} {flag}" for flag in declared.split(", ")}
    return lines


def settings(rig, source):
    rig.environ = {"HOME": str(rig.folder)}
    # With a flag, `config` describes a start, and does not look for a running supervisor.
    # Each of the two runs shows the default that the flag of the other one hides.
    runs = [_json_of(rig, "config", f"--supervisor-{name}=1") for name in ("backoff", "max-held")]
    shown = [pair for run in runs for pair in run["settings"].items()]
    defaults = {name: entry["value"] for name, entry in shown if entry["source"] == "default"}
    return {
        f"setting {name} = {value}".replace(str(rig.folder), "~")
        for name, value in defaults.items()
    }


def metrics(rig, source):
    supervisor = rig.serve()
    supervisor.serving()
    lines = set()
    for family in text_string_to_metric_families(supervisor.get("/metrics").text):
        name = family.name + "_total" * (family.type == "counter")
        labels = ",".join(sorted({label for sample in family.samples for label in sample.labels}))
        lines.add(f"metric {name}{{{labels}}} {family.type}".replace("{}", ""))
        for label, value in {pair for sample in family.samples for pair in sample.labels.items()}:
            if label != "version":
                lines.add(f"label {name} {label}={value}")
            if name == "vllm_supervisor_degraded":
                lines.add(f"step {value}")
            elif name == "vllm_supervisor_last_fault":
                lines.add(f"fault-kind {value}")
            elif name == "vllm_supervisor_transitions_total":
                lines.add(f"event {value}")
    return lines


def routes(rig, source):
    paths = {text for text in _strings(_nodes(source)) if re.fullmatch(r"(/[a-z]+){1,2}", text)}
    paths |= {line.split()[-1] for line in listed_names("routes")}
    supervisor = rig.serve()
    supervisor.serving()
    lines = {f"route GET {path}" for path in paths if supervisor.get(path).status_code == 200}
    socket = rig.state / "vllm-supervisor.sock"
    wait_for(socket.exists)
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(socket)), timeout=30) as client:
        for method in ("GET", "POST"):
            for path in sorted(paths, key=lambda path: (path == "/stop", path)):
                if client.request(method, f"http://localhost{path}").status_code not in {404, 405}:
                    lines.add(f"control-route {method} {path}")
    return lines


def events(rig, source):
    """List the events that are not transitions. The metrics list those that are."""
    nodes = _nodes(source)
    logged = [
        node.args[0]
        for node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {"log.info", "log.warning", "log.error"}
        and node.args
    ]
    # An event may reach the log through another function, so a listed name counts in any place.
    listed = {line.split()[-1] for line in listed_names("events")}
    return {f"event {name}" for name in _strings(logged) | (listed & _strings(nodes))}


def exit_codes(rig, source):
    def after(error, *flags):
        rig.script({"start_error": error})
        return rig.serve(*flags).exit_code()

    codes = {
        "incurable": after("ValueError: Model architectures ['X'] are not supported for now."),
        "hardware": after("RuntimeError: CUDA error: uncorrectable ECC error encountered"),
        "gave-up": after("MemoryError", "--supervisor-max-restarts=0"),
        "usage": rig.command("serve", "--supervisor-no-such-setting").returncode,
        "no-supervisor": rig.command("pause").returncode,
        "bad-checkpoint": rig.command("check", rig.folder).returncode,
    }
    rig.script({})
    supervisor = rig.serve()
    supervisor.serving()
    supervisor.process.terminate()
    codes["stopped"] = supervisor.exit_code()
    return {f"exit-code {case} = {code}" for case, code in codes.items()}


def offline_documents(rig, source):
    (model := rig.folder / "model").mkdir()
    (model / "config.json").write_text("{}")
    write_safetensors(model / "model.safetensors", {"weight": ("F16", [2, 2])})
    failure = (Path(__file__).parents[1] / "logs/cuda-fault.log").read_text()
    (rig.folder / "two-launches.log").write_text(failure * 2)
    return fields("diagnose", _json_of(rig, "diagnose", "two-launches.log")) | fields(
        "check", _json_of(rig, "check", model)
    )


def stored_history(rig, source):
    scenario = SCENARIOS["every-step"]
    supervisor = scenario.run(rig)
    lines = fields("status", {"rungs": supervisor.status()["rungs"]})
    config = _json_of(rig, "config")
    lines |= fields("config", config) | fields("config-setting", *config["settings"].values())
    lines |= fields("pause", _json_of(rig, "pause"))
    wait_for((rig.state / "processes.json").exists)
    lines |= {f"stored-file {path.name}" for path in rig.state.glob("[!.]*")}
    lines |= fields("processes.json", json.loads((rig.state / "processes.json").read_text()))
    stop(supervisor)
    return lines | fields("memory.json", json.loads((rig.state / "memory.json").read_text()))


def incident_documents(rig, source):
    scenario = SCENARIOS["refusal"]
    with receiver() as hook:
        supervisor = scenario.run(rig, "--supervisor-webhook", hook.url)
        lines = fields("drill", _json_of(rig, "drill", "crash", "--yes"))
        lines |= fields("status", supervisor.status())
        wait_for(lambda: any(post["drill"] for post in hook.posts))
        stop(supervisor)
    decisions = [event for event in supervisor.events() if "state" in event]
    stored = [json.loads(p.read_text()) for p in scenario.state(rig).glob("incidents/*.json")]
    # The counts of requests are left out at 0, and timing decides which of them are.
    lines |= fields("webhook", *(post | {"requests": {}} for post in hook.posts))
    lines |= fields("incident-file", *(incident | {"requests": {}} for incident in stored))
    lines |= fields("incident", _json_of(rig, "incidents", "last") | {"requests": {}})
    return lines | fields("incidents", _json_of(rig, "incidents")) | fields("log", *decisions)


PARTS = {
    find.__name__.replace("_", " "): find
    for find in (
        commands,
        settings,
        exit_codes,
        routes,
        metrics,
        events,
        offline_documents,
        stored_history,
        incident_documents,
    )
}
