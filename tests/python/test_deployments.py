"""The situations of docs/operations/deployment.md. Each works, or says what to change."""

import os
import pathlib
import re
import time

import pytest

import towline
from stage import OPTIONS, SIZE, gets, pushes, reason, routes, start, writes
from support import MIB, PATIENCE, pattern, run_script, same, wait_until, with_helpers


@pytest.fixture
def near(site):
    return site.host(lan="10.0.0.1/24")


@pytest.fixture
def far(site):
    return site.host(lan="10.0.0.2/24")


class TestPodsOnOneHost:
    def test_without_a_shared_folder_they_use_tcp_and_say_why(self, near, far):
        caller, peer = start(near, pod=True), start(far, pod=True, listen=":7000")
        assert gets(caller, peer)
        assert pushes(caller, peer)
        assert writes(caller, peer, "10.0.0.2")
        assert routes(caller) == routes(peer) == peer.engine_stats()["bytes_by_route"] == {"stream": SIZE}
        assert "no shared socket_dir" in reason(caller)

    def test_with_one_they_share_memory(self, near, far, tmp_path_factory):
        shared = {"socket_dir": tmp_path_factory.mktemp("sockets")}
        caller, peer = start(near, pod=True, **shared), start(far, pod=True, listen=":7000", **shared)
        for copy in (False, True):
            assert gets(caller, peer, copy=copy)
            assert pushes(caller, peer, copy=copy)
        assert routes(caller) == routes(peer) == {"ring": SIZE, "mapped": SIZE}
        assert "another PID namespace" in reason(caller)
        sockets = set(shared["socket_dir"].iterdir())
        assert writes(caller, peer, "10.0.0.2", both=shared)
        assert peer.engine_stats()["bytes_by_route"] == {"ring": SIZE}
        caller.close(0)
        peer.close(0)
        assert len(sockets) == 2
        assert not sockets & set(shared["socket_dir"].iterdir())

    def test_containers_of_one_pod_need_no_folder(self, near):
        caller, peer = start(near, pod=True), start(near, pod=True)
        assert gets(caller, peer, copy=True)
        assert pushes(caller, peer)
        assert (routes(caller), routes(peer)) == ({"mapped": SIZE}, {"ring": SIZE})

    def test_a_folder_that_is_not_mounted_is_named(self, near):
        with pytest.raises(towline.Unavailable, match=r'socket_dir "/run/absent": No such file'):
            start(near, socket_dir="/run/absent")

    def test_a_peer_that_listens_on_loopback_is_suspected_of_it(self, near, far):
        caller, peer = start(near), start(far, listen=7000)
        with pytest.raises(towline.Timeout, match="check its listen, which is loopback by default"):
            gets(caller, peer, "10.0.0.2:7000", timeout=0)


@pytest.mark.parametrize("hangs_up", [True, False])
def test_whoever_takes_the_name_of_a_distant_peers_socket_keeps_nobody_from_it(near, far, hangs_up):
    caller, peer = start(near, peer_timeout=2), start(far, listen=":7000", peer_timeout=2)
    caller.squat(peer.stats()["incarnation"], hangs_up)
    assert gets(caller, peer)
    assert routes(caller) == {"stream": SIZE}


class TestAttachForbidden:
    @pytest.mark.parametrize("after_first_contact", [False, True])
    def test_the_ring_takes_over(self, near, after_first_contact):
        caller, peer = start(near), start(near)
        if after_first_contact:
            assert gets(caller, peer, copy=True)
            assert pushes(caller, peer, copy=True)
        caller.forbid_attach()
        peer.forbid_attach()
        for copy in (False, True):
            assert gets(caller, peer, copy=copy)
            assert pushes(caller, peer, copy=copy)
        assert routes(caller) == routes(peer) == {"ring": SIZE, "mapped": SIZE * (1 + after_first_contact)}
        assert "cross-memory attach is forbidden" in reason(caller)
        assert writes(caller, peer, "127.0.0.1")
        assert peer.engine_stats()["bytes_by_route"] == {"ring": SIZE}


def test_a_pool_larger_than_dev_shm_is_shared(near):
    small = {"setup": "mount -t tmpfs -o size=64m tmpfs /dev/shm", "pool": "128MiB", "prefault": True}
    caller, peer = start(near, pod=True, **small), start(near, pod=True, **small)
    peer.offer("large", 96 * MIB)
    caller.start(peer.address, "large")
    assert caller.holds("large", 96 * MIB, 0)
    assert routes(caller) == {"mapped": 96 * MIB}


@pytest.fixture
def make_cgroup():
    """Makes cgroups of version 1 beneath this process's own. Name it before the hosts, to outlive them."""
    made = []

    def make(controller, **limits):
        lines = (line.split(":", 2) for line in pathlib.Path("/proc/self/cgroup").read_text().splitlines())
        own = next((path for _, names, path in lines if controller in names.split(",")), None)
        folder = pathlib.Path(f"/sys/fs/cgroup/{controller}{own}/towline-test-{os.getpid()}")
        try:
            if own is None:
                raise OSError("it has no hierarchy of version 1")
            # As in Kubernetes, the limit may be that of an ancestor.
            for level in (folder, folder / "container"):
                level.mkdir()
                made.append(level)
        except OSError as error:
            pytest.skip(f"cannot make a cgroup for {controller}: {error}")
        for name, limit in limits.items():
            (folder / f"{controller}.{name}").write_text(str(limit))
        return folder

    yield make
    for folder in reversed(made):
        wait_until(lambda folder=folder: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


def joining(cgroup):
    return f"echo $PPID >{cgroup}/container/cgroup.procs"


def version_2(member_of, mounted_at, files):
    """A script that shows its process a hierarchy of version 2 in the place of the real one."""
    files = {
        "/proc/self/cgroup": f"0::{member_of}",
        "/proc/self/mountinfo": f"31 24 0:27 {mounted_at} /proc/cgroups rw shared:9 - cgroup2 cgroup2 rw",
        **{f"/proc/cgroups/{name}": text for name, text in files.items()},
    }
    steps = [f"mkdir -p {os.path.dirname(path)}; printf '{text}\\n' >{path}" for path, text in files.items()]
    return "\n".join(["mount -t tmpfs tmpfs /proc", *steps])


class TestALimitOnMemory:
    def test_a_pool_beyond_it_is_refused_and_one_within_it_works(self, make_cgroup, near):
        cgroup = make_cgroup("memory", limit_in_bytes=256 * MIB)
        limited = {"setup": joining(cgroup), "prefault": True}
        cure = rf"lower pool \(TOWLINE_POOL\), or raise the memory limit of 256.* in {cgroup}/memory"
        with pytest.raises(towline.Unavailable, match=cure):
            start(near, pool="1GiB", **limited)
        caller, peer = start(near, pool="64MiB", **limited), start(near)
        assert gets(caller, peer)
        assert pushes(caller, peer, copy=True)

    def test_a_pool_is_not_prefaulted_into_memory_that_has_gone_since_the_start(self, make_cgroup):
        cgroup = make_cgroup("memory", limit_in_bytes=256 * MIB)
        script = f"""
            import logging, os, numpy, towline
            from support import wait_until
            open("{cgroup}/container/cgroup.procs", "w").write(str(os.getpid()))
            node, lines = towline.Node(pool="160MiB"), []
            logging.getLogger("towline").addFilter(lambda record: lines.append(record.getMessage()))
            weights = numpy.ones(160 << 20, numpy.uint8)
            node.keep("content", b"data")
            wait_until(lambda: lines)
            print(*lines)
        """
        assert re.match("The pool cannot take all its memory.*lower pool", run_script(with_helpers(script)))

    def test_memory_in_use_counts_and_cached_files_do_not(self, make_cgroup, near, tmp_path):
        cgroup = make_cgroup("memory", limit_in_bytes=256 * MIB)
        # Reading a hole fills the cache without a write to the disk.
        cache = f"truncate -s 200M {tmp_path}/weights; cat {tmp_path}/weights >/dev/null"
        stage = start(near, setup=f"{joining(cgroup)}; sh -c '{joining(cgroup)}; {cache}'", pool=0)
        stage.make_node(pool="100MiB")
        stage.take_memory(64 * MIB)
        with pytest.raises(towline.Unavailable, match="may use only"):
            stage.make_node(pool="100MiB")
        stage.make_node(pool=0)

    @pytest.mark.parametrize(
        ("member_of", "mounted_at", "limited", "limit"),
        [
            ("/", "/", "", "memory.max"),
            ("/pod/container", "/", "pod/", "memory.max"),
            ("/pod/container", "/", "pod/container/", "memory.high"),
            ("/pod/container", "/pod", "container/", "memory.max"),
        ],
    )
    def test_version_2(self, near, member_of, mounted_at, limited, limit):
        stat = "\n".join(f"{name} {100 * MIB}" for name in ("inactive_anon", "active_anon", "inactive_file"))
        files = {"memory.max": "max", f"{limited}{limit}": 400 * MIB, f"{limited}memory.stat": stat}
        stage = start(near, setup=version_2(member_of, mounted_at, files), pool="160MiB")
        with pytest.raises(towline.Unavailable, match=f"limit of 400.* in /proc/cgroups/{limited}{limit}"):
            stage.make_node(pool="200MiB")


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="one core is below any quota")
@pytest.mark.parametrize("version", [1, 2])
def test_streams_follow_a_quota_of_cores(make_cgroup, near, version):
    if version == 1:
        setup = joining(make_cgroup("cpu", cfs_period_us=100000, cfs_quota_us=100000))
    else:
        setup = version_2("/pod/box", "/", {"pod/cpu.max": "50000 100000", "pod/box/cpu.max": "max 100000"})
    caller, peer = start(near, setup=setup, transport="tcp", streams=None), start(near)
    assert gets(caller, peer)
    assert len(near.run(f"ss -Htn state established dst {peer.address}").splitlines()) == 1 + 1


class TestBehindNat:
    """`inner` reaches `far` through a router that hides it, and maps some of its own ports to it."""

    @pytest.fixture
    def inner(self, site):
        router, inner = site.host(lan="10.0.0.9/24", home="192.168.0.1/24"), site.host(home="192.168.0.2/24")
        inner.run("ip route add default via 192.168.0.1")
        router.run("""
            echo 1 >/proc/sys/net/ipv4/ip_forward
            nft 'table ip nat {
                chain out { type nat hook postrouting priority 100; oifname lan masquerade; }
                chain in {
                    type nat hook prerouting priority -100
                    iifname lan tcp dport 9000 dnat to 192.168.0.2:7000
                    iifname lan tcp dport 9001 dnat to 192.168.0.2:7001
                    iifname lan tcp dport 9002 drop
                    iifname lan tcp dport 9003 numgen inc mod 2 == 0 dnat to 192.168.0.2:7000
                    iifname lan tcp dport 9003 dnat to 192.168.0.2:7001
                }
            }'
        """)
        return inner

    def test_a_caller_needs_no_mapping(self, inner, far):
        caller, peer = start(inner), start(far, listen=":7000")
        assert gets(caller, peer)
        assert pushes(caller, peer)
        assert writes(caller, peer, "10.0.0.2")

    def test_one_mapped_port_is_enough(self, inner, far):
        caller, peer = start(far), start(inner, listen=":7000", advertise="10.0.0.9:9000")
        assert peer.address == "10.0.0.9:9000"
        assert gets(caller, peer)
        assert pushes(caller, peer)
        assert writes(caller, peer, "10.0.0.9", listen=":7001", advertise=9001)

    def test_streams_that_a_load_balancer_sends_astray_are_done_without(self, inner, far):
        caller, peer, _ = start(far), start(inner, listen=":7000"), start(inner, listen=":7001")
        assert gets(caller, peer, "10.0.0.9:9003")
        wait_until(lambda: "a load balancer shares its address" in reason(caller))

    def test_without_advertise_the_errors_ask_for_it(self, inner, far):
        caller, peer = start(far, peer_timeout=1), start(inner, listen=":7000")
        with pytest.raises(towline.Timeout, match=r"192.168.0.2:7000.*unreachable.*set its advertise"):
            gets(caller, peer, timeout=0)
        with pytest.raises(towline.Timeout, match=r"does not answer.*open its port"):
            pushes(caller, peer, "10.0.0.9:9002", timeout=0)
        with pytest.raises(towline.Unavailable, match=r"no interface has that address.*give it as advertise"):
            peer.make_node(listen="10.0.0.9:9000", **OPTIONS)


class TestIpv6Only:
    @pytest.fixture
    def near(self, site):
        return site.host(lan="fd00::1/64")

    @pytest.fixture
    def far(self, site):
        return site.host(lan="fd00::2/64")

    @pytest.mark.parametrize("listen", [":7000", "auto:7000", "[::]:7000"])
    def test_every_interface_includes_it(self, near, far, listen):
        caller, peer = start(near), start(far, listen=listen)
        assert peer.address == "[fd00::2]:7000"
        assert gets(caller, peer)
        assert pushes(caller, peer)

    def test_the_drop_in(self, near, far):
        assert writes(start(near), start(far), "fd00::2")

    def test_listening_on_ipv4_there_is_warned_of(self, far):
        stage = start(far, listen="0.0.0.0:7000")
        wait_until(stage.log)
        assert 'address is fd00::2; set listen to ":7000"' in stage.log()

    def test_a_link_local_way_out_is_not_advertised(self, site, far):
        site.plug(far, "out", "169.254.172.2/22")
        far.run("ip route add default via 169.254.172.1")
        assert start(far, listen=":7000").address == "[fd00::2]:7000"

    def test_an_advertised_address_is_listened_for(self, site, near):
        both = site.host(four="10.0.0.2/24", lan="fd00::2/64")
        assert gets(start(near), start(both, listen=":7000", advertise="fd00::2"))


class TestTwoNetworks:
    @pytest.mark.parametrize(
        ("one", "two", "routes", "chosen"),
        [
            ("10.1.0.2/24", "10.2.0.2/24", ["default via 10.1.0.1"], "10.1.0.2"),
            (
                "10.1.0.2/24",
                "10.2.0.2/24",
                ["default via 10.1.0.1 metric 9", "default via 10.2.0.1"],
                "10.2.0.2",
            ),
            ("10.1.0.2/24", "10.2.0.2/24", ["0.0.0.0/1 via 10.1.0.1", "default via 10.2.0.1"], "10.2.0.2"),
            (
                "fd01::2/64",
                "fd02::2/64",
                ["default via fd01::1 metric 9999", "default via fd02::1"],
                "[fd02::2]",
            ),
            ("10.1.0.2/24", "fd02::2/64", ["default via fd02::1"], "[fd02::2]"),
            ("fd01::2/64", "10.2.0.2/24", ["default via fd01::1", "default via 10.2.0.1"], "10.2.0.2"),
        ],
    )
    def test_the_default_route_chooses_the_address(self, site, one, two, routes, chosen):
        host = site.host(one=one, two=two)
        host.run("\n".join(f"ip route add {route}" for route in routes))
        assert start(host, listen=":7000").address == f"{chosen}:7000"

    def test_peers_on_both_reach_one_node(self, site, near):
        host = site.host(lan="10.0.0.2/24", fast="10.2.0.2/24")
        host.run("ip route add default via 10.0.0.9")
        peer, slow, fast = start(host, listen=":7000"), start(near), start(site.host(fast="10.2.0.1/24"))
        with pytest.raises(towline.Timeout, match=r"on several networks.*set its advertise"):
            gets(fast, peer, timeout=0)
        for caller, address in [(slow, peer.address), (fast, "10.2.0.2:7000")]:
            assert gets(caller, peer, address)
            assert pushes(caller, peer, address)
        assert writes(fast, peer, "10.2.0.2")


class TestFewPorts:
    @staticmethod
    def leave_ports(host, count):
        host.run(f"""
            echo 40000 40007 >/proc/sys/net/ipv4/ip_local_port_range
            echo {40000 + count}-40007 >/proc/sys/net/ipv4/ip_local_reserved_ports
        """)

    @pytest.mark.parametrize("moves", [gets, pushes])
    def test_two_are_enough_to_call_from(self, near, far, moves):
        self.leave_ports(near, 2)
        caller, peer = start(near, listen=7000), start(far, listen=":7000")
        assert moves(caller, peer)
        wait_until(lambda: "widen net.ipv4.ip_local_port_range" in caller.log())
        assert "fewer streams" in reason(caller)
        assert moves(caller, peer)

    @pytest.mark.parametrize("moves", [gets, pushes])
    @pytest.mark.parametrize(("count", "error"), [(0, towline.Timeout), (1, towline.Unavailable)])
    def test_with_fewer_the_error_names_the_setting(self, near, far, moves, count, error):
        self.leave_ports(near, count)
        caller, peer = start(near, listen=7000), start(far, listen=":7000")
        with pytest.raises(error, match=r"widen net\.ipv4\.ip_local_port_range"):
            moves(caller, peer, timeout=0)

    def test_none_to_listen_on(self, near):
        self.leave_ports(near, 0)
        stage = start(near, listen="127.0.0.1:7000-7001")
        start(near, listen="127.0.0.1:7000-7001")
        with pytest.raises(towline.Unavailable, match=r"7000-7001: Address already in use.*a wider range"):
            stage.make_node(listen="127.0.0.1:7000-7001", pool=0)
        with pytest.raises(towline.Unavailable, match=r"widen net\.ipv4\.ip_local_port_range or name a port"):
            stage.make_node(pool=0)
        with pytest.raises(AssertionError):
            stage.start_engine("127.0.0.1", MC_MIN_RPC_PORT=7000, MC_MAX_RPC_PORT=7001)
        assert "MC_MIN_RPC_PORT and MC_MAX_RPC_PORT set the range" in stage.log()

    def test_a_port_that_a_connection_was_given_can_still_be_listened_on(self, near, far):
        self.leave_ports(near, 1)
        caller, peer = start(near, listen=7000), start(far, listen=":7000")
        caller.push(peer.address, "small", 8)
        caller.result("small")
        assert near.run("ss -Htn 'sport = :40000'")
        assert gets(peer, start(near, listen=":40000"))


class TestManyCallersAtOnce:
    def test_the_backlog_is_the_most_that_the_host_allows(self, near):
        near.run("echo 8192 >/proc/sys/net/core/somaxconn")
        start(near)
        backlogs = near.run("ss -Hlt | awk '{print $3}'; ss -Hlx | awk '{print $4}'")
        assert backlogs.split() == ["8192", "8192"]

    def test_a_neighbour_waits_for_room_in_it(self, near):
        near.run("echo 1 >/proc/sys/net/core/somaxconn")
        caller, peer = start(near, isolate=True, streams=8), start(near)
        caller.start(peer.address, "got")
        wait_until(lambda: peer.stats()["waiting_readers"])
        caller.freeze()
        peer.offer("got", SIZE)
        wait_until(lambda: peer.stats()["leases"])
        peer.freeze()
        caller.thaw()
        wait_until(lambda: near.run("ss -Hlx | awk '$3 > $4'"))
        time.sleep(0.1)  # For the other streams to find it full.
        peer.thaw()
        assert caller.holds("got", SIZE, 0)
        assert "fewer streams" not in reason(caller)
        wait_until(lambda: near.run("ss -Hx state established").count("@towline-") == 1 + 8)


class TestANameThatIsLoopbackOnItsOwnHost:
    @staticmethod
    def knowing(tmp_path, address):
        (names := tmp_path / address).write_text(f"127.0.0.1 localhost\n{address} prefill-0\n")
        return f"mount --bind {names} /etc/hosts"

    def test_peers_reach_it(self, near, far, tmp_path):
        peer = start(far, listen="prefill-0:7000", setup=self.knowing(tmp_path, "127.0.1.1"))
        assert peer.address == "prefill-0:7000"
        assert gets(start(near, setup=self.knowing(tmp_path, "10.0.0.2")), peer)
        assert gets(start(far, setup=self.knowing(tmp_path, "127.0.1.1")), peer)

    @pytest.mark.parametrize("listen", ["LocalHost:7000", "127.0.1.1:7000"])
    def test_loopback_that_is_meant_stays_loopback(self, near, far, listen):
        with pytest.raises(towline.Timeout, match="nobody listens"):
            gets(start(near), start(far, listen=listen), "10.0.0.2:7000", timeout=0)


class TestFewDescriptors:
    CURE = "raise the limit of 256 open files (ulimit -n)"

    def test_the_soft_limit_is_raised_to_the_hard_one(self):
        code = """
            import resource, towline
            resource.setrlimit(resource.RLIMIT_NOFILE, (64, 1000))
            nodes = [towline.Node(pool=0) for _ in range(30)]
            print(*resource.getrlimit(resource.RLIMIT_NOFILE))
        """
        assert run_script(code) == "1000 1000"

    @pytest.mark.parametrize(
        "options", [{"transport": "tcp"}, {}, {"isolate": True}], ids=["tcp", "shm", "ring"]
    )
    @pytest.mark.parametrize("short", ["caller", "peer"])
    @pytest.mark.parametrize("moves", [gets, pushes])
    def test_any_number_works_or_names_the_limit(self, near, moves, short, options):
        """Each number runs out at another step. The node must also be whole again afterwards."""
        worked = []
        stages = {"caller": start(near, **options), "peer": start(near, **options)}
        for count in range(10):
            stages[short].leave_descriptors(count)
            try:
                assert moves(*stages.values(), timeout=0)
                worked.append(count)
            except (towline.Timeout, towline.Unavailable) as error:
                assert self.CURE in str(error), count  # noqa: PT017 - success is as good.
            stages[short].free_descriptors()
            assert moves(*stages.values())
            for stage in stages.values():
                stage.address = stage.restart()
        assert 0 not in worked
        assert worked

    @pytest.mark.parametrize("short", ["caller", "peer"])
    @pytest.mark.parametrize("moves", [gets, pushes])
    def test_one_stream_is_enough(self, near, moves, short):
        stages = {name: start(near, transport="tcp") for name in ("caller", "peer")}
        stages["caller"].push(stages["peer"].address, "small", 8)
        stages["caller"].result("small")
        stages[short].leave_descriptors(1)
        assert moves(*stages.values())
        wait_until(lambda: self.CURE in stages["caller"].log())

    def test_a_node_that_turns_peers_away_logs_it(self, near):
        caller, peer = start(near), start(near)
        caller.start_engine("127.0.0.1")
        port, region = peer.start_engine("127.0.0.1")
        peer.leave_descriptors(0)
        assert caller.write(f"127.0.0.1:{port}", region) == -1
        assert f"at the peer, cannot accept a connection: Too many open files; {self.CURE}" in caller.log()
        wait_until(lambda: "turns peers away" in peer.log() and self.CURE in peer.log())

    def test_shared_memory_that_is_dropped_on_its_way_is_not_blamed_on_the_peer(self, near):
        caller, peer = start(near), start(near)
        caller.leave_descriptors(3)
        peer.offer("small", 8)
        assert same(caller.read(peer.address, "small"), pattern(8))
        assert f"shared memory did not arrive: Too many open files; {self.CURE}" in reason(caller)

    def test_none_to_start_with(self, near):
        stage = start(near)
        stage.leave_descriptors(3)
        with pytest.raises(towline.Unavailable, match="ulimit -n"):
            stage.make_node(pool=0)


@pytest.mark.parametrize("short", ["caller", "peer"])
@pytest.mark.parametrize("moves", [gets, pushes])
def test_few_threads(make_cgroup, near, moves, short):
    cgroup = make_cgroup("pids")
    stages = {
        name: start(near, transport="tcp", setup=joining(cgroup) * (name == short))
        for name in ("caller", "peer")
    }

    def leave_threads(count):
        (cgroup / "pids.max").write_text(str(len(stages[short].threads()) + count))

    def connect(key):
        stages["caller"].push(stages["peer"].address, key, 8, copy=False)
        stages["caller"].result(key)

    connect("first")
    leave_threads(0)
    with pytest.raises(towline.Unavailable, match=r"cannot start a thread.*pids\.max"):
        moves(*stages.values())
    (cgroup / "pids.max").write_text("max")
    connect("second")
    leave_threads(1)
    assert moves(*stages.values())


class TestAPeerThatStartsLate:
    def test_calls_wait_for_its_name_its_host_and_its_process(self, site, near, tmp_path):
        names, order = tmp_path / "hosts", tmp_path / "nsswitch.conf"
        names.write_text("")
        order.write_text("hosts: files\n")
        caller = start(
            near, setup=f"mount --bind {names} /etc/hosts; mount --bind {order} /etc/nsswitch.conf"
        )
        caller.start("decode.test:7000", "got", timeout=PATIENCE)
        caller.push("decode.test:7000", "pushed", SIZE, timeout=PATIENCE)
        with pytest.raises(towline.Timeout, match=r'cannot resolve "decode\.test"'):
            caller.read("decode.test:7000", "other", timeout=0)

        names.write_text("10.0.0.2 decode.test\n")
        time.sleep(0.3)  # Longer than the pause between two dials.
        far = site.host(lan="10.0.0.2/24")
        with pytest.raises(towline.Timeout, match="nobody listens"):
            caller.read("decode.test:7000", "other", timeout=0)

        peer = start(far, listen=":7000")
        peer.offer("got", SIZE)
        assert caller.holds("got", SIZE, 0)
        assert peer.has_taken("pushed")

    def test_the_drop_in_fails_at_once_and_works_later(self, near, far):
        caller, peer = start(near), start(far)
        caller.start_engine("10.0.0.1")
        assert caller.write("10.0.0.2:7000", 4096) == -1
        assert "nobody listens" in caller.log()
        _, region = peer.start_engine("10.0.0.2:7000")
        assert caller.write("10.0.0.2:7000", region) == 0
        assert peer.was_written()
