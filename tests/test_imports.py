import re

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("package", ["model", "kernels", "data"])
def test_knows_nothing_of_ranks(package):
    files = list((ROOT / "llmtrain" / package).rglob("*.py"))
    assert files
    assert [file.name for file in files if re.search(r"torch(\.| import .*)distributed", file.read_text())] == []
