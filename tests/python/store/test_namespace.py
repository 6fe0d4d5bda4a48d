import os
import pathlib
import shlex
import subprocess
import sys

import pytest

from hosts import Site
from support import in_namespace, with_helpers

HERE = pathlib.Path(__file__).parent
DIAL = """
import socket, sys
for port in sys.argv[1:]:
    with socket.socket() as caller:
        caller.settimeout(1)
        if caller.connect_ex(("10.0.0.1", int(port))) == 0:
            print(port)
"""


@pytest.mark.slow
def test_the_suite_and_its_own_tests_pass_on_mooncake():
    files = HERE / "test_suite.py", HERE / "test_mooncake.py"
    done = subprocess.run(
        [*in_namespace(), sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files],
        cwd=HERE.parents[2],
        env={**os.environ, "STORE_TESTS_IN_NAMESPACE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("master", "expected"), [("127.0.0.1", []), ("10.0.0.1", ["keeper"])])
def test_another_host_reaches_only_a_segment_that_is_meant_for_it(master, expected):
    """Mooncake's clients listen on every interface, and take no token."""
    code = f"""
        import re, subprocess, sys
        from store import servers
        from store.entries import NAMESPACE, embedding, holds, put
        from support import PATIENCE
        from towline.integrations.stores import SharedStore
        from hosts import shell

        servers.HOST = "{master}"
        server = servers.Mooncake().start()
        try:
            store = SharedStore(server.url(), NAMESPACE, timeout=PATIENCE)
            assert put(store, "a", embedding()) and holds(store, "a", embedding())
            there, listeners = sys.argv[1:], shell("ss -Hltnp")
            for role, process in store._backend._processes.items():
                ports = re.findall(rf":(\\d+) .*pid={{process._child.pid}},", listeners)
                assert ports
                if subprocess.check_output([*there, sys.executable, "-c", {DIAL!r}, *ports]):
                    print(role)
        finally:
            server.kill()
    """
    with Site() as site:
        here, there = site.host(lan="10.0.0.1/24"), site.host(lan="10.0.0.2/24")
        enter = "nsenter", f"--target={there.pid}", "--net"
        assert here.run(shlex.join([sys.executable, "-c", with_helpers(code), *enter])).split() == expected
