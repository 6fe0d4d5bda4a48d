import pytest

from safeguards import ROOT, SAFEGUARDS


@pytest.mark.parametrize("safeguard", SAFEGUARDS, ids=lambda safeguard: safeguard.name)
def test_the_list_of_safeguards_still_fits_the_code(safeguard):
    assert "is_removed" in safeguard.switched((ROOT / "src" / safeguard.file).read_text())
