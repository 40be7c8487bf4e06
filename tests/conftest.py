import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from cuda_cache.cuda import CudaDevice
from cuda_cache.device import Device

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")

torch.set_grad_enabled(False)
torch.backends.cudnn.allow_tf32 = False  # reference models must compute in true fp32
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device_type(request):
    return request.param


@pytest.fixture(scope="module")
def device(device_type):
    """A device with the precision that a server would use."""
    return Device() if device_type == "cpu" else CudaDevice()


@pytest.fixture(autouse=True)
def _reset_allocator_limit():
    yield
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
