"""TOWLINE_REPLACE and `towline run`, with the vendors' packages, with stand-ins, and with neither."""

import json
import os
import re
import signal
import subprocess
import sys
import sysconfig
import textwrap
import venv
from pathlib import Path

import pytest

from support import PATIENCE, in_namespace, run_script

RUN = (sys.executable, "-m", "towline", "run")
REPLACED = """
def replaced():
    import importlib
    import towline.compat.memfabric as memfabric, towline.compat.mooncake as mooncake
    found = []
    for name in "mooncake.engine", "memfabric_hybrid", "mf_adapter":
        ours = mooncake if name == "mooncake.engine" else memfabric
        try:
            if importlib.import_module(name).TransferEngine is ours.TransferEngine:
                found.append(name)
        except ModuleNotFoundError:
            pass
    return " ".join(found)
"""
SHOW_ORIGINALS = """
from towline.compat._replace import original

for name in "mooncake.engine", "memfabric_hybrid":
    try:
        module = original(name)
        assert module is original(name)
        print(module and module.TransferEngine)
    except ImportError as error:
        print(error)
"""
MOONCAKE = "mooncake.engine"
MEMFABRIC = "memfabric_hybrid mf_adapter"
BOTH = f"{MOONCAKE} {MEMFABRIC}"

STAND_INS = {
    "mooncake/__init__.py": "from mooncake import store",
    "mooncake/engine.py": "TransferEngine = 'theirs'; SharedSegment = 'segment'",
    "mooncake/tent.py": "",
    "mooncake/store.py": "Store = 'store'",
    "mooncake_transfer_engine-0.1.dist-info/METADATA": "Name: mooncake-transfer-engine\nVersion: 0.1",
    "memfabric_hybrid/__init__.py": "from memfabric_hybrid.core import TransferEngine\nfrom . import bm",
    "memfabric_hybrid/core.py": "TransferEngine = 'theirs'",
    "memfabric_hybrid/bm.py": "pool = 'pool'",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def run(*command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)


def output(*command, **variables):
    done = run(*command, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def script(code):
    return "-c", REPLACED + textwrap.dedent(code)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """A Python with Towline as it is installed here, and without the vendors' packages."""
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("platlib")).iterdir():
        if not entry.name.startswith(("mooncake", "memfabric", "mf_adapter", "nixl")):
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def python_without_towline(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other")
    venv.create(folder, symlinks=True)
    return folder / "bin" / "python"


@pytest.fixture
def stand_ins(tmp_path):
    return write(tmp_path / "vendors", STAND_INS)


def test_installing_replaces_nothing_and_imports_nothing(python, stand_ins):
    code = """
        import sys
        print([name for name in sys.modules if name.lstrip("_").startswith("towline")], repr(replaced()))
    """
    assert output(python, *script(code), PYTHONPATH=stand_ins) == "[] ''"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("mooncake", MOONCAKE),
        ("MemFabric", MEMFABRIC),
        ("mooncake,memfabric", BOTH),
        (" memfabric , MOONCAKE, ", BOTH),
        ("mooncake memfabric", BOTH),
        ("All", BOTH),
        ("none", ""),
        ("", ""),
        (" ", ""),
    ],
)
def test_the_variable_chooses_the_engines(python, value, expected):
    assert output(python, *script("print(replaced())"), TOWLINE_REPLACE=value) == expected


def test_nixl_is_replaced_in_all_its_modules(python):
    code = """
        import importlib.metadata, nixl, nixl._utils, towline.compat.nixl as ours
        from nixl._api import nixl_agent, nixlBind
        from nixl._bindings import nixlNotFoundError
        from nixl.logging import get_logger
        assert nixl.nixl_agent is nixl_agent is ours.nixl_agent
        assert nixlBind.nixlNotFoundError is nixlNotFoundError and not hasattr(nixl._bindings, "nixlAgent")
        print(importlib.metadata.version("nixl"))
    """
    assert output(*RUN, python, *script(code)) == "1.5.2"
    assert "No module named 'nixl'" in run(python, "-c", "import nixl", TOWLINE_REPLACE="mooncake").stderr


def test_tent_is_said_to_bypass_it(python, stand_ins):
    done = run(python, "-c", "import mooncake.tent", TOWLINE_REPLACE="all", PYTHONPATH=stand_ins)
    assert (done.returncode, done.stderr.count("mooncake.tent is not replaced")) == (0, 1)


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({"SGLANG_HICACHE_MOONCAKE_REUSE_TE": "1"}, "1")])
def test_sglangs_store_is_told_to_make_its_own_engine(python, given, expected):
    code = "import os; print(os.environ['SGLANG_HICACHE_MOONCAKE_REUSE_TE'])"
    assert output(python, "-c", code, TOWLINE_REPLACE="mooncake", **given) == expected


def test_a_worker_that_gets_the_variable_late_is_reached_by_vllms_plug_in(python):
    code = """
        import os, _towline_plugins
        os.environ["TOWLINE_REPLACE"] = "mooncake"
        _towline_plugins.replace_engines()
        print(replaced())
    """
    assert output(python, *script(code)) == MOONCAKE


def test_an_unknown_engine_stops_python_and_names_the_choices(python):
    done = run(python, "-c", "print('ran')", TOWLINE_REPLACE="mooncake,nccl")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == (
        "towline: TOWLINE_REPLACE: unknown engine 'nccl'; "
        "the choices are mooncake, memfabric, nixl, all and none\n"
    )


def test_probes_find_absent_engines_without_loading_towline(python):
    code = """
        import sys
        from importlib import metadata, util

        assert all(util.find_spec(name) for name in ("mooncake", "mooncake.engine", "memfabric_hybrid"))
        assert util.find_spec("mooncake.store") is None
        assert not [found for found in metadata.distributions() if "mooncake" in found.name]
        print(metadata.version("Mooncake_Transfer_Engine"), metadata.version("memfabric-hybrid"))
        assert "towline" not in sys.modules
    """
    assert output(python, *script(code), TOWLINE_REPLACE="all") == "0.3.14 1.3.0"


@pytest.mark.parametrize(
    "statement",
    [
        "import mooncake.engine; TransferEngine = mooncake.engine.TransferEngine",
        "from mooncake import engine; TransferEngine = engine.TransferEngine",
        "from mooncake.engine import TransferEngine",
        "from mooncake.engine import *",
    ],
)
def test_every_form_of_import_works(python, statement):
    code = (
        f"{statement}; import towline.compat.mooncake as ours; print(TransferEngine is ours.TransferEngine)"
    )
    assert output(python, "-c", code, TOWLINE_REPLACE="mooncake") == "True"


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import mooncake.store", "ModuleNotFoundError: No module named 'mooncake.store'"),
        ("import memfabric_hybrid", "ModuleNotFoundError: No module named 'memfabric_hybrid'"),
        ("import mooncake.engine as m; m.Other", "no attribute 'Other', and the original is not installed"),
        ("import importlib.metadata as m; m.version('memfabric-hybrid')", "memfabric-hybrid"),
    ],
)
def test_what_is_not_replaced_stays_absent(python, code, error):
    done = run(python, "-c", code, TOWLINE_REPLACE="mooncake")
    assert done.returncode == 1
    assert done.stderr.rstrip().endswith(error)


def test_threads_that_import_at_once_all_get_the_engine(python):
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        def load(_):
            start.wait()
            from mooncake.engine import TransferEngine
            return TransferEngine

        start = threading.Barrier(8)
        print(len(set(ThreadPoolExecutor(8).map(load, range(8)))))
    """
    assert output(python, *script(code), TOWLINE_REPLACE="all") == "1"


def test_the_rest_of_an_installed_package_stays(python, stand_ins):
    code = """
        from importlib import metadata
        from memfabric_hybrid import bm
        from memfabric_hybrid.core import TransferEngine
        from mooncake.engine import SharedSegment
        from mooncake.store import Store

        print(bm.pool, TransferEngine, SharedSegment, Store, metadata.version("mooncake-transfer-engine"))
        print(replaced())
    """
    printed = output(python, *script(code), TOWLINE_REPLACE="all", PYTHONPATH=stand_ins)
    assert printed.splitlines() == ["pool theirs segment store 0.1", BOTH]


@pytest.mark.parametrize(("value", "expected"), [("all", BOTH), ("", "")])
def test_original_is_the_vendors_and_undoes_nothing(python, stand_ins, value, expected):
    code = f"{SHOW_ORIGINALS}print(repr(replaced()))"
    printed = output(python, *script(code), TOWLINE_REPLACE=value, PYTHONPATH=stand_ins)
    assert printed.splitlines() == ["theirs", "theirs", repr(expected)]


@pytest.mark.parametrize("value", ["all", ""])
def test_an_absent_original_is_none(python, tmp_path, value):
    for path in ("", write(tmp_path, {"memfabric_hybrid/README": "A checkout is not an installation."})):
        assert output(python, "-c", SHOW_ORIGINALS, TOWLINE_REPLACE=value, PYTHONPATH=path) == "None\nNone"


@pytest.mark.parametrize("value", ["all", ""])
def test_a_broken_original_raises(python, tmp_path, value):
    broken = {"mooncake/engine.py": "import a_driver", "memfabric_hybrid/core.py": "raise OSError('no .so')"}
    path = write(tmp_path, STAND_INS | broken)
    printed = output(python, "-c", SHOW_ORIGINALS, TOWLINE_REPLACE=value, PYTHONPATH=path)
    assert printed.splitlines() == ["No module named 'a_driver'", "memfabric_hybrid: no .so"]


@pytest.mark.parametrize("prefix", [RUN, ("env", "TOWLINE_REPLACE=all")], ids=["run", "variable"])
def test_all_children_inherit_it(python, stand_ins, tmp_path, prefix):
    code = """
        import multiprocessing, subprocess, sys

        if __name__ == "__main__":
            if sys.argv[1:]:
                sys.exit(print(replaced()))
            for method in "fork", "spawn", "forkserver":
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(replaced), flush=True)
            subprocess.run(["sh", "-c", '"$@"', "sh", sys.executable, "-I", __file__, "child"], check=True)
    """
    write(tmp_path, {"main.py": script(code)[1]})
    assert output(*prefix, python, tmp_path / "main.py", PYTHONPATH=stand_ins).splitlines() == [BOTH] * 4


@pytest.mark.parametrize(
    ("options", "variable", "expected"),
    [
        ((), "", BOTH),
        (("--",), "memfabric", MEMFABRIC),
        (("--replace", " Mooncake"), "memfabric", MOONCAKE),
        (("--replace=mooncake,memfabric", "--"), "", BOTH),
        (("--replace", "none"), "all", ""),
    ],
)
def test_the_option_wins_over_the_variable(python, options, variable, expected):
    assert output(*RUN, *options, python, *script("print(replaced())"), TOWLINE_REPLACE=variable) == expected


@pytest.mark.parametrize("separator", [(), ("--",)])
def test_the_commands_arguments_are_untouched(separator):
    arguments = ["--help", "--replace", "x", "--", "", "two words", "--version", "-h", "é\udcff", "--"]
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    assert json.loads(output(*RUN, *separator, sys.executable, "-c", code, *arguments)) == arguments


def test_the_process_and_its_status_are_the_commands():
    assert run(*RUN, "sh", "-c", "exit 37").returncode == 37
    with subprocess.Popen([*RUN, "sh", "-c", "echo $$; exec sleep 600"], stdout=subprocess.PIPE) as process:
        pid = int(process.stdout.readline())
        process.terminate()
        assert (pid, process.wait(PATIENCE)) == (process.pid, -signal.SIGTERM)


@pytest.mark.parametrize("before", ["true", "trap '' HUP INT TERM"])
def test_signals_are_set_as_without_towline(before):
    shell = ("sh", "-c", f'{before}; exec "$@"', "sh")
    show = ("grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status")
    assert output(*shell, *RUN, *show) == output(*shell, *show)


@pytest.mark.parametrize(
    ("text", "mode", "status", "reason"),
    [
        (None, 0, 127, "command not found"),
        ("#!/bin/sh\n", 0o644, 126, "permission denied"),
        ("#!/no/such/shell\n", 0o755, 126, "its interpreter is missing"),
        ("echo\n", 0o755, 126, "it is not a program for this machine, and has no #! line"),
    ],
)
def test_a_command_that_cannot_run(tmp_path, text, mode, status, reason):
    if text is not None:
        write(tmp_path, {"serve": text})
        (tmp_path / "serve").chmod(mode)
    for command in ("serve", tmp_path / "serve"):
        done = run(*RUN, command, PATH=str(tmp_path))
        assert (done.returncode, done.stderr) == (status, f"towline: cannot run {command}: {reason}\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give a command"),
        (("--",), "give a command"),
        (("",), "give a command"),
        (("--replace", "nccl", "true"), "the choices are mooncake, memfabric, nixl, all and none"),
    ],
)
def test_wrong_usage(arguments, message):
    done = run(*RUN, *arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_python_without_towline_refuses_the_original_aloud(python_without_towline, stand_ins):
    code = """
        from mooncake.store import Store
        try:
            from mooncake.engine import TransferEngine
        except ImportError:
            print(Store, "but no engine")
    """
    done = run(*RUN, "sh", "-c", '"$@"', "sh", python_without_towline, *script(code), PYTHONPATH=stand_ins)
    assert done.stdout == "store but no engine\n"
    assert done.stderr.startswith(f"towline: cannot replace mooncake.engine in {python_without_towline}: ")
    assert "install Towline" in done.stderr


@pytest.mark.parametrize("interpreter", ["python", "python_without_towline"])
def test_the_path_and_the_users_sitecustomize_are_as_without_towline(request, tmp_path, interpreter):
    code = "import sys; print(sys.path, sys.modules.get('sitecustomize'))"
    command = (request.getfixturevalue(interpreter), "-c", code)
    for path in ("", write(tmp_path, {"sitecustomize.py": "print('customized')"})):
        plain = output("env", f"PYTHONPATH={path}", *command)
        # The Python of `towline run` may print first.
        assert output(*RUN, *RUN, *command, PYTHONPATH=path).endswith(plain)
        assert plain.startswith("customized") == bool(path)


@pytest.mark.slow
def test_the_real_packages_load_beside_their_replacements():
    code = """
        from towline.compat._replace import original

        assert original("mooncake.engine").__file__.endswith("mooncake/engine.so")
        for name in "mooncake.engine", "memfabric_hybrid":
            assert type(original(name).TransferEngine).__name__ == "pybind11_type"
        import memfabric_hybrid.cli
        from memfabric_hybrid import bm
        from mooncake.engine import SharedSegment

        assert bm is original("memfabric_hybrid").bm
        print(replaced())
    """
    assert run_script(script(code)[1], prefix=[*in_namespace(), *RUN]) == BOTH


@pytest.mark.slow
def test_the_real_mooncake_store_works():
    code = """
        import os, socket, subprocess, sys, time
        from mooncake.store import MooncakeDistributedStore

        program = os.path.join(os.path.dirname(sys.executable), "mooncake_master")
        master = subprocess.Popen([program, "--rpc_address=127.0.0.1", "--rpc_port=50051"], stdout=sys.stderr)
        try:
            while socket.socket().connect_ex(("127.0.0.1", 50051)):
                assert master.poll() is None
                time.sleep(0.05)
            engines = replaced()
            writer, reader = MooncakeDistributedStore(), MooncakeDistributedStore()
            for store, size in (writer, 64 << 20), (reader, 0):
                settings = ("127.0.0.1", "P2PHANDSHAKE", size, 16 << 20, "tcp", "", "127.0.0.1:50051")
                assert store.setup(*settings) == 0
            value = os.urandom(1 << 20)
            assert writer.put("key", value) == 0
            print(reader.get("key") == value, engines)
            reader.close()
            writer.close()
        finally:
            master.kill()
    """
    done = run(*in_namespace(), *RUN, sys.executable, *script(code))
    assert done.returncode == 0, done.stderr
    assert f"True {BOTH}" in done.stdout.splitlines()


def test_the_guides_check_of_a_python_names_the_drop_in():
    guide = (Path(__file__).parents[2] / "docs/integrations/run.md").read_text()
    (code,) = re.findall(r"^towline run python -c '(.*)'$", guide, re.MULTILINE)
    assert output(*RUN, sys.executable, "-c", code).endswith("towline/compat/mooncake.py")
