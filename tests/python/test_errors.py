"""The fields of errors."""

import copy
import pathlib
import pickle
import re
import socket

import pytest

import towline
from towline._errors import about
from towline.integrations._settings import pool_set_by

ROOT = pathlib.Path(__file__).parents[2]
CLASSES = [towline.Error, *(one for one in towline.Error.__subclasses__() if one.__module__ == "towline")]


def fields(error):
    return type(error), str(error), error.reason, error.peer, error.hint, error.detail


def raised_by(call):
    with pytest.raises(towline.Error) as raised:
        call()
    return raised.value


@pytest.mark.parametrize("kind", CLASSES)
def test_they_survive_pickling_and_copying(kind):
    error = kind("it broke", reason="token", peer="host:1", hint="mend it")
    assert fields(error) == (kind, "it broke; mend it", "token", "host:1", "mend it", "it broke")
    assert fields(pickle.loads(pickle.dumps(error))) == fields(copy.copy(error)) == fields(error)
    assert fields(kind("plain")) == (kind, "plain", "other", None, None, "plain")
    assert fields(about("the call", error))[1:5] == (
        "the call: it broke; mend it",
        "token",
        "host:1",
        "mend it",
    )


def test_every_class_is_tried():
    assert {towline.Timeout, towline.InvalidArgument, towline.Refused} <= set(CLASSES)


def test_an_error_of_the_core_has_them(make_node):
    source = make_node(token="secret")
    error = raised_by(lambda: make_node(token="a guess").get(source.address, "key"))
    assert (error.reason, error.hint) == ("token", "give both nodes the same token or TOWLINE_TOKEN")
    assert error.detail.endswith("the token is wrong")
    assert str(error) == f"{error.detail}; {error.hint}"
    assert fields(pickle.loads(pickle.dumps(error))) == fields(error)


def test_an_error_of_the_package_has_them(source):
    error = raised_by(lambda: source.put("key", b"x", group=""))
    assert (type(error), error.hint, error.peer) == (
        towline.InvalidArgument,
        "leave it out, or pass None",
        None,
    )


@pytest.mark.parametrize(
    "options",
    [{"listen": "host:port"}, {"pool": "lots"}, {"streams": 99}, {"encrypt": "perhaps"}, {"token_file": "/"}],
    ids=str,
)
def test_a_wrong_setting_has_its_reason(options):
    assert raised_by(lambda: towline.Node(**options)).reason == "bad_setting"


def test_each_obstacle_to_a_connection_has_its_reason():
    def reason_at(server):
        address = f"127.0.0.1:{server.getsockname()[1]}"
        return raised_by(lambda: towline._core.inspect(address, {"peer_timeout": "0.2"})).reason

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        assert reason_at(server) == "nobody_listens"
        server.listen()
        assert reason_at(server) == "no_answer"


def test_a_connector_names_its_own_setting_only_for_a_pool_that_does_not_fit(source):
    def start(**options):
        with pool_set_by("buffer_size"):
            towline.Node(**options)

    error = raised_by(lambda: start(pool="900TiB"))
    assert (error.reason, error.hint.split(",")[0]) == ("too_large", "lower buffer_size")
    assert "TOWLINE_POOL" not in str(error)
    assert "another port" in raised_by(lambda: start(pool=0, listen=source.address)).hint


def test_the_manual_lists_every_reason():
    enumeration = re.search(r"enum class Reason.*?};", (ROOT / "include/towline/error.h").read_text(), re.S)[
        0
    ]
    names = [
        re.sub(r"\B([A-Z])", r"_\1", name).lower() for name in re.findall(r"(?m)^  k(\w+),", enumeration)
    ]
    table = (ROOT / "docs/reference/errors.md").read_text().partition("| Reason |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"(?m)^\| `(\w+)`", table)) == sorted(names)
