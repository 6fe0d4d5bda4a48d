import re

from safeguards import ROOT, SAFEGUARDS


def test_each_hook_has_its_tests_and_each_listed_safeguard_its_hook():
    files = [file for file in (ROOT / "src").rglob("*.*") if file.name != "safeguard.h"]
    hooks = {name for file in files for name in re.findall(r"TOWLINE_WITHOUT\((\w+)\)", file.read_text())}
    assert hooks == set(SAFEGUARDS)
