"""Only an adapter knows an engine's flags."""

import ast
import re
from dataclasses import replace
from pathlib import Path

import pytest

import vllm_supervisor
from vllm_supervisor.core.command import Change
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import plain_diagnosis
from vllm_supervisor.model.target import Address, Target, WireProtocol

SOURCE = Path(vllm_supervisor.__file__).parent
VLLM_FLAGS = {each.name for each in vars(flags).values() if isinstance(each, flags.Flag)}
VLLM = recognise(["vllm", "serve", "m"], {})[1]
GENERIC = recognise(["./server"], {})[1]


def flags_in(package):
    trees = (ast.parse(path.read_text()) for path in (SOURCE / package).rglob("*.py"))
    constants = (n.value for tree in trees for n in ast.walk(tree) if isinstance(n, ast.Constant))
    return {name for text in constants for name in re.findall(r"--[\w-]+", str(text))}


@pytest.mark.parametrize(
    "package", ["model", "core", "proxy", "health", "report", "daemon", "checkpoint"]
)
def test_no_other_package_names_a_flag_of_vllm(package):
    assert flags_in(package) & VLLM_FLAGS == set()


def test_the_search_for_flags_finds_those_in_the_adapter():
    assert "--enforce-eager" in flags_in("engines/vllm") & VLLM_FLAGS


@pytest.mark.parametrize("kind", FaultKind)
def test_the_generic_adapter_never_advises_a_flag_of_vllm(kind):
    for_vllm = VLLM.advise(plain_diagnosis(kind, Phase.SERVING, "cause"))
    assert not re.search(r"--\w|VLLM_", " ".join(GENERIC.advise(for_vllm).advice))


def test_the_generic_adapter_never_explains_a_fault_by_a_flag_of_vllm():
    plain = plain_diagnosis(FaultKind.INVALID_CONFIG, Phase.STARTUP, "cause")
    assert GENERIC.advise(replace(plain, explanation="--max-model-len is too long.")) == plain


def test_the_generic_adapter_keeps_advice_that_fits_any_engine():
    advice = ("Pass --enforce-eager.", "Set VLLM_USE_V1=0.", "Start Docker with --shm-size 8g.")
    fault = replace(plain_diagnosis(FaultKind.ENVIRONMENT, Phase.STARTUP, "cause"), advice=advice)
    assert GENERIC.advise(fault).advice == advice[2:]


@pytest.mark.parametrize(
    ("change", "is_valid"),
    [
        (Change("eager"), True),
        (Change("fewer_sequences", 128), True),
        (Change("fresh_compile_cache", "/var/cache/fresh"), True),
        (Change("eager", 1), False),
        (Change("fewer_sequences"), False),
        (Change("fewer_sequences", "many"), False),
        (Change("fewer_sequences", 0), False),
        (Change("fresh_compile_cache", "a\0b"), False),
        (Change("a_step_of_a_later_release"), False),
    ],
)
def test_a_stored_change_is_accepted_only_if_it_can_be_applied(change, is_valid):
    assert VLLM.accepts(change) is is_valid
    assert not GENERIC.accepts(change)


def test_outside_its_adapter_and_the_lists_no_source_file_names_sglang():
    files = (path for path in SOURCE.rglob("*.*") if path.suffix in {".py", ".js", ".html"})
    naming = {str(f.relative_to(SOURCE)) for f in files if "sglang" in f.read_text().lower()}
    outside = {name for name in naming if not name.startswith("engines/sglang/")}
    assert outside == {"engines/registry.py", "engines/saved_logs.py"}


@pytest.mark.parametrize(("engine", "trusted"), [("vllm", "*"), ("sglang", "127.0.0.1")])
def test_the_engine_trusts_the_proxy_whatever_its_command_sets(engine, trusted):
    adapter, command = recognise(["env", "FORWARDED_ALLOW_IPS=10.0.0.9", engine, "serve", "m"], {})
    target = Target(WireProtocol.HTTP, Address("127.0.0.1", 1), uds="engine.sock")
    placed = adapter.proxy.at_target(command, target)
    assert adapter.proxy.trusted_proxies(command, {}) == "10.0.0.9"
    assert placed.variables == {"FORWARDED_ALLOW_IPS": trusted}
    assert placed.program == ("env", engine, "serve")
