import pytest


@pytest.fixture(autouse=True)
def seeded():
    try:
        import torch
    except ImportError:
        return
    torch.manual_seed(0)
