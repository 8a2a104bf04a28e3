import re
import subprocess
import sys


def test_demo_prints_the_moments_and_overwrites_nothing(tmp_path):
    (tmp_path / "tmjax_bod.png").write_text("mine")
    output = subprocess.run(
        [sys.executable, "-m", "tmjax"], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    pairs = re.findall(r"theta\d +(\S+) +(\S+)", output)
    assert len(pairs) == 4 and all(abs(float(fitted) - float(known)) < 0.015 for fitted, known in pairs)
    assert (tmp_path / "tmjax_bod.png").read_text() == "mine"
    assert (tmp_path / "tmjax_bod_1.png").read_bytes().startswith(b"\x89PNG")
