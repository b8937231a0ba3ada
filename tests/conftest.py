import pytest
import torch
from hypothesis import settings

from gpytorch_dignet.primitives import runtime

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


@pytest.fixture
def torch_forms(monkeypatch):
    """Call this to run the code that serves other devices, on the CPU."""
    return lambda: monkeypatch.setattr(runtime, "is_compiled", lambda tensor: False)
