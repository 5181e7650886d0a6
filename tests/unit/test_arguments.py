"""The command line is read as vLLM reads it. `make test-real` asks vLLM's own parser too."""

import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_supervisor.engines.common.config_file import ConfigFormat
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.command import VllmCommand
from vllm_supervisor.engines.vllm.options import split
from vllm_supervisor.engines.vllm.version import KNOWN, NEWEST, OLDEST
from vllm_supervisor.model.target import WireProtocol
from vllm_supervisor.model.values import parse_int


def arguments(line, config=None, version=NEWEST):
    return Arguments(tuple(shlex.split(line)), config or {}, version)


@pytest.mark.parametrize(
    "line",
    ["--max-num-seqs 8", "--max_num_seqs=8", "--max-num-se 8", "--max-num-seqs 1 --max-num-seqs 8"],
)
def test_spellings(line):
    assert arguments(f"m {line}", {"max-num-seqs": 99}).number(flags.MAX_NUM_SEQS) == 8


@pytest.mark.parametrize(
    ("text", "number"),
    [("32k", 32000), ("32K", 32768), ("1.5m", 1500000), ("1.5M", None), ("auto", None), ("7", 7)],
)
def test_suffixes(text, number):
    assert parse_int(text) == number


@pytest.mark.parametrize(
    ("line", "config", "expected"),
    [
        ("", {"enforce_eager": True}, True),
        ("", {"enforce-eager": False}, False),
        ("--no-enforce-eager", {"enforce-eager": True}, False),
        ("--no-enforce_eager --enforce", {}, True),
    ],
)
def test_switches(line, config, expected):
    assert arguments(line, config).switch(flags.ENFORCE_EAGER) is expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {"yaml": 1}),
        ("""-cc '{"a": 1}'""", {"a": 1}),
        ("""-cc.b=x.y --compilation-config '{"a": 1}'""", {"b": "x.y"}),
        ("-cc.a 1 --compilation_config.b_c -1 -cc.c 3", {"b_c": -1}),
        ("-cc.a.b=true -cc.a.c=2k -cc.a.b=false", {"a": {"b": False, "c": 2000}}),
        ("-cc.ops+ -x,y -cc.ops+=z -cc.n=[1] -cc.n=[2]", {"ops": ["-x", "y", "z"], "n": [1, 2]}),
        ("-O3", {"yaml": 1}),
        ("-cc {broken", None),
    ],
)
def test_json_flags(line, expected):
    given_ = arguments(f"m {line}", {"compilation-config": {"yaml": 1}})
    assert given_.object(flags.COMPILATION_CONFIG) == expected


@pytest.mark.parametrize("level", ["-O3", "-O=3", "-O 3"])
def test_dash_o_depends_on_the_version(level):
    def compilation(version):
        return arguments(f"m {level} -O.x=1", version=version).object(flags.COMPILATION_CONFIG)

    assert compilation((0, 11, 0)) == {"level": 3, "x": 1}
    assert compilation((0, 11, 2)) == {"mode": 3, "x": 1}
    assert arguments(f"m {level}").number(flags.OPTIMIZATION_LEVEL) == 3


def test_only_a_spaced_config_flag_names_a_file():
    paths = ConfigFormat("vLLM", list).paths
    assert paths(["m", "--config", "a.yaml"]) == ("a.yaml",)
    assert paths(["m", "--config=a.yaml"]) == paths(["m", "--config"]) == ()


def test_removing_a_flag_does_not_feed_the_model_to_a_list():
    edited = arguments("--api-key a b -sc {} model").without(flags.SPECULATIVE_CONFIG)
    assert edited.words == ("model", "--api-key", "a", "b")


def test_new_flags_go_before_a_double_dash():
    edited = arguments("--port 1 -- model").with_switch(flags.ENFORCE_EAGER, True)
    assert edited.words == ("--port", "1", "--enforce-eager", "--", "model")


@given(st.lists(st.text("-O.=+cs3_{}", max_size=6) | st.sampled_from(["-cc", "-sc.a", "--port"])))
def test_splitting_loses_nothing_and_never_fails(words):
    for version in (OLDEST, NEWEST):
        assert [word for option in split(words, version) for word in option.words] == words
        Arguments(tuple(words), {}, version).object(flags.COMPILATION_CONFIG)


@pytest.mark.parametrize(
    ("text", "version"),
    [
        ("0.17.1+rocm700", (0, 17, 1)),
        ("0.11.1rc2.dev5+g1", (0, 11, 1)),
        ("0.10.2", OLDEST),
        ("1.2", NEWEST),
        ("0.1.dev9000+gabc", NEWEST),
        ("dev", NEWEST),
    ],
)
def test_versions(text, version):
    assert KNOWN.nearest(text) == version


@pytest.mark.parametrize(
    ("line", "theirs"),
    [
        ("/opt/bin/vllm serve m", ("m",)),
        ("python3.12 -u -m vllm.entrypoints.openai.api_server --model m", ("--model", "m")),
        ("python -m vllm.entrypoints.cli.main serve m", ("m",)),
        ("numactl -N 0 uv run vllm serve m", ("m",)),
        ("vllm bench serve", None),
        ("docker run image vllm serve m", None),
        ("nice docker run image vllm serve m", None),
        ("env -C elsewhere vllm serve m", None),
        ("python wrapper.py vllm serve m", None),
        ("bash -c 'vllm serve m'", None),
        ("python -m sglang.launch_server", None),
    ],
)
def test_recognition(line, theirs):
    _, command = recognise(shlex.split(line), {})
    assert (command.arguments.words if isinstance(command, VllmCommand) else None) == theirs
    assert command.argv == tuple(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "url", "admin"),
    [
        ("vllm serve m", "http://127.0.0.1:8000", "0.0.0.0:9000"),
        ("vllm serve m --host :: --po=81 --ssl-certfile c", "https://[::1]:81", "[::]:1081"),
        ("vllm serve m --uds /s", "http://localhost", "127.0.0.1:9000"),
        ("sh -c 'cd /; vllm serve m --port 81'", "http://127.0.0.1:81", "127.0.0.1:1081"),
        ("python -m sglang.launch_server", "http://127.0.0.1:30000", "127.0.0.1:31000"),
    ],
)
def test_addresses(line, url, admin):
    adapter, command = recognise(shlex.split(line), {})
    target = adapter.target(command, {})
    assert (target.url, str(target.admin_address(None)), target.protocol) == (
        url,
        admin,
        WireProtocol.HTTP,
    )


def test_keys_and_secrets():
    adapter, command = recognise(
        shlex.split("vllm serve m --api-key old --api_key a b --hf-token=t"), {}
    )
    environ = {"VLLM_API_KEY": "e", "AWS_SECRET_ACCESS_KEY": "s", "TOKENIZERS_PARALLELISM": "true"}
    assert adapter.target(command, environ).api_key == "a"
    assert adapter.secrets(command, environ) == {"old", "a", "b", "t", "e", "s"}


@pytest.mark.parametrize(
    ("line", "rewritable"),
    [
        ("-dp 4", True),
        ("-dp 4 -dpl 2 -dpb ray", True),
        ("-dp 4 -dpl 2", False),
        ("--data-parallel-rank 0", False),
        ("--nnodes 2", False),
        ("--headless", False),
    ],
)
def test_one_node_of_many_is_not_rewritten(line, rewritable):
    assert (recognise(["vllm", "serve", *line.split()], {})[1].spans_nodes) is not rewritable


@pytest.mark.parametrize(
    ("key", "version"), [("async-scheduling", (0, 27, 1)), ("async_scheduling", NEWEST)]
)
def test_a_false_that_vllm_drops_is_dropped(key, version):
    assert arguments("", {key: False}, version).switch(flags.ASYNC_SCHEDULING) is None
