import subprocess
import sys

from tests.helpers import ROOT


def test_the_config_reference_is_up_to_date():
    result = subprocess.run(
        [sys.executable, ROOT / "scripts/config-reference", "--check"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
