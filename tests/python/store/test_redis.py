"""What only Redis and Valkey have: a format of Towline's own, expiry, passwords, TLS and two clients."""

import logging
import pathlib
import subprocess
import sys

import pytest
import torch

import towline
from store.entries import NAMESPACE, embedding, holds, log, put
from store.servers import HOST
from support import free_port, wait_until

pytestmark = pytest.mark.slow

# Released versions have stored such entries. Add to these; never change them.
KEY = "embedding@model:model@revision:main@encoder:encoder:default@dtype:torch.bfloat16@protocol:v3@id:a"
VERSION_1 = (pathlib.Path(__file__).parents[2] / "fixtures" / "redis-value-v1.bin").read_bytes()
TENSOR = torch.tensor([[1, -2]], dtype=torch.bfloat16)


@pytest.fixture
def kind():
    return "redis"


def test_version_1_is_written_and_read(server, store):
    server.plant(KEY, VERSION_1)
    assert holds(store, "a", TENSOR)
    server.client().delete(KEY)
    assert put(store, "a", TENSOR)
    assert server.client().get(KEY) == VERSION_1
    assert server.client().ttl(KEY) == -1


def test_any_changed_byte_is_a_miss_until_the_entry_is_published_again(server, store):
    client = server.client()
    for index, byte in enumerate(VERSION_1):
        client.set(KEY, VERSION_1[:index] + bytes([byte ^ 2]) + VERSION_1[index + 1 :])
        assert not holds(store, "a", TENSOR)
    client.set(NAMESPACE.key("moved"), VERSION_1)
    client.rpush(NAMESPACE.key("list"), "x")
    assert store.load({"moved": (1, 2), "list": (1, 2)}) == {}
    assert store.stats().items() >= {"errors": len(VERSION_1) + 2, "available": 1}.items()
    for identifier in ("a", "list"):
        assert put(store, identifier, TENSOR)
        assert holds(store, identifier, TENSOR)


def test_entries_expire_if_the_url_says_so(server, open_store):
    assert put(open_store(server.url() + "?ttl=2d"), "a", TENSOR)
    assert 86400 < server.client().ttl(KEY) <= 2 * 86400


@pytest.mark.parametrize("missing", ["redis", "valkey"])
def test_every_form_of_url_works_with_either_client(idle_server, open_store, tmp_path, monkeypatch, missing):
    key, certificate, path, tls = tmp_path / "key", tmp_path / "certificate", tmp_path / "s", free_port()
    request = f"req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:{HOST}"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    options = f"--requirepass p@ss/word --tls-port {tls} --tls-auth-clients no".split()
    idle_server.start(*options, "--unixsocket", path, "--tls-key-file", key, "--tls-cert-file", certificate)
    monkeypatch.setitem(sys.modules, missing, None)

    password = "p%40ss%2Fword"
    assert put(open_store(f"redis://:{password}@{HOST}:{idle_server.port}/3"), "a", embedding())
    for url in (
        f" VALKEY://default:{password}@{HOST}:{idle_server.port}?db=3 ",
        f"rediss://:{password}@{HOST}:{tls}/3?ssl_ca_certs={certificate}",
        f"valkeys://:{password}@{HOST}:{tls}/3?ssl_ca_certs={certificate}&ttl=60",
        f"unix://{path}?db=3&password={password}",
    ):
        assert holds(open_store(url), "a", embedding()), url


@pytest.mark.parametrize("url", ["redis://:s3%2Fcret@{}", "valkey://{}?password=s3%2Fcret"])
def test_a_password_is_not_logged_even_if_the_server_quotes_it(idle_server, open_store, caplog, url):
    idle_server.start("--rename-command", "AUTH", "", "--rename-command", "HELLO", "")
    with caplog.at_level(logging.DEBUG):
        open_store(url.format(f"{HOST}:{idle_server.port}"), wait=False)
        wait_until(lambda: log(caplog))
    assert "***" in caplog.text
    assert "cret" not in caplog.text


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("redis://:s3cret@", "lacks a host"),
        ("unix://", "lacks the path"),
        (f"redis://:s3cret@{HOST}:1/zero", "number of a database"),
        (f"redis://:s3cret@{HOST}:1?tll=5", "did you mean 'ttl'"),
        (f"redis://{HOST}:1?password=s3&cret", "does not take"),
        (f"redis://{HOST}:1?ttl=0", "ttl must be"),
        (f"redis://{HOST}:1?decode_responses=1", "does not take"),
        (f"valkey://:s3cret@{HOST}:1?db=x", "are wrong"),
        (f"redis://:s3cret@{HOST}:1?ssl_ca_certs=x", "are wrong"),
    ],
)
def test_a_wrong_url_fails_at_start(open_store, url, message):
    with pytest.raises(towline.InvalidArgument, match=message) as caught:
        open_store(url, wait=False)
    assert "cret" not in str(caught.value)
