"""The manual says what the code does."""

import inspect
import json
import pathlib
import re
import shlex
import subprocess
import sys

import pytest
import yaml

import snippets
import towline
from commands import command, running
from hosts import Site
from support import run_script
from towline.cli import _parser
from towline.cli.inspection import CURES

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def first_column(page, heading):
    """The names in code in the first column of the table under a heading."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    return {
        name for cell in re.findall(r"^\| (.*?) \|", section, re.M) for name in re.findall(r"`(\w+)`", cell)
    }


EXAMPLES = {
    f"{page.relative_to(ROOT)}:{example.line}": example
    for page in PAGES
    for example in snippets.examples(page.read_text())
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_examples_run(example, tmp_path):
    if example.tested_in:
        assert (ROOT / example.tested_in).exists()
    else:
        snippets.check(example, tmp_path)


def test_examples_are_told_apart_by_headings_file_names_and_comments():
    def block(language, text):
        return f"```{language}\n{text}\n```\n"

    page = [
        *(block("python", "# a.py"), "And:\n", block("python", "# b.py"), "Prints:\n", block("text", "ab")),
        *("# Heading\n", block("python", "# c.py"), "One.\n", "Two.\n", block("text", "no output")),
        *("<!-- tested in there -->", block("python", "# d.py"), block("python", "alone")),
    ]
    assert [(list(one.files), one.output, one.tested_in) for one in snippets.examples("\n".join(page))] == [
        (["a.py", "b.py"], "ab\n", None),
        (["c.py"], None, None),
        (["d.py"], None, "there"),
        (["example.py"], None, None),
    ]


@pytest.mark.parametrize("code", ["print(2)", "print(1); exit(3)", "import os; print(1); os.write(2, b'!')"])
def test_an_example_fails_on_other_output_an_error_or_a_warning(code, tmp_path):
    with pytest.raises(AssertionError, match=r"the page shows|b\.py has status"):
        snippets.check(snippets.Example(1, {"a.py": "", "b.py": code}, "1\n"), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_have_real_options_and_scripts(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\w+=\S+ )*towline (.*?)(?: &)?$", text, re.M):
        assert _parser().parse_args(shlex.split(line, comments=True)).run
    for script, word in re.findall(r"\b(scripts/[\w.-]*\w)( [a-z][a-z-]*(?![\w/-]))?", page.read_text()):
        assert (ROOT / script).exists(), script
        assert not word or f"#   {script}{word}" in (ROOT / script).read_text(), f"{script}{word}"


@pytest.mark.parametrize("page", ["README.md", "examples/README.md"])
def test_the_links_outside_the_site_lead_somewhere(page):
    page = ROOT / page
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings}, (
                f"{target}#{anchor}"
            )


def test_the_pod_of_the_kubernetes_guide_gets_ready_and_is_reached(tmp_path):
    service, workload = yaml.safe_load_all(*blocks("docs/guides/kubernetes.md", "yaml"))
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    variables = {one["name"]: one["value"] for one in container["env"]}
    (mount,) = container["volumeMounts"]
    (tmp_path / "token").write_text("a secret")
    variables["TOWLINE_TOKEN_FILE"] = variables["TOWLINE_TOKEN_FILE"].replace(
        mount["mountPath"], str(tmp_path)
    )
    ports = {one["name"]: one["containerPort"] for one in container["ports"]}
    assert service["spec"]["ports"] == [{"name": "towline", "port": ports["towline"]}]
    with Site() as site:
        pod, other = site.host(lan="10.0.0.2/24"), site.host(lan="10.0.0.1/24")
        with running(*container["command"][1:], prefix=pod.inside, **variables) as store:
            store.stdout.readline()
            probe = command(
                *container["readinessProbe"]["exec"]["command"][1:], prefix=pod.inside, **variables
            )
            doctor = command("doctor", f"10.0.0.2:{ports['towline']}", prefix=other.inside, **variables)
            scrape = f"""
                import http.client
                connection = http.client.HTTPConnection("10.0.0.2", {ports["metrics"]})
                connection.request("GET", "/metrics")
                print(connection.getresponse().read())
            """
            metrics = run_script(scrape, prefix=other.inside)
    assert (probe.returncode, doctor.returncode) == (0, 0)
    assert json.loads(probe.stdout)["stats"]["pool_bytes"] == 1 << 30
    assert "towline_pool_bytes{" in metrics


def test_the_tables_are_those_of_the_code():
    subprocess.run([sys.executable, ROOT / "tests/python/doc_tables.py", "--check"], check=True)
    assert set(inspect.signature(towline.Node).parameters) == first_column(
        "reference/settings.md", "Settings"
    )


def test_the_reference_shows_each_public_name_once():
    pages = "".join(page.read_text() for page in (ROOT / "docs/reference").glob("*.md"))
    assert sorted(re.findall(r"^::: towline\.(\w+)$", pages, re.M)) == sorted([*towline.__all__, "tracing"])


def public_members():
    for name in towline.__all__:
        yield pytest.param(whole := getattr(towline, name), id=name)
        for part, member in vars(whole).items():
            if not part.startswith("_") and (callable(member) or isinstance(member, property)):
                yield pytest.param(member, id=f"{name}.{part}")


@pytest.mark.parametrize("member", list(public_members()))
def test_a_docstring_explains_each_public_member_and_its_arguments(member):
    """The site leaves out a member that has no docstring."""
    text = member.__doc__ or ""
    # nanobind, dataclasses and namedtuples make up a docstring, which is only the signature.
    assert re.sub(r"\A\w*\(.*", "", text).strip()
    if inspect.isfunction(member) and not member.__name__.endswith(("_async", "send", "throw")):
        arguments = [name for name in inspect.signature(member).parameters if name != "self"]
        assert re.findall(r"^ +([a-z_]+): ", text, re.M) == arguments


def test_all_statistics_and_causes_are_explained(source):
    assert first_column("operations/monitoring.md", "Statistics") == set(source.stats())
    assert first_column("operations/tools.md", "towline doctor") > {*CURES, "advertised", "path"}


def test_troubleshooting_quotes_real_messages():
    code = "".join(
        file.read_text() for ending in ("cpp", "h") for file in (ROOT / "src").rglob(f"*.{ending}")
    )
    code = re.sub(r'"\s+"', "", code)
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/operations/troubleshooting.md").read_text(), re.M)
    phrases = [
        part for cell in cells for quoted in re.findall(r"`(.*?)`", cell) for part in quoted.split(" … ")
    ]
    assert len(phrases) > 50
    # The last is libibverbs' own.
    assert [phrase for phrase in phrases if phrase not in code] == ["retry counter exceeded"]


def test_the_tests_that_hold_the_promises_exist():
    named = re.findall(
        r"`((?:Test[A-Z]|test_|tests/)[\w/.]+)`", (ROOT / "docs/reference/guarantees.md").read_text()
    )
    defined = "".join(file.read_text() for file in (ROOT / "tests/python").glob("test_*.py"))
    assert len(named) > 12
    for name in named:
        assert (ROOT / name).exists() or re.search(rf"(def|class) {name}\b", defined), name
