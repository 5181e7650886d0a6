"""Takes pictures of the status page in each state: `python -m tests.browser.screenshots FOLDER`.

The supervisor is real, and the engine is scripted.
"""

import argparse
import signal
import threading
from pathlib import Path

from tests.browser.tab import Tab, chromium
from tests.harness import http, wait_for
from tests.rig import Rig

MODEL = "Qwen/Qwen3-8B"


def address_of(rig):
    return "--host", "127.0.0.1", "--port", rig.port


def plain_states(rig, tab):
    """Bring about each state, and yield its name once the page shows it."""
    hostile = f"RuntimeError: <img src=x onerror=alert(1)> \u202e{'W' * 90}"
    failing_reload = {"mode": "held", "start_error": "cuda"}
    rig.script({"mode": "held"}, {"mode": "held"}, failing_reload, {}, {}, {"start_error": hostile})
    flags = ("--supervisor-max-restarts=2", "--supervisor-on-give-up=stay")
    supervisor = rig.start("serve", MODEL, *address_of(rig), *flags)
    tab.open(supervisor)
    tab.shows("#start", "Loading weights", "3s so far")
    yield "first-start"
    rig.set_mode("ok")
    tab.headline("Serving")
    yield "serving"
    rig.set_mode("device_fault")
    tab.shows("#start", "2s of the usual")
    yield "crash"
    rig.set_mode("ok", launch=2)
    tab.headline("Serving, degraded")
    yield "degraded"

    rig.set_mode("held", launch=3)
    words = ("reload", "--", "Qwen/Qwen3-32B", *address_of(rig))
    reloading = threading.Thread(target=rig.command, args=words)
    reloading.start()
    tab.shows("#reload", "Switching", "Loading weights")
    yield "reloading"
    rig.set_mode("ok", launch=3)
    reloading.join()
    tab.shows("#reload", "Rolled back")
    yield "rolled-back"
    for command in (words, ("cordon",), ("pause", "--for", "1h")):
        rig.command(*command)
    tab.shows("#notices", "Cordoned", "Paused", "Command differs")
    tab.open_details()
    yield "cordoned-and-paused"

    for command in ("uncordon", "resume"):
        rig.command(command)
    rig.set_mode("exit", launch=5)
    tab.headline("Failed")
    tab.open_details()
    yield "failed-with-hostile-text"
    supervisor.process.send_signal(signal.SIGSTOP)
    tab.shows("#connection", "does not answer")
    yield "no-answer"


def proxy_states(rig, tab):
    rig.use_engine("streaming.py")
    flags = ("proxy", "standby=awake", "stable-after=1", "ladder=eager", "probe-interval=0.25")
    flags = [f"--supervisor-{flag}" for flag in flags]
    supervisor = rig.start("serve", MODEL, *address_of(rig), "--with-metrics", *flags)
    supervisor.standby()
    tab.open(supervisor)
    url = f"http://127.0.0.1:{rig.port}/v1/completions"

    def ask(**options):
        body = {"prompt": "Hello", "max_tokens": 1200, **options}
        http.post(url, json=body, timeout=60).raise_for_status()

    ask(pace=0.005)
    ask(pace=0.006, stream=True, fault={"at_token": 20, "unless": "--enforce-eager"})
    wait_for(lambda: ask(pace=0.006) or supervisor.status()["cost"]["speed_ratio"])
    supervisor.standby()
    tab.shows("#steps", "tokens a second")
    tab.shows("#backups", "Ready")
    yield "cure"
    supervisor.close()
    tab.shows("#connection", "cannot be reached")
    yield "dead"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with chromium() as browser:
        for states in (plain_states, proxy_states):
            with Rig() as rig, Tab(browser) as tab:
                for state in states(rig, tab):
                    for look in tab.looks():
                        tab.page.evaluate("scrollTo(0, 0)")
                        tab.page.screenshot(path=folder / f"{state}-{look}.png", full_page=True)


if __name__ == "__main__":
    main()
