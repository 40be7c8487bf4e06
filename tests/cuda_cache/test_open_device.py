"""`open_device` on a mocked GPU."""

from unittest import mock

import pytest

from cuda_cache import cuda


@pytest.mark.parametrize(
    ("capability", "is_supported"), [((7, 5), False), ((8, 0), True), ((12, 0), True)]
)
def test_gpu_older_than_ampere_opens_with_one_warning(caplog, capability, is_supported):
    with (
        mock.patch.object(cuda, "CudaDevice") as device_class,
        mock.patch("torch.cuda.device_count", return_value=1),
        mock.patch("torch.cuda.get_device_name", return_value="Tesla T4"),
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
    ):
        assert cuda.open_device("cuda") is device_class.return_value
    assert len(caplog.messages) == (0 if is_supported else 1)
    assert is_supported or "Tesla T4 has compute capability 7.5" in caplog.text
