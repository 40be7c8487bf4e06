import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager
from models.layers.int8 import is_int8_supported
from models.layers.precision import PrecisionError
from models.layers.weights import Weights
from models.loading.lazy_tensors import LazyTensors
from server.process import MALLOC_ENVIRONMENT
from tests.support.model_harness import compute_relative_error

requires_int8 = pytest.mark.skipif(not is_int8_supported(), reason="int8 requires an x86-64 CPU")

MEASURE_LOADED_RSS_SCRIPT = """
import sys, torch
from safetensors.torch import load_file
from cuda_cache.device import Device
from cuda_cache.memory import MemoryManager
from models.layers.weights import Weights

device = Device()
memory = MemoryManager(device).create_scope("test")
weights = Weights.create(load_file(sys.argv[1]), memory, "8")
layers = [weights.load_residual("norm", str(index)) for index in range(16)]
for layer in layers:
    layer.projection(torch.ones(1, 2048))
del weights
device.trim()
print(device.get_reserved_bytes())
"""


def create_weights(precision, tensors=None, **options):
    memory = MemoryManager(Device()).create_scope("test")
    return Weights.create(tensors or {}, memory, precision, **options)


def create_mock_gpu_scope(dtype):
    device = SimpleNamespace(torch_device=torch.device("cuda", 0), dtype=dtype, name="Test GPU")
    return SimpleNamespace(device=device)


@requires_int8
@pytest.mark.parametrize(
    "precision, is_int8_validated, dtype, is_int8",
    [
        ("auto", False, torch.float32, False),
        ("auto", True, torch.float32, True),
        ("fp32", True, torch.float32, False),
        ("16", True, torch.bfloat16, False),
        ("8", False, torch.float32, True),
    ],
)
def test_create_selects_cpu_formats(precision, is_int8_validated, dtype, is_int8):
    weights = create_weights(precision, is_int8_validated=is_int8_validated, prefers_float16=True)
    assert ((weights / "layer").dtype, (weights / "layer").is_int8) == (dtype, is_int8)


@pytest.mark.parametrize(
    "precision, device_dtype, prefers_float16, dtype",
    [
        ("auto", torch.bfloat16, False, torch.bfloat16),
        ("auto", torch.bfloat16, True, torch.float16),
        ("auto", torch.float32, True, torch.float32),
        ("16", torch.float16, False, torch.float16),
        ("16", torch.bfloat16, True, torch.float16),
        ("fp32", torch.bfloat16, True, torch.float32),
    ],
)
def test_create_selects_gpu_formats(precision, device_dtype, prefers_float16, dtype):
    memory = create_mock_gpu_scope(device_dtype)
    weights = Weights.create(
        {}, memory, precision, is_int8_validated=True, prefers_float16=prefers_float16
    )
    assert (weights.dtype, weights.is_int8) == (dtype, False)


def test_create_rejects_int8_on_gpu():
    with pytest.raises(PrecisionError, match="requires an x86-64 CPU, not Test GPU"):
        Weights.create({}, create_mock_gpu_scope(torch.bfloat16), "8")


def test_create_never_selects_int8_on_arm(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert not create_weights("auto", is_int8_validated=True).is_int8
    with pytest.raises(PrecisionError, match="not aarch64"):
        create_weights("8")


@requires_int8
def test_int8_layer_is_charged_for_values_scales_and_bias():
    weights = create_weights("8")
    weights.create_linear(torch.randn(32, 100), torch.randn(32))
    assert weights.memory.weight_bytes == 32 * 100 + 32 * 4 + 32 * 4


@requires_int8
def test_with_float_layers_does_not_quantize():
    weight, x = torch.randn(32, 100), torch.randn(3, 100)
    layer = create_weights("8").with_float_layers().create_linear(weight)
    assert compute_relative_error(layer(x), x @ weight.T) < 1e-5


@pytest.mark.parametrize(
    "precision, max_error", [("fp32", 0), pytest.param("8", 0.02, marks=requires_int8)]
)
@torch.no_grad()
def test_lstm_cell_matches_pytorch(precision, max_error):
    torch.manual_seed(0)
    reference = torch.nn.LSTMCell(24, 40)
    tensors = {f"lstm.{name}_l1": tensor for name, tensor in reference.state_dict().items()}
    lstm_cell = (create_weights(precision, tensors) / "lstm").load_lstm_cell("_l1")
    actual = expected = (torch.zeros(3, 40), torch.zeros(3, 40))
    for x in torch.randn(10, 3, 24):
        actual, expected = lstm_cell(x, *actual), reference(x, expected)
        assert compute_relative_error(torch.stack(actual), torch.stack(expected)) <= max_error


@requires_int8
def test_loading_leaves_neither_checkpoint_pages_nor_temporaries_resident(tmp_path, monkeypatch):
    tensors = {f"{index}.weight": torch.ones(2048, 2048) for index in range(16)}
    tensors |= {"norm.weight": torch.ones(2048), "norm.bias": torch.zeros(2048)}
    save_file(tensors, tmp_path / "model.safetensors")
    for name, value in MALLOC_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-c", MEASURE_LOADED_RSS_SCRIPT, tmp_path / "model.safetensors"]
    int8_bytes, library_bytes = 16 * 2048 * 2048, 24 << 20
    assert int(subprocess.check_output(command)) < int8_bytes + library_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lazy_tensors_read_shards_without_memory_mapping(tmp_path):
    tensors = {"first": torch.randn(3, 4), "second": torch.randn(5)}
    for name, tensor in tensors.items():
        save_file({name: tensor}, tmp_path / f"{name}.safetensors")
    weights = create_weights("fp32", LazyTensors(tmp_path.glob("*.safetensors")))
    loaded = {name: weights.load_tensor(name) for name in weights.tensors}
    torch.testing.assert_close(loaded, tensors)
    assert "third" not in weights
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_float32_output_layer_keeps_small_differences_between_large_logits(device):
    memory = MemoryManager(device).create_scope("test")
    weights = Weights.create({}, memory, "16")
    # Every value is exact in 16 bits, but the sums, from -1,000 in steps of 0.25, are not.
    weight, bias = torch.zeros(21, 64), torch.arange(21) / 8
    weight[:, 0], weight[:, 1] = -1000, torch.arange(21) / 8
    layer = weights.create_float32_output_layer(weight, bias)
    logits = layer(torch.ones(8, 4, 64, dtype=weights.dtype, device=device.torch_device)).cpu()
    assert torch.equal(logits[..., :21], (torch.arange(21) / 4 - 1000).expand(8, 4, 21))
    assert logits[..., 21:].isneginf().all()
