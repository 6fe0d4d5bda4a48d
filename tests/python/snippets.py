"""Finds the Python examples of a Markdown page, and runs them as a reader would.

- Each ```python block is a whole program, and runs on a host that has only loopback.
- Consecutive blocks under one heading whose first lines name files, such as `# sender.py`, run at the same
  time as separate processes.
- A ```text block that follows after at most one paragraph is what they print, in the order of the blocks.
  In it, `...` stands for any text.
- `<!-- tested in PATH -->` on the line before a block leaves that block to the test at PATH.
"""

import contextlib
import dataclasses
import doctest
import re
import subprocess
import sys

from markdown_it import MarkdownIt

from commands import environment
from hosts import Site
from support import wait_until


@dataclasses.dataclass
class Example:
    line: int
    files: dict[str, str]
    output: str | None = None
    tested_in: str | None = None


def examples(markdown):
    found, lines = [], markdown.splitlines()
    has_partners, paragraphs = False, 2
    for token in MarkdownIt().enable("table").parse(markdown):
        if token.type == "heading_open":
            has_partners, paragraphs = False, 2
        elif token.type in ("paragraph_open", "table_open"):
            paragraphs += 1
        elif token.type == "fence" and token.info == "python":
            start = token.map[0]
            name = re.match(r"# ([\w-]+\.py)\b", token.content)
            exempt = re.fullmatch(r"\s*<!-- tested in (\S+) -->", lines[start - 1])
            if not (name and has_partners) or exempt or name[1] in found[-1].files:
                found.append(Example(start + 1, {}, tested_in=exempt and exempt[1]))
            found[-1].files[name[1] if name else "example.py"] = token.content
            has_partners, paragraphs = bool(name and not exempt), 0
        elif token.type == "fence":
            if token.info == "text" and paragraphs <= 1:
                found[-1].output = (found[-1].output or "") + token.content
            paragraphs = 2
    return found


def check(example, folder):
    """Each process must succeed without a warning, and together they must print the example's output."""
    for name, code in example.files.items():
        (folder / name).write_text(code)
    with Site() as site, contextlib.ExitStack() as cleanup:
        processes = {}
        for name in example.files:
            with open(folder / f"{name}.out", "w") as output, open(folder / f"{name}.err", "w") as errors:
                processes[name] = subprocess.Popen(
                    [*site.switch.inside, sys.executable, name],
                    cwd=folder,
                    env=environment(TOWLINE_PREFAULT="0"),
                    stdout=output,
                    stderr=errors,
                )
            cleanup.enter_context(processes[name])
            cleanup.callback(processes[name].kill)

        def is_decided():
            statuses = [process.poll() for process in processes.values()]
            return any(statuses) or None not in statuses  # The partners of a failed process would wait on.

        wait_until(is_decided, pause=0.05)
        for name, process in processes.items():
            errors = (folder / f"{name}.err").read_text()
            assert (process.returncode or 0, errors) == (0, ""), (
                f"{name} has status {process.returncode}: {errors}"
            )
    printed = "".join((folder / f"{name}.out").read_text() for name in example.files)
    if example.output is not None:
        assert doctest.OutputChecker().check_output(example.output, printed, doctest.ELLIPSIS), (
            f"the page shows:\n{example.output}\nbut the example prints:\n{printed}"
        )
