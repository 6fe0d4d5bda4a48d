"""Each layer uses only those before it, as docs/internals/design.md has them."""

import ast
import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[2]
CPP = ["towline", "base", "memory", "wire", "net", "protocol", "transport", "node", "bindings"]
TRANSPORTS = {"cuda_ipc": {"stream"}, "shm": {"cuda_ipc"}, "stream": set(), "verbs": {"stream"}}


def sources(folder):
    files = [file for file in (ROOT / folder).rglob("*") if file.suffix in (".h", ".cpp", ".cu")]
    assert files
    return files


def includes(file):
    return re.findall(r'^#include "(\w+/.*)"', file.read_text(), re.M)


def test_every_folder_has_its_place():
    assert {folder.name for folder in (ROOT / "src").iterdir()} == set(CPP[1:])
    assert {folder.name for folder in (ROOT / "src/transport").iterdir() if folder.is_dir()} == set(
        TRANSPORTS
    )


@pytest.mark.parametrize("layer", CPP)
def test_includes_go_one_way(layer):
    allowed = CPP[: CPP.index(layer) + 1]
    for file in sources("include" if layer == "towline" else f"src/{layer}"):
        assert [name for name in includes(file) if name.partition("/")[0] not in allowed] == [], file


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_transports_keep_to_themselves(transport):
    others = tuple(f"transport/{other}/" for other in set(TRANSPORTS) - TRANSPORTS[transport] - {transport})
    for file in sources(f"src/transport/{transport}"):
        assert [name for name in includes(file) if name.startswith(others)] == [], file


def test_what_transports_share_knows_none_of_them():
    shared = (file for file in sources("src/transport") if file.parent.name == "transport")
    found = {
        (file.name, name) for file in shared for name in includes(file) if re.match("transport/.*/", name)
    }
    assert found == set()


@pytest.mark.parametrize("layer", ["wire", "protocol"])
def test_the_protocol_has_no_io_thread_or_clock(layer):
    forbidden = (
        r"#include [<\"](sys/|unistd|thread|mutex|future|fstream|base/(socket|poller|threads|fd)|net/)"
        r"|Clock::now"
    )
    for file in sources(f"src/{layer}"):
        assert not re.search(forbidden, file.read_text()), file


def test_the_parts_of_the_package_use_only_its_core():
    package = ROOT / "python/towline"
    for file in package.rglob("*.py"):
        part = file.relative_to(package).parts[0]
        named = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                named |= {
                    (prefix + alias.name).removeprefix("towline.").partition(".")[0]
                    for alias in node.names
                    if (prefix + alias.name).startswith("towline.")
                }
        assert named & {"compat", "integrations", "cli"} <= ({"cli"} if part == "__main__.py" else {part}), (
            file
        )
