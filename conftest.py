from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of reference checkpoints and texts that may lie beside the clone."""
    path = Path(__file__).resolve().parents[1] / "shared"
    if not (path / "checkpoints").is_dir():
        pytest.skip("the reference checkpoints and texts are not beside this clone")
    return path


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
