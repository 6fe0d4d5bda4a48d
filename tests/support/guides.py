"""Follows the steps of a guide as a reader would: in one shell, with the commands that the page shows.

Under a heading, a ```python block whose first line names a file, such as `# reader.py`, is saved as that
file, and each ```sh block is run. Each line of a ```text block must be among the lines that the ```sh block
before it has printed. There, `...` stands for any text.
"""

import contextlib
import os
import pathlib
import re
import select
import signal
import subprocess

from markdown_it import MarkdownIt

_GUIDES = pathlib.Path(__file__).parents[2] / "docs" / "guides"
_DONE = b"\0"


def blocks(page, heading):
    """The language and the text of each block from that heading to the next. A step's number is left out."""
    sections, tokens = {}, MarkdownIt().parse((_GUIDES / page).read_text())
    for token, following in zip(tokens, [*tokens[1:], None], strict=True):
        if token.type == "heading_open":
            section = sections[re.sub(r"^\d+\. ", "", following.content)] = []
        elif token.type == "fence":
            section.append((token.info, token.content))
    return sections[heading]


def assert_shows(expected, printed):
    for line in expected.splitlines():
        pattern = ".*".join(map(re.escape, line.split("...")))
        assert re.search(f"^{pattern}$", printed, re.M), f"the guide shows {line!r}, but got:\n{printed}"


class Shell:
    """A bash in `folder`, which ends at the first command that fails. Its jobs end with it."""

    def __init__(self, folder, environment, patience, prefix=()):
        self._folder, self._patience = folder, patience
        self._bash = subprocess.Popen(
            [*prefix, "bash", "-eo", "pipefail"],
            cwd=folder,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )

    def close(self):
        with self._bash, contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)

    def follow(self, page, *headings):
        for heading in headings:
            steps = blocks(page, heading)
            assert steps, f"{page} has no step under {heading!r}"
            for language, text in steps:
                if language == "python":
                    (self._folder / re.match(r"# (\S+\.py)", text)[1]).write_text(text)
                elif language == "sh":
                    printed = self.run(text)
                else:
                    assert_shows(text, printed)

    def run(self, commands):
        """What they print, on both outputs."""
        self._bash.stdin.write(f"{{\n{commands}\n}} </dev/null\nprintf '\\0'\n".encode())
        printed = b""
        while _DONE not in printed:
            if select.select([self._bash.stdout], [], [], self._patience)[0]:
                more = self._bash.stdout.read(1 << 16)
            else:
                raise TimeoutError(f"these commands hang:\n{commands}\n{printed.decode()}")
            if not more:
                raise ChildProcessError(f"these commands failed:\n{commands}\n{printed.decode()}")
            printed += more
        return printed.replace(_DONE, b"").decode()
