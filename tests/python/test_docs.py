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

import towline
from commands import command, running
from hosts import Site
from support import in_namespace, run_script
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


# What each page's example takes for granted, and what it prints. Those of CUDA and Ray run in their suites.
EXAMPLES = {
    "docs/guides/push.md": ("import towline", r"\[b'embedding', b'embedding'\]"),
    "docs/guides/streams.md": ("import numpy, towline", r"0 \(16,\)\n1 \(16,\)\n2 \(16,\)"),
    "docs/reference/data.md": ("", r"Batch torch\.Size\(\[2, 8\]\) torch\.bfloat16"),
    "docs/guides/pages.md": ("import numpy, torch, towline", "True"),
    "docs/operations/monitoring.md": ("", "1073741824"),
    "docs/operations/rdma.md": ("import towline; kv_cache = bytearray(4096)", "(un)?available: .*"),
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page):
    (code,), (given, printed) = blocks(page, "python"), EXAMPLES[page]
    assert re.fullmatch(printed, run_script(f"{given}\n{code}", prefix=in_namespace(), is_tidy=True))


@pytest.mark.parametrize("first", ["sender", "reader"])
def test_the_example_of_the_readme_runs_as_two_processes(first):
    both = """
        import subprocess, sys
        first = subprocess.Popen([sys.executable, "-c", sys.argv[1]], stdout=subprocess.PIPE)
        try:
            first.stdout.readline()
            subprocess.run([sys.executable, "-c", sys.argv[2]], check=True)
            print(first.communicate(timeout=30)[0].decode())
        finally:
            first.kill()
        sys.exit(first.returncode)
    """
    sender, reader = blocks("README.md", "python")
    # The first process prints a line once it has its node, and only then does the other start.
    early, late = (sender, reader) if first == "sender" else (reader, sender)
    codes = re.sub(r"(towline\.Node\(.*\))", r"\1; print(flush=True)", early), late
    assert run_script(both, *codes, prefix=in_namespace(), is_tidy=True) == "torch.Size([256, 3584]) (16, 16)"


def test_no_example_is_left_out():
    assert {str(page.relative_to(ROOT)) for page in PAGES if blocks(page, "python")} == {
        *EXAMPLES,
        "README.md",
        "docs/operations/cuda.md",
        "docs/integrations/ray.md",
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_commands_have_real_options_and_scripts(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\w+=\S+ )*towline (.*?)(?: &)?$", text, re.M):
        assert _parser().parse_args(shlex.split(line, comments=True)).run
    for script, word in re.findall(r"\b(scripts/[\w.-]*\w)( [a-z][a-z-]*(?![\w/-]))?", page.read_text()):
        assert (ROOT / script).exists(), script
        assert not word or f"#   {script}{word}" in (ROOT / script).read_text(), f"{script}{word}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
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


def test_all_statistics_errors_and_causes_are_explained(source):
    assert first_column("operations/monitoring.md", "Statistics") == set(source.stats())
    errors = {name for name in towline.__all__ if getattr(towline, name) in towline.Error.__subclasses__()}
    assert first_column("reference/api.md", "Errors") == errors | {
        "EndOfStream",
        "EOFError",
        "TimeoutError",
        "ValueError",
    }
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
