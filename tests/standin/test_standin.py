"""Run the tests under ``inside/`` on the stand-in accelerator, in a process of their own.

To run or debug some of them, name them: ``pytest tests/standin/inside -k lora``.
"""

from pathlib import Path

import pytest
from torch.utils import backend_registration

from helpers import needs_transformers_5, run_python


def test_on_the_stand_in_accelerator(tmp_path):
    needs_transformers_5()
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        pytest.skip("this torch takes no device backend written in Python")
    inside = Path(__file__).with_name("inside")
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inside"]
    result = run_python("-m", "pytest", inside, *options, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 0, result.stdout + result.stderr
