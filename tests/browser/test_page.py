"""The status page in headless Chromium, served by the real supervisor over the scripted engine."""

import os
import re
import signal
import socket
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.browser.tab import Tab, chromium
from tests.group.nodes import Group
from tests.harness import http
from tests.rig import Rig

MARKUP = '<img src=x onerror="window.ran=1"></samp><script>window.ran=1</script>&lt;'

# The tests would otherwise spend half of their time waiting for the page's next request.
FASTER_POLLS = "{ const set = setTimeout; window.setTimeout = (call, ms) => set(call, ms / 5); }"


# While Playwright runs, no asynchronous test can. So it must not outlast this module.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(browser):
    with Tab(browser) as tab:
        tab.page.add_init_script(FASTER_POLLS)
        yield tab
        tab.assert_is_sound()


@pytest.fixture
def replica():
    """The URL of a port that is ours, and that refuses connections."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def order(rig, *words):
    result = rig.command(*words)
    assert result.returncode == 0, result.stderr


def test_a_follower_shows_every_node(rig, tab):
    with Rig(fork=True) as first:
        group = Group([first, rig], session=None)
        tab.open(group.start_node(1))
        tab.shows("#nodes", "Node 0", "Missing", "does not answer at 127.0.0.1", "This node")
        tab.headline("Waiting for other nodes")
        tab.assert_is_sound()
        group.start_node(0)
        tab.headline("Serving")
        tab.shows("#nodes", re.compile(r"Node 0 \(.+\)\s*Serving"), "The leader")


def test_a_crash_its_recovery_and_its_cure(rig, tab):
    rig.script({"mode": "held"}, {"mode": "held"})
    supervisor = rig.serve()
    tab.open(supervisor)
    tab.shows("#start", "Loading weights", "the usual time is not known yet")
    tab.shows("header", "fake", f"port {rig.port}", "Live")
    tab.assert_is_sound()

    rig.set_mode("ok")
    tab.headline("Serving")
    tab.shows("#incidents", "There has been no incident")
    tab.lacks("#notices")

    rig.set_mode("device_fault")
    tab.headline("Starting after a fault")
    tab.shows("#start", re.compile(r"the usual [\d.]+s"))
    expect(tab.page.get_by_role("progressbar")).to_be_visible()
    tab.shows("#incidents", "Device fault", "Ongoing")
    tab.shows("#state", "an illegal memory access")
    tab.assert_is_sound()

    rig.set_mode("ok", launch=2)
    tab.headline("Serving, degraded")
    expect(tab.page).to_have_title("Serving, degraded · fake · vllm-supervisor")
    expect(tab.page.get_by_role("status")).to_have_text("Serving, degraded")
    tab.shows("#steps", "--no-async-scheduling", "may have cured", "Not enough traffic to tell")
    tab.shows("#incidents", "Recovered", "down for")
    tab.shows("#fault", "an illegal memory access", "If it recurs")
    tab.lacks("#start, #state samp")
    expect(tab.page.locator("#timeline circle")).to_have_count(1)


def test_a_proven_cure_a_standby_and_the_requests(rig, tab, replica):
    rig.use_engine("streaming.py")
    flags = ("proxy", "standby=awake", "stable-after=1", "ladder=eager", f"failover={replica}")
    supervisor = rig.serve(*(f"--supervisor-{flag}" for flag in flags))
    tab.open(supervisor)
    tab.shows("#backups", re.compile(r"Standby\s+Ready"), re.compile(rf"{replica}\s+Not used"))

    fault = {"at_token": 5, "unless": "--enforce-eager"}
    body = {"prompt": "my private question", "max_tokens": 10, "fault": fault}
    reply = http.post(f"http://127.0.0.1:{rig.port}/v1/completions", json=body, timeout=60)
    assert reply.status_code == 200
    tab.shows("#steps", "eager cured the device_fault", "To keep")
    tab.shows("#backups", "Failovers so far")
    replayed = supervisor.status()["requests"]["replayed"]
    assert replayed > 0
    expect(tab.page.locator("#requests [data-key=replayed] dd")).to_have_text(str(replayed))
    assert body["prompt"] not in tab.page.content()


def test_hostile_log_text_stays_text(rig, tab):
    secrets = "key-of-the-server prompt='my private question'"
    rig.script({"start_error": f"RuntimeError: {MARKUP} \u202e{'W' * 150} {secrets}"})
    flags = ("--supervisor-max-restarts=0", "--supervisor-on-give-up=stay")
    tab.open(rig.serve("--api-key=key-of-the-server", *flags))
    tab.headline("Failed")
    tab.shows("#incidents", "Gave up")
    tab.open_details()
    for card in ("#fault", "#incidents"):
        tab.shows(card, MARKUP, "W" * 150, "[redacted]")
    tab.lacks("img, main script")
    assert tab.page.evaluate("window.ran") is None
    for text in ("key-of-the-server", "my private question", "\u202e"):
        assert text not in tab.page.content()


def test_a_frozen_or_dead_supervisor_is_reported_until_it_is_back(rig, tab):
    tab.may_lose_connection = True
    supervisor = rig.serve()
    tab.open(supervisor)
    tab.headline("Serving")

    os.kill(supervisor.process.pid, signal.SIGSTOP)
    tab.shows("#connection", "The supervisor does not answer.", re.compile(r"is \d+s old"))
    tab.headline("Last known: Serving")

    supervisor.close()
    tab.shows("#connection", "The supervisor cannot be reached.")
    tab.shows("header", "Old")
    expect(tab.page).to_have_title(re.compile("^No connection"))
    expect(tab.page.get_by_role("status")).to_have_text("The supervisor cannot be reached.")
    tab.assert_is_sound()

    supervisor.start()
    tab.headline("Serving")
    tab.shows("footer", f"supervisor PID {supervisor.process.pid}")
    tab.lacks("#connection *")


def test_an_update_keeps_the_focus_an_open_detail_and_the_selection(rig, tab):
    rig.script({"start_error": "cuda"}, {})
    supervisor = rig.serve()
    supervisor.serving(restarts=1)
    tab.open(supervisor)
    tab.shows("#incidents", "Recovered")
    page = tab.page
    first = page.locator(f"#incidents li[data-key='{supervisor.status()['incident']}']")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    select = "element => getSelection().selectAllChildren(element)"
    first.locator("samp").evaluate(select)

    # These put a new card above the list, and a new item above the one in use.
    order(rig, "cordon")
    rig.set_mode("exit", launch=2)
    expect(page.locator("#incidents li")).to_have_count(2)
    tab.headline("Serving, cordoned")
    tab.shows("#notices", "Cordoned", "vllm-supervisor uncordon")
    expect(first.locator("summary")).to_be_focused()
    expect(first.locator("samp")).to_be_visible()
    assert page.evaluate("String(getSelection())").strip() == first.locator("samp").inner_text()

    clock = page.locator("#headline + p")
    clock.evaluate("p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 20)")
    expect(clock).not_to_have_text(clock.inner_text())
    assert re.match(r"Serving for \d+s, sin", page.evaluate("String(getSelection())"))


def test_a_pause_and_a_reload(rig, tab):
    rig.script({}, {"start_error": "cuda"}, {})
    supervisor = rig.serve()
    supervisor.serving()
    order(rig, "pause", "--for", "1h")
    tab.open(supervisor)
    until = datetime.fromisoformat(supervisor.status()["paused_until"]).astimezone()
    tab.shows("#notices", "Paused", f"{until:%T}")
    order(rig, "resume")

    address = ("--host", "127.0.0.1", "--port", rig.port)
    assert rig.command("reload", "--", "broken", *address).returncode == 1
    tab.shows("#reload", "Rolled back")
    tab.open_details()
    tab.shows("#reload", "an illegal memory access")
    tab.lacks("#notices")
    tab.assert_is_sound()

    order(rig, "reload", "--", "other", *address)
    tab.shows("#reload", "Done")
    tab.shows("h1", "other")
    tab.open_details()
    tab.shows("#notices", "Command differs")


class Gateway:
    """Serves the page under a path prefix, and lets a test choose the answer to /status."""

    def __init__(self, tab, supervisor):
        self._supervisor = supervisor
        self.answer = {}
        tab.may_lose_connection = True
        tab.page.route("**/*", self._respond)

    def _respond(self, route):
        _, prefix, path = route.request.url.partition("/models/one")
        if not prefix:
            route.fulfill(status=404)
        elif path == "/status" and self.answer:
            route.fulfill(**self.answer)
        else:
            reply = self._supervisor.get(path)
            route.fulfill(status=reply.status_code, headers=dict(reply.headers), body=reply.content)


def test_behind_a_gateway_with_a_path_prefix(rig, tab):
    supervisor = rig.serve()
    supervisor.serving()
    gateway = Gateway(tab, supervisor)
    tab.open(supervisor, "/models/one")
    tab.headline("Serving")

    gateway.answer = {"body": "<p>Please sign in."}
    tab.shows("#connection", "something else answers")
    tab.headline("Last known: Serving")

    gateway.answer = {"status": 502}
    tab.open(supervisor, "/models/one/")
    tab.shows("#connection", "HTTP 502")
    tab.lacks("#headline")

    gateway.answer = {"json": {"supervisor_version": "99"}}
    tab.shows("#connection", "cannot read the supervisor's status")
    assert "TypeError" in tab.errors[0]
    gateway.answer = {}
    tab.headline("Serving")
    tab.errors.clear()


def test_facts_that_take_long_to_bring_about(rig, tab):
    """The document is a real one, with these facts put in."""
    rig.script({"start_error": "cuda"}, {})
    supervisor = rig.serve()
    status = supervisor.serving(restarts=1)
    now = datetime.fromisoformat(status["since"]) + timedelta(seconds=status["seconds_in_state"])
    began, ended = ((now - timedelta(hours=hours)).isoformat() for hours in (54, 36))
    old = {"id": "old", "began_at": began, "ended_at": ended, "drill": "hang"}
    old["downtime_seconds"] = 27 * 3600  # As after a failed reload, it was down before the fault.
    status["recent_incidents"].append(status["recent_incidents"][0] | old)
    status["last_fault"]["attachment"] = "the end of the compiler's log"
    status["reload"] = {"number": 3, "state": "switching", "detail": "the new launch starts"}
    status["reload"] |= {"startup_phase": "capturing_graphs", "diagnosis": status["last_fault"]}
    status["cost"] = {"detail": "12% slower: a request gets 44.0 tokens", "speed_ratio": 0.88}
    status["spare"] = {"state": "none", "problem": "the host is short of memory"}
    status["refusals"] = [{"request": "POST /v1/completions", "seconds_left": 3000}]
    status["missing_loras"] = [{"name": MARKUP, "problem": "no adapter was found"}]
    status["failover"]["stalled"] = True
    status["model"] = "long/" + "W" * 120
    Gateway(tab, supervisor).answer = {"json": status}
    tab.open(supervisor, "/models/one/")

    tab.headline("Stalled")
    tab.shows("#notices", "may be hung", "For 50m more", MARKUP)
    tab.shows("#reload", "Reload 3", "Switching", "Capturing graphs")
    tab.shows("#steps .badge", "12% slower")
    tab.shows("#backups", re.compile(r"Spare\s+None\s+The host is short of memory"))
    tab.shows("#incidents", "3d ago", "a hang drill", "down for 1d 3h")
    mark = tab.page.locator("#timeline [data-key=old]")
    assert mark.locator("circle").get_attribute("cx") == "25.00%"
    assert [mark.locator("rect").get_attribute(name) for name in ("x", "width")] == [
        "12.50%",
        "37.50%",
    ]
    assert "compiler's log" not in tab.page.content()
