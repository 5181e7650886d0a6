"""The command line: what reaches vLLM, and what a mistake gets."""

import pytest


@pytest.mark.unforked
def test_our_flags_stand_anywhere_and_all_else_reaches_vllm_unchanged(rig):
    theirs = ["fake", "--host=127.0.0.1", "--port", str(rig.port), "-cc.mode=3", "-q", "a b", ""]
    words = [*theirs[:1], "--supervisor-hang-timeout", "5m", *theirs[1:], "--supervisor-backoff=1"]
    rig.environ |= {"VLLM_SUPERVISOR_PORT": "tcp://x", "VLLM_SUPERVISOR_HANG_TIMOUT": "1"}
    supervisor = rig.start("--supervisor-max-restarts=2", "serve", *words)
    launch = rig.launch(1)
    assert launch["argv"] == ["serve", *theirs]
    assert not [name for name in launch["environ"] if name.startswith("VLLM_SUPERVISOR_")]
    supervisor.serving()
    (caveat,) = supervisor.events("caveat")
    assert caveat["detail"].endswith("did you mean VLLM_SUPERVISOR_HANG_TIMEOUT?")


def test_help_shows_our_flags_and_vllms(rig):
    shown = rig.command("serve", "--help")
    assert shown.returncode == 0
    assert 0 < shown.stdout.index("--supervisor-hang-timeout") < shown.stdout.index("--tensor-par")


@pytest.mark.unforked
@pytest.mark.parametrize("command", ["run", "diagnose", "status", "incidents", "drill"])
def test_each_module_of_commands_can_be_the_first_to_be_imported(rig, command):
    shown = rig.command(command, "--help")
    assert (shown.returncode, shown.stderr) == (0, "")
    assert shown.stdout.startswith(f"usage: vllm-supervisor {command}")


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("serve m --supervisor-hang-timout 5", 2, "did you mean --supervisor-hang-timeout?"),
        ("serve m --supervisor-hang-timeout soon", 2, "'soon' will not do"),
        ("serve m --supervisor-hang-timeout --port 1", 2, "needs a value"),
        ("serve m --supervisor-config none.yaml", 2, "cannot read none.yaml"),
        ("serve m --supervisor-listen :8000", 2, "the engine needs that port"),
        ("serve m --supervisor-probe-client-cert none.pem", 2, "cannot use none.pem"),
        ("serve m --port 99999", 2, "port 99999"),
        ("serve m --config none.yaml", 78, "vLLM's --config: cannot read none.yaml"),
        ("serve m --port 0", 2, "port 0"),
        ("status --api-key hush-hush", 2, "--api-key [redacted]"),
        ("serve m --supervisor-engine-url http://me:hu/sh@host", 2, "http://[redacted]@host"),
        ("run --", 2, "needs a command"),
        ("run -- no-such-program", 2, "no such program"),
        ("status --port x", 2, "--port"),
        ("serv m", 2, "did you mean serve?"),
        ("rset", 2, "'rset'; `vllm-supervisor --help` lists the commands"),
        ("quit", 2, "'quit'; `vllm-supervisor --help` lists the commands"),
        ("pause --for soon", 2, "'soon' will not do"),
        ("status --watch --check", 2, "not allowed with"),
        ("stop", 1, "no supervisor is running"),
        ("logs", 1, "none has left logs"),
    ],
)
def test_a_mistake_gets_one_clear_line(rig, words, code, message):
    result = rig.command(*words.split())
    assert result.returncode == code
    assert result.stdout == ""
    assert rig.launches() == 0
    (line,) = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize("content", ["a: {2020-01-01: 3}", "a: &b {x: *b}", 'a: "\\0"', "a: *hush"])
def test_a_config_that_vllm_could_not_read_either(rig, content):
    (rig.folder / "vllm.yaml").write_text(content)
    result = rig.command("serve", "m", "--config", "vllm.yaml")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 78
    assert "vllm.yaml" in line
    assert "hush" not in line


def test_a_missing_vllm(rig):
    rig.environ["PATH"] = str(rig.folder)
    result = rig.command("serve", "m")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "found no `vllm`" in line
    assert "--supervisor-listen" in rig.command("serve", "--help").stdout
