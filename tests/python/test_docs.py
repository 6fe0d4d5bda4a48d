"""The manual says what the code does."""

import inspect
import pathlib
import re

import pytest

import towline
from support import in_namespace, run_script

ROOT = pathlib.Path(__file__).parents[2]


def first_column(page, heading):
    """The names in code in the first column of the table under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return {
        name for cell in re.findall(r"^\| (.*?) \|", section, re.M) for name in re.findall(r"`(\w+)`", cell)
    }


@pytest.mark.parametrize(
    ("page", "imports", "printed"),
    [
        ("README.md", "", "torch.Size([256, 3584]) (16, 16)"),
        ("docs/push.md", "import towline", "[b'embedding', b'embedding']"),
        ("docs/pages.md", "import numpy, torch, towline", "True"),
    ],
)
def test_the_examples_run(page, imports, printed):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert run_script(f"{imports}\n{code}", prefix=in_namespace()) == printed


def test_python_the_core_and_the_manual_have_the_same_settings():
    with pytest.raises(towline.InvalidArgument) as caught:
        towline._core.Node({"unknown": "1"})
    core = set(str(caught.value).split("the settings are ")[1].split(", "))
    assert core == set(inspect.signature(towline.Node).parameters) == first_column("settings.md", "Settings")


def test_all_statistics_and_errors_are_explained(source):
    assert first_column("api.md", "Statistics") == set(source.stats())
    errors = {error.__name__ for error in towline.Error.__subclasses__()}
    assert first_column("api.md", "Errors") == errors | {"TimeoutError", "ValueError"}


def test_the_tests_that_hold_the_promises_exist():
    named = re.findall(r"`((?:Test[A-Z]|test_|tests/)[\w/.]+)`", (ROOT / "docs/guarantees.md").read_text())
    defined = "".join(file.read_text() for file in (ROOT / "tests/python").glob("test_*.py"))
    assert len(named) > 12
    for name in named:
        assert (ROOT / name).exists() or re.search(rf"(def|class) {name}\b", defined), name
