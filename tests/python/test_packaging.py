"""Installs Towline as a user does, into fresh environments, and runs it away from the checkout."""

import json
import os
import struct
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]

# Each installation compiles the library.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONPATH" and not name.startswith("TOWLINE_")
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_installation(requirement, folder):
    """Installs `requirement` with pip into a new environment, and runs the commands there."""
    environment = folder / "environment"
    programs = environment / "bin"
    run(sys.executable, "-m", "venv", environment, cwd=folder)
    run(programs / "pip", "install", requirement, cwd=folder)

    listing = json.loads(run(programs / "pip", "list", "--format=json", cwd=folder))
    installed = {package["name"].lower() for package in listing}
    assert "towline" in installed
    assert not installed & {"numpy", "torch"}
    origin = run(programs / "python", "-c", "import towline; print(towline.__file__)", cwd=folder)
    assert Path(origin.strip()).is_relative_to(environment)
    assert run(programs / "towline", "demo", cwd=folder).strip()

    probe = "import importlib.util as util; print(util.find_spec('mooncake') is not None)"
    assert run(programs / "python", "-c", probe, cwd=folder) == "False\n"
    code = "from mooncake.engine import TransferEngine; print(TransferEngine.__module__)"
    for prefix in (["env", "TOWLINE_REPLACE=mooncake"], [programs / "towline", "run"]):
        assert run(*prefix, programs / "python", "-c", code, cwd=folder).startswith("towline.")


def dynamic_linkage(elf):
    """The symbols that a 64-bit, little-endian shared object exports, and the libraries that it needs."""
    assert elf[:6] == b"\x7fELF\x02\x01"
    sht_dynamic, sht_dynsym, dt_needed = 6, 11, 1
    table, entry_size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + n * entry_size) for n in range(count)]

    def records(wanted, layout):
        ((offset, size, link),) = [rest for kind, *rest in sections if kind == wanted]
        return struct.iter_unpack(layout, elf[offset : offset + size]), sections[link][1]

    def text(start):
        return elf[start : elf.index(0, start)].decode()

    symbols, strings = records(sht_dynsym, "<IBxH16x")
    # A binding of 0 is local, and a section of 0 is undefined.
    exported = {text(strings + name) for name, info, section in symbols if info >> 4 and section}
    entries, strings = records(sht_dynamic, "<qQ")
    return exported, {text(strings + name) for tag, name in entries if tag == dt_needed}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--sdist", "--python", sys.executable, "--out-dir", folder, ROOT, cwd=folder)
    (sdist,) = folder.glob("*.tar.gz")
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", folder, sdist, cwd=folder)
    (built,) = folder.glob("*.whl")
    return built


def test_wheel_holds_the_extension_and_types_and_nothing_for_cpp(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert f"towline/_core{sysconfig.get_config_var('EXT_SUFFIX')}" in names
    assert {"towline/py.typed", "towline/_core.pyi"} <= set(names)
    assert {"towline_replace.pth", "_towline_replace.py", "towline/_startup/sitecustomize.py"} <= set(names)
    assert [name for name in names if name.endswith((".a", ".h", ".cmake", ".pyc"))] == []


def test_extension_exports_its_entry_point_and_needs_only_the_runtime(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (extension,) = [name for name in archive.namelist() if name.endswith(".so")]
        exported, needed = dynamic_linkage(archive.read(extension))

    assert exported == {"PyInit__core"}
    libraries = {name.partition(".so")[0] for name in needed if not name.startswith("ld-linux")}
    runtime = {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s", "libstdc++"}
    assert libraries - runtime == {"libcrypto"}


def test_wheel_installs_and_runs(wheel, tmp_path):
    check_installation(wheel, tmp_path)


def test_git_url_installs_and_runs(tmp_path):
    """Takes what is committed, so it also catches a file that was never added."""
    check_installation(f"git+{ROOT.as_uri()}", tmp_path)
