"""The guides' steps that need no framework. `scripts/test serve-kv` and `serve-epd` follow the others."""

import os
import re
import sys

import pytest
import yaml

from commands import environment
from guides import Shell, assert_shows, blocks
from support import PATIENCE, in_namespace

NEAR, FAR = "10.0.0.1", "10.0.0.2"


@pytest.fixture
def shell(request, tmp_path):
    """Opens shells in one folder, by default each on a host that has only loopback."""

    def open_one(prefix=None):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = environment(PATH=path, TOWLINE_PREFAULT="0")
        opened = Shell(tmp_path, variables, PATIENCE, prefix or in_namespace())
        request.addfinalizer(opened.close)
        return opened

    return open_one


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("from-nixl.md", "Try a small program"),
        ("from-mooncake.md", "Try a small program"),
        ("prefill-decode.md", "Try a handoff without vLLM"),
    ],
)
def test_the_first_step_needs_no_framework(shell, page, heading):
    shell().follow(page, heading)


@pytest.mark.parametrize(
    ("page", "heading", "listening"),
    [
        ("from-nixl.md", "Try a small program", {"reader.py"}),
        ("streams.md", "Send a stream", {"talker.py"}),
        ("push.md", "Push an item to two ranks", {"rank0.py", "rank1.py"}),
        ("pages.md", "Move pages between two caches", {"prefill.py"}),
        ("weight-sync.md", "Sync two versions to two workers", {"trainer.py"}),
    ],
)
def test_an_address_and_a_token_take_the_programs_across_hosts(
    shell, site, tmp_path, page, heading, listening
):
    near, far = (shell(site.host(lan=f"{address}/24").inside) for address in (NEAR, FAR))
    near.follow("from-nixl.md", "Across hosts")
    far.run(f"export TOWLINE_TOKEN={near.run('echo $TOWLINE_TOKEN')}")
    steps = blocks(page, heading)
    python = "towline run python" if page == "from-nixl.md" else "python"
    for code in (text for language, text in steps if language == "python"):
        name = code.split()[1]
        (tmp_path / name).write_text(code.replace("127.0.0.1", NEAR))
        (near if name in listening else far).run(f"{python} {name} >{name}.log 2>&1 & started+=($!)")
    for host in near, far:
        host.run('for job in "${started[@]}"; do wait $job || { cat *.log; false; }; done')
    expected = re.sub(r"'shm': (\d+), 'tcp': 0", r"'shm': 0, 'tcp': \1", dict(steps)["text"])
    assert_shows(expected, near.run("cat *.log"))


def test_the_checks_of_the_kubernetes_guide_reach_the_store_by_its_name(shell, site, tmp_path):
    service, workload = yaml.safe_load_all(dict(blocks("kubernetes.md", "Start the pod"))["yaml"])
    pod = workload["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    secret = volume["secret"]["secretName"]
    (tmp_path / "hosts").write_text(
        f"{NEAR} {workload['metadata']['name']}-0.{service['metadata']['name']}\n"
    )
    inside = shell([*site.host(lan=f"{NEAR}/24").inside, "unshare", "--mount"])
    inside.run("""
        mount --bind hosts /etc/hosts
        kubectl() {  # Stands for a cluster: a secret is a folder, and this shell is the pod.
          case $1 in
            create) entry=${5#--from-literal=}; mkdir "$4"; echo "${entry#*=}" >"$4/${entry%%=*}" ;;
            exec) until [[ $1 == -- ]]; do shift; done; "${@:2}" ;;
          esac
        }
    """)
    inside.follow("kubernetes.md", "Create the token")
    for variable in container["env"]:
        value = variable["value"].replace(container["volumeMounts"][0]["mountPath"], secret)
        inside.run(f"export {variable['name']}={value}")
    inside.run(f"{' '.join(container['command'])} >store.log &")
    inside.run("until [[ -s store.log ]]; do kill -0 $!; sleep 0.05; done")
    inside.follow("kubernetes.md", "Check the result")


@pytest.mark.parametrize(
    ("commands", "error"), [("echo 2", AssertionError), ("echo 1; false | cat", ChildProcessError)]
)
def test_a_step_fails_on_other_output_or_a_failed_command(shell, tmp_path, commands, error):
    (tmp_path / "page.md").write_text(f"## 1. Step\n```sh\n{commands}\n```\n```text\n1\n```\n")
    with pytest.raises(error):
        shell().follow(tmp_path / "page.md", "Step")
