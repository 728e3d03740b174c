"""What an editable install hides."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_has_every_package():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("dlio/**/*.py")}
    assert set(setuptools["packages"]) == found | set(setuptools["package-dir"])
