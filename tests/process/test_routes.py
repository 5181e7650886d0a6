"""The read-only routes and the `status` command."""

import json
import shutil
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import vllm_supervisor
from tests.harness import http, wait_for

DOCS = Path(__file__).parents[2] / "docs"


def series(supervisor):
    families = text_string_to_metric_families(supervisor.get("/metrics").text)
    return {(sample.name, str(sample.labels)) for family in families for sample in family.samples}


@pytest.mark.unforked
def test_routes_answer_before_the_engine_does_and_no_series_appears_later(rig):
    rig.environ["PROMETHEUS_MULTIPROC_DIR"] = str(rig.folder)
    rig.script({"mode": "held"}, {})
    supervisor = rig.serve()
    status = supervisor.until(state="starting")
    assert status["restarts"] == 0
    assert status["degraded"] == []
    assert status["last_fault"] is None
    assert supervisor.get("/livez").status_code == 200
    assert supervisor.get("/readyz").status_code == 503
    assert supervisor.metric("ready") == 0
    assert supervisor.metric("state", state="starting") == 1
    at_first = series(supervisor)

    rig.set_mode("ok")
    supervisor.serving()
    rig.set_mode("device_fault")
    supervisor.serving(restarts=1)
    assert supervisor.get("/readyz").status_code == 200
    assert supervisor.metric("ready") == 1
    assert supervisor.metric("restarts_total") == 1
    assert series(supervisor) == at_first
    assert not list(rig.folder.glob("*.db"))


def verdicts(supervisor):
    replies = map(supervisor.get, ("/readyz", "/accepting"))
    return [(reply.status_code, reply.text.strip()) for reply in replies]


@pytest.mark.parametrize("has_proxy", [False, True])
def test_only_a_proxy_accepts_requests_in_a_restart_and_a_cordon_ends_that(rig, has_proxy):
    rig.script({}, {"mode": "held"})
    supervisor = rig.serve(*["--supervisor-proxy"] * has_proxy)
    supervisor.serving()
    assert verdicts(supervisor) == [(200, "serving")] * 2
    assert rig.command("cordon").returncode == 0
    assert verdicts(supervisor) == [(503, "cordoned")] * 2
    assert supervisor.get("/livez").status_code == 200

    rig.set_mode("exit")
    supervisor.until(state="starting")
    assert verdicts(supervisor) == [(503, "cordoned")] * 2
    assert rig.command("uncordon").returncode == 0
    assert verdicts(supervisor) == [(503, "starting"), (200 if has_proxy else 503, "starting")]


@pytest.mark.unforked
def test_the_page_has_a_strict_policy_and_needs_no_file_once_the_supervisor_runs(rig):
    package = rig.folder / "packages" / "vllm_supervisor"
    shutil.copytree(Path(vllm_supervisor.__file__).parent, package)
    source = package / "admin/page/page.html"
    source.write_text(source.read_text() + "<!-- from the copy -->")
    rig.environ["PYTHONPATH"] = str(package.parent)
    supervisor = rig.serve()
    supervisor.serving()
    shutil.rmtree(source.parent)

    reply = supervisor.get("/?from=a-bookmark")
    assert reply.text.endswith("<!-- from the copy -->")
    assert reply.headers["Content-Type"] == "text/html; charset=utf-8"
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    policy = reply.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none';")
    assert "unsafe" not in policy
    assert http.post(reply.url).status_code == 405


def test_every_metric_and_status_field_is_documented(rig):
    supervisor = rig.serve()
    fields = supervisor.serving()
    lines = supervisor.get("/metrics").text.splitlines()
    metrics = [x.split()[2].removeprefix("vllm_supervisor_") for x in lines if x[:6] == "# TYPE"]
    page = (DOCS / "monitoring.md").read_text()
    assert [name for name in [*fields, *metrics] if f"`{name}" not in page] == []


def test_a_busy_metrics_port_is_reported_and_taken_when_it_frees(rig):
    with socket.create_server(("127.0.0.1", rig.port + 1000)):
        supervisor = rig.serve()
        assert "already in use" in supervisor.event("routes_unavailable")["detail"]
        supervisor.event("ready")
    supervisor.serving()


def test_odd_requests_and_idle_connections_do_not_shut_others_out(rig):
    supervisor = rig.serve()
    supervisor.serving()
    address = ("127.0.0.1", rig.port + 1000)
    with ExitStack() as stack:
        for _ in range(200):
            connection = stack.enter_context(socket.create_connection(address))
        connection.sendall(b"\x16\x03\x01 not http\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
        assert supervisor.get("/livez?verbose").status_code == 200
    url = f"http://127.0.0.1:{address[1]}"
    assert http.post(f"{url}/status").status_code == 405
    assert http.head(f"{url}/readyz").status_code == 200
    assert supervisor.get("/nothing").status_code == 404


def test_status_command(rig):
    missing = rig.command("status", "--port", rig.port)
    assert missing.returncode == 1
    assert f"no supervisor at 127.0.0.1:{rig.port + 1000}" in missing.stderr

    rig.script({"start_error": "cuda"}, {})
    supervisor = rig.serve()
    wait_for(lambda: supervisor.status().get("ready"))
    shown = rig.command("status").stdout
    parts = ("serving", "since 20", "--no-async-scheduling", "because of device_fault")
    for part in (*parts, "next planned start will try without", "reset", "illegal memory access"):
        assert part in shown
    as_json = rig.command("status", "--json", "--supervisor-listen", f":{rig.port + 1000}")
    assert json.loads(as_json.stdout)["restarts"] == 1
