import os
import subprocess
import sys
from pathlib import Path

import pytest

import checks

PLUGINS = Path(__file__).with_name("plugins")
sys.path.append(str(PLUGINS))


@pytest.fixture
def run_check():
    return checks.run_check


@pytest.fixture
def python(tmp_path):
    """Run Python with some modules of plugins/ installed by entry point."""

    def run(*arguments, plugins=("installed",), **variables):
        info = tmp_path / "site" / "planted-1.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: planted\nVersion: 1\n")
        points = "".join(f"{name} = planted_{name}\n" for name in plugins)
        (info / "entry_points.txt").write_text(f"[qbackends]\n{points}")
        path = [str(info.parent), str(PLUGINS), *filter(None, [os.environ.get("PYTHONPATH")])]
        return subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(path), **variables},
            input="",
            capture_output=True,
            text=True,
        )

    return run
