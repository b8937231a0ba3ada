import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_imports_point_down_the_manuals_table_of_folders():
    page = (ROOT / "docs" / "contributing.md").read_text()
    rows = [re.findall(r"`(\w+)`", cell) for cell in re.findall(r"^\| (`.*?) \|", page, re.M)]
    order = [folder for row in rows for folder in row]
    for file in ROOT.glob("gpytorch_dignet/*/*.py"):
        imported = set(re.findall(r"^\s*from \.\.(\w+)", file.read_text(), re.M))
        assert imported <= set(order[order.index(file.parent.name) + 1 :]), file
