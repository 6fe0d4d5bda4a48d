"""Checks the packages that a release ships, installs them as a user does, and runs them outside the checkout.

Each build is dear, so the newest Python gets a wheel, and the oldest installs from the git URL.
`scripts/build packages --test` has built all wheels, and names their folder in TEST_PACKAGES.
"""

import email
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
VERSION = re.search(r"project\(towline VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
SUPPORTED = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())
TOOLS = ROOT / "build" / "packages" / "tools"
PLATFORM = f"manylinux_2_28_{platform.machine()}"

GIVEN = os.environ.get("TEST_PACKAGES")
if GIVEN:
    PYTHONS = sorted("3." + re.search(r"-cp3(\d+)-", wheel.name)[1] for wheel in Path(GIVEN).glob("*.whl"))
else:
    PYTHONS = SUPPORTED[-1:]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd=ROOT, status=0, **variables):
    environment = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONPATH" and not name.startswith("TOWLINE_")
    }
    done = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout if status == 0 else done.stderr


def tracked(*paths):
    return set(run("git", "ls-files", "--cached", "--others", "--exclude-standard", *paths).splitlines())


def extension_in(archive):
    (name,) = [name for name in archive.namelist() if re.search(r"\.so\b", name)]
    return name


class Environment:
    """A new virtual environment, whose programs run in an empty folder."""

    def __init__(self, python, folder):
        self.folder = folder
        self.programs = folder / "environment" / "bin"
        run("uv", "venv", "--python", python, self.programs.parent, cwd=folder)

    def install(self, requirement):
        run("uv", "pip", "install", "--python", self.programs / "python", requirement, cwd=self.folder)

    def run(self, program, *arguments, **options):
        return run(self.programs / program, *arguments, cwd=self.folder, **options)

    def python(self, code, **options):
        return self.run("python", "-c", code, **options).strip()


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    if GIVEN:
        return Path(GIVEN)
    folder = tmp_path_factory.mktemp("dist")
    run(ROOT / "scripts/build", "packages", "--out", folder, *PYTHONS)
    return folder


def wheel_for(packages, python):
    tag = "cp" + python.replace(".", "")
    return packages / f"towline-{VERSION}-{tag}-{tag}-{PLATFORM}.whl"


@pytest.fixture(params=PYTHONS)
def wheel(packages, request):
    return wheel_for(packages, request.param)


@pytest.fixture(scope="module", params=PYTHONS)
def from_wheel(packages, request, tmp_path_factory):
    python = TOOLS / f"python{request.param}" / "bin" / "python"
    environment = Environment(python, tmp_path_factory.mktemp("wheel"))
    environment.install(wheel_for(packages, request.param))
    return environment


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    """Takes what is committed, with no CMake, Ninja or nvcc on the PATH and no headers of libibverbs."""
    oldest = tmp_path_factory.mktemp("python") / "prefix"
    channel = ["--override-channels", "--channel", "conda-forge"]
    run("micromamba", "create", "--yes", "--prefix", oldest, *channel, f"python={SUPPORTED[0]}")
    environment = Environment(oldest / "bin" / "python", tmp_path_factory.mktemp("git"))
    environment.install("pip")
    tools = tmp_path_factory.mktemp("tools")
    for name in ("g++", "as", "ld", "ar", "ranlib", "strip", "git", "git-upload-pack", "uname"):
        (tools / name).symlink_to(shutil.which(name))
    settings = [
        f"-Ccmake.define.TOWLINE_VERBS_INCLUDE={tools}",
        "-Ccmake.define.CMAKE_CXX_FLAGS_RELEASE=-DNDEBUG",  # Optimizing would double the time.
    ]
    environment.run("pip", "install", *settings, f"git+{ROOT.as_uri()}", PATH=tools, CXX="g++")
    return environment


def check_installation(environment):
    found = "import importlib.util as util; print([name for name in {} if util.find_spec(name)])"
    assert environment.python(found.format(["numpy", "torch", "mooncake"])) == "[]"
    origin = environment.python("import towline; print(towline.__file__)")
    assert Path(origin).is_relative_to(environment.folder)
    assert environment.run("towline", "--version") == f"towline {VERSION}\n"
    assert "shm" in environment.run("towline", "demo")

    code = "from mooncake.engine import TransferEngine; print(TransferEngine.__module__)"
    assert environment.python(code, TOWLINE_REPLACE="mooncake").startswith("towline.")
    python = environment.programs / "python"
    assert environment.run("towline", "run", python, "-c", code).startswith("towline.")


def check_doctor(environment):
    assert environment.run("towline", "doctor").strip()
    assert json.loads(environment.run("towline", "doctor", "--json"))


def test_sdist_holds_what_a_build_needs_and_no_more(packages):
    with tarfile.open(packages / f"towline-{VERSION}.tar.gz") as archive:
        names = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    top = {"CMakeLists.txt", "LICENSE", "PKG-INFO", "README.md", "pyproject.toml"}
    assert names == top | tracked("cmake", "include", "python", "src")


def test_wheel_is_small_and_passes_auditwheel(wheel):
    assert wheel.stat().st_size < 5_000_000
    report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    glibc = re.search(r'consistent with the following platform tag: "manylinux_2_(\d+)_', report)
    assert glibc, report
    assert int(glibc[1]) <= 28


def test_wheel_holds_the_package_its_types_and_licenses_and_no_more(wheel):
    info = f"towline-{VERSION}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")} - {extension_in(archive)}
        metadata = email.message_from_bytes(archive.read(f"{info}/METADATA"))

    assert {"towline/py.typed", "towline/_core.pyi"} <= names
    assert {f"python/{name}" for name in names if not name.startswith(info)} == tracked("python")
    licenses = {Path(name).stem for name in names if name.startswith(f"{info}/licenses/")}
    assert licenses == {"LICENSE", "nanobind", "openssl", "robin-map"}
    assert (metadata["Version"], metadata["Requires-Python"]) == (VERSION, f">={SUPPORTED[0]}")


def test_extension_exports_one_symbol_and_needs_only_the_c_runtime(wheel):
    from elftools.elf.elffile import ELFFile

    with zipfile.ZipFile(wheel) as archive:
        elf = ELFFile(io.BytesIO(archive.read(extension_in(archive))))
    symbols = [
        s for s in elf.get_section_by_name(".dynsym").iter_symbols() if s["st_info"].bind != "STB_LOCAL"
    ]
    entries = list(elf.get_section_by_name(".dynamic").iter_tags())

    assert {s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF"} == {"PyInit__core"}
    # The host's own copies would satisfy these, with no library named.
    assert [s.name for s in symbols if re.match(r"cu[A-Z]|_?ibv_|EVP_|SSL_|OPENSSL_|_ZN?K?St", s.name)] == []
    needed = {entry.needed.partition(".so")[0] for entry in entries if entry["d_tag"] == "DT_NEEDED"}
    runtime = {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s"}
    assert {name for name in needed - runtime if not name.startswith("ld-linux")} == set()
    assert not {entry["d_tag"] for entry in entries} & {"DT_RPATH", "DT_RUNPATH"}


def test_wheel_has_rdma_and_cuda(wheel):
    with zipfile.ZipFile(wheel) as archive:
        extension = archive.read(extension_in(archive))
    words = [b"libibverbs.so.1", b"libcuda.so.1", b"Towline was built without"]
    assert [word in extension for word in words] == [True, True, False]


def test_wheel_installs_and_runs(from_wheel):
    check_installation(from_wheel)


def test_wheel_runs_the_doctor(from_wheel):
    check_doctor(from_wheel)


def test_wheel_ignores_the_hosts_openssl_configuration(from_wheel, tmp_path):
    """This one asks for FIPS without its provider, which leaves the host's libcrypto no algorithms."""
    configuration = tmp_path / "openssl.cnf"
    configuration.write_text(
        "openssl_conf = top\n[top]\nalg_section = a\n[a]\ndefault_properties = fips=yes\n"
    )
    code = """if True:
        import towline
        try:
            import _hashlib
            _hashlib.new("sha256")
        except (ImportError, ValueError):
            print("host fails")
        options = dict(token="a secret of some length", transport="tcp", checksum=True, pool="4MiB")
        with towline.Node(**options) as source, towline.Node(**options) as reader:
            source.put("key", b"towline works")
            print(bytes(reader.get(source.address, "key")).decode())
    """
    assert from_wheel.python(code, OPENSSL_CONF=configuration) == "host fails\ntowline works"


@pytest.mark.parametrize("glibc", ["host", "2.28"])
def test_wheel_sleeps_while_it_waits(from_wheel, glibc):
    """glibc 2.28 has no wait on the steady clock, and libstdc++'s substitute spins without a deadline."""
    code = """if True:
        import concurrent.futures, os, time, towline
        with towline.Node(pool="4MiB") as node, concurrent.futures.ThreadPoolExecutor() as threads:
            endless = threads.submit(node.get, node.address, "key")
            wall, processor = time.monotonic(), time.process_time()
            try:
                node.get_async(node.address, "absent").result(timeout=0.5)
            except towline.Pending:
                print(os.confstr("CS_GNU_LIBC_VERSION").split()[1])
                print(time.monotonic() - wall, time.process_time() - processor, flush=True)
            node.put("key", b"")
            endless.result()
    """
    prefix = []
    if glibc != "host":
        (loader,) = TOOLS.glob("toolchain/*-conda-linux-gnu/sysroot/lib64/ld-linux-*")
        prefix = [loader, "--library-path", loader.parent]
    (packages,) = from_wheel.folder.glob("environment/lib/python3.*/site-packages")
    python = (from_wheel.programs / "python").resolve()
    output = run("timeout", "60", *prefix, python, "-c", code, PYTHONPATH=packages, cwd=from_wheel.folder)

    version, wall, processor = output.split()
    assert glibc in ("host", version)
    assert float(wall) >= 0.5
    assert float(processor) < 0.1


def test_git_url_installs_and_runs(from_git):
    check_installation(from_git)
    (extension,) = from_git.folder.glob("**/towline/_core*.so")
    words = [b"built without the headers of libibverbs", b"built without cuda.h"]
    assert [word in extension.read_bytes() for word in words] == [True, False]


def test_git_url_runs_the_doctor(from_git):
    check_doctor(from_git)


@pytest.fixture(scope="module")
def moved_prefix(tmp_path_factory):
    """The development build, installed in one folder and then moved."""
    library = Path(os.environ.get("TOWLINE_BUILD_DIR", ROOT / "build" / "dev"))
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", library, "--component", "cpp", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


def configure(folder, prefix, version, status=0):
    (folder / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user LANGUAGES CXX)
        find_package(towline {version} REQUIRED)
        add_executable(user user.cpp)
        target_link_libraries(user PRIVATE towline::towline)
    """)
    (folder / "user.cpp").write_text("""
        #include <towline/towline.h>
        #include <cstdio>
        int main() { std::puts(towline::Node(towline::Options{}).address().c_str()); }
    """)
    return run("cmake", "-GNinja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=folder, status=status)


def test_cmake_package_works_after_a_move(moved_prefix, tmp_path):
    files = list(moved_prefix.glob("**/*.cmake"))
    assert files
    assert [file for file in files if str(ROOT) in file.read_text()] == []
    configure(tmp_path, moved_prefix, VERSION.rpartition(".")[0])
    run("cmake", "--build", "build", cwd=tmp_path)
    assert run(tmp_path / "build" / "user", TOWLINE_POOL="4MiB").startswith("127.0.0.1:")


def test_cmake_package_stands_in_for_older_versions_only(moved_prefix, tmp_path):
    major, minor, _ = map(int, VERSION.split("."))
    configure(tmp_path, moved_prefix, "0.0")
    assert f"version: {VERSION}" in configure(tmp_path, moved_prefix, f"{major}.{minor + 1}", status=1)
