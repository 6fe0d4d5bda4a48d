"""How nodes find each other, and which path they choose."""

import json

import pytest

import towline
from support import MIB, in_namespace, pattern, run_script, same

DATA = pattern(MIB)


def peer_after_a_read(source, reader, address=None):
    source.put("key", DATA, copy=False)
    assert same(reader.get(address or source.address, "key"), DATA)
    (peer,) = reader.stats()["peers"].values()
    return peer


@pytest.mark.parametrize(
    ("source_options", "reader_options", "transport", "route", "reason"),
    [
        ({}, {}, "shm", "attach", "read by cross-memory attach"),
        ({"isolate": True}, {}, "shm", "ring", "the peer has isolate=True"),
        ({}, {"isolate": True}, "shm", "ring", "this node has isolate=True"),
        ({"transport": "shm"}, {}, "shm", "attach", "same host"),
        ({"transport": "tcp"}, {}, "tcp", "stream", "the peer has transport=tcp"),
        ({}, {"transport": "tcp"}, "tcp", "stream", "this node has transport=tcp"),
    ],
)
def test_stats_say_which_path_and_why(make_node, source_options, reader_options, transport, route, reason):
    reader = make_node(**reader_options)
    peer = peer_after_a_read(make_node(**source_options), reader)
    assert (peer["transport"], reader.stats()["bytes_by_route"]) == (transport, {route: MIB})
    assert reason in peer["reason"]


@pytest.mark.parametrize(("theirs", "ours"), [("tcp", "shm"), ("shm", "tcp")])
def test_a_named_transport_never_falls_back(make_node, theirs, ours):
    with pytest.raises(towline.Unavailable, match=r"has transport=shm, but .* has transport=tcp"):
        make_node(transport=ours).get(make_node(transport=theirs).address, "key", timeout=3600)


@pytest.mark.parametrize("after_first_contact", [False, True])
def test_the_ring_takes_over_where_attach_is_forbidden(source, spawn, after_first_contact):
    reader = spawn()
    source.put("lent", DATA, copy=False)
    source.put("copied", DATA, readers=2)
    if after_first_contact:
        reader.read(source.address, "copied")
    reader.forbid_attach()
    assert same(reader.read(source.address, "lent"), DATA)
    assert same(reader.read(source.address, "copied"), DATA)
    stats = reader.stats()
    assert stats["bytes_by_route"] == {"ring": MIB, "mapped": MIB * (1 + after_first_contact)}
    assert "cross-memory attach is forbidden" in stats["peers"][source.address]["reason"]


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("form", ["localhost:{port}", " TCP://LocalHost:{port} ", "127.0.0.1:{port}/"])
def test_address_forms(source, reader, form):
    assert peer_after_a_read(source, reader, form.format(port=source.address.split(":")[1]))


def test_addresses_as_pairs(make_node, reader):
    source = make_node(listen=("localhost", 0))
    host, port = source.address.split(":")
    assert host == "localhost"
    assert peer_after_a_read(source, reader, (host, int(port)))


def test_advertise_is_apart_from_listen(make_node):
    assert make_node(advertise="Gateway.test:9000").address == "gateway.test:9000"
    host, port = make_node(advertise="fd00::5").address.rsplit(":", 1)
    assert host == "[fd00::5]"
    assert int(port) > 0


def test_ipv6_and_every_interface(path):
    script = """
        import json, sys, towline
        options = json.loads(sys.argv[1]) | {"pool": "4MiB", "token": "secret"}
        cases = {"[::1]:7001": "", "0.0.0.0:7002": "", "[::]:7003": "127.0.0.1:7003", "[::]:7004": "::1:7004"}
        for listen, dial in cases.items():
            source, reader = towline.Node(listen=listen, **options), towline.Node(**options)
            source.put("key", b"x" * 2**20)
            assert bytes(reader.get(dial or source.address, "key")) == b"x" * 2**20
            print(source.address)
    """
    network = (
        "ip link add near type veth peer name far && ip addr add 10.9.8.7/24 dev near && ip link set near up"
    )
    printed = run_script(script, json.dumps(path.options), prefix=in_namespace(network))
    assert printed.split() == ["[::1]:7001", "10.9.8.7:7002", "10.9.8.7:7003", "10.9.8.7:7004"]


def test_the_default_route_chooses_between_two_networks():
    network = (
        "ip link add one type veth peer name two"
        " && ip addr add 10.1.0.2/24 dev one && ip addr add 10.2.0.2/24 dev two"
        " && ip link set one up && ip link set two up && ip route add default via 10.{}.0.1"
    )
    script = "import towline; print(towline.Node(listen=':7000', allow_anonymous=True, pool=0).address)"
    for chosen in (1, 2):
        assert run_script(script, prefix=in_namespace(network.format(chosen))) == f"10.{chosen}.0.2:7000"


@pytest.mark.parametrize("shared_folder", [False, True])
def test_pods_on_one_host(tmp_path_factory, shared_folder):
    """The reader has its own network and PID namespaces, and reaches the source over a veth pair."""
    read = """if True:
        import towline
        reader = towline.Node(pool="4MiB", token="secret")
        assert bytes(reader.get("10.9.0.1:7000", "key")) == b"x" * 2**20
        print(*reader.stats()["bytes_by_route"], reader.stats()["peers"]["10.9.0.1:7000"]["reason"])
    """
    serve = """
        import os, subprocess, sys, towline
        os.environ["TOWLINE_SOCKET_DIR"] = sys.argv[2]
        source = towline.Node(listen="0.0.0.0:7000", pool=0, token="secret")
        source.put("key", b"x" * 2**20, copy=False)
        wire_up = 'echo; read go; ip addr add 10.9.0.2/24 dev far; ip link set far up'
        wire_up += '; ip link set lo up; "$@"'
        command = ["unshare", "--net", "--pid", "--fork", "sh", "-c", wire_up, "sh"]
        command += [sys.executable, "-c", sys.argv[1]]
        pod = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        pod.stdout.readline()
        link = f"ip link add near type veth peer name far netns {pod.pid}"
        link += " && ip addr add 10.9.0.1/24 dev near && ip link set near up"
        subprocess.run(link, shell=True, check=True)
        print(pod.communicate("\\n")[0])
    """
    folder = tmp_path_factory.mktemp("sockets")
    route, reason = run_script(
        serve, read, str(folder) if shared_folder else "", prefix=in_namespace()
    ).split(" ", 1)
    assert route == ("ring" if shared_folder else "stream")
    assert ("another PID namespace" if shared_folder else "no shared socket_dir") in reason
    assert not list(folder.iterdir())
