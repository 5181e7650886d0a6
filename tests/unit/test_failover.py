"""Which replica can stand in, and which requests may go there."""

import pytest

from vllm_supervisor.model import values
from vllm_supervisor.proxy.core.failover import Failover, Model, difference
from vllm_supervisor.proxy.core.requests import PendingRequest, Replica, RequestInfo
from vllm_supervisor.settings.loader import load

OURS = {"m": Model("org/m", 8192), "alias": Model("org/m", 8192), "lora": Model("/loras/a")}


def request(fingerprint, **fields):
    return PendingRequest(RequestInfo(fingerprint), has_key=True, **fields)


def failover(replicas, *suspects):
    made = Failover()
    made.ready = tuple(map(Replica, replicas))
    made.begin_outage(map(request, suspects))
    return made


@pytest.mark.parametrize(
    ("theirs", "problem"),
    [
        (OURS | {"more": Model("/loras/b")}, None),
        ({"m": Model(), "alias": Model()}, None),
        ({"m": OURS["m"]}, "it does not serve alias"),
        (OURS | {"m": Model("org/other")}, "its m is org/other, and ours is org/m"),
        (OURS | {"lora": Model("/loras/b")}, "its lora is /loras/b, and ours is /loras/a"),
        (OURS | {"m": Model("org/m", 4096)}, "its context length is 4096, and ours is 8192"),
    ],
)
def test_a_replica_must_serve_the_same_model(theirs, problem):
    assert difference(OURS, theirs) == problem


def test_suspects_share_one_replica_and_stay_once_it_has_failed():
    made = failover("abcd", "p", "q")
    (chosen,) = {made.choose(request(name)) for name in "pqpq"}
    made.note_failure(request("p", replica=chosen), was_taken=True)
    assert made.choose(request("q")) is None
    made.ready = tuple(map(Replica, "abcd"))
    assert made.choose(request("p")) is None


def test_a_suspect_leaves_in_one_outage_only_until_it_is_answered():
    made = failover("ab", "p")
    assert made.choose(request("p"))
    made.begin_outage([request("p")])
    made.clear_newest_suspects()
    assert made.choose(request("p")) is None
    made.note_answer(request("p"))
    assert made.choose(request("p"))


def test_the_last_replica_gets_a_suspect_only_after_a_hardware_fault():
    made = failover("a", "p")
    assert (made.choose(request("p")), made.choose(request("new"))) == (None, Replica("a"))
    made.clear_newest_suspects()
    assert made.choose(request("p")) == Replica("a")


def test_another_release_gets_no_stream_in_the_middle_of_its_answer():
    made = Failover()
    made.ready = (Replica("a", can_resume=False),)
    assert made.choose(request("p", has_shown=True)) is None
    assert made.choose(request("p"))


def test_new_requests_are_spread_but_copies_of_one_stay_together():
    made = failover("abc")
    assert len({made.choose(request(str(number))) for number in range(30)}) == 3
    assert len({made.choose(request("p")) for _ in range(30)}) == 1


@pytest.mark.parametrize("text", ["A=2,3 B='x y'", "A=2,3,B='x y'", " A=2,3, B=x\\ y "])
def test_variables_are_read_as_people_write_them(text):
    assert values.variables(text) == (("A", "2,3"), ("B", "x y"))


@pytest.mark.parametrize("variables", ["{A: '2,3', B: 1}", "['A=2,3', B=1]", "A=2,3 B=1"])
def test_the_file_takes_lists_and_mappings(tmp_path, variables):
    path = tmp_path / "config.yaml"
    path.write_text(f"standby: off\nstandby-env: {variables}\nfailover: [http://a:1, http://b:1]")
    settings = load({"config": str(path)}).settings
    assert settings.standby_env == (("A", "2,3"), ("B", "1"))
    assert settings.failover == ("http://a:1", "http://b:1")
