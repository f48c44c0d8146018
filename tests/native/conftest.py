import pytest
import torch

from qwen_runtime.runners.native import library


@pytest.fixture(params=library.instruction_sets())
def instruction_set(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
