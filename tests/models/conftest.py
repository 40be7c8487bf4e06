import pytest
import torch

from tests.support.kernels import DEVICE_TYPE


@pytest.fixture(params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def noise(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape, device=DEVICE_TYPE).to(request.param)
