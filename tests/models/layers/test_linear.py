import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from models.layers.linear import Linear
from models.layers.norm import RmsNorm
from tests.support.kernels import DEVICE_TYPE

MEASURE_RSS_GROWTH_SCRIPT = """
import psutil, torch
from models.layers.linear import Linear

layer, rss_bytes = Linear(torch.ones(512, 512)), []
for row_count in range(1000, 0, -1):
    layer(torch.ones(row_count, 512))
    rss_bytes.append(psutil.Process().memory_info().rss)
print(rss_bytes[-1] - rss_bytes[200])
"""


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 70), st.integers(1, 70))
def test_prepacked_linear_matches_pytorch_on_strided_input(batch_shape, in_features, out_features):
    torch.manual_seed(0)
    weight, bias = torch.randn(out_features, in_features), torch.randn(out_features)
    x = torch.randn(*batch_shape, 2 * in_features)[..., ::2]
    expected = F.linear(x, weight, bias)
    assert Linear(weight, bias)(x).allclose(expected, atol=1e-4)
    assert Linear(weight, bias).forward_without_bias(x).allclose(expected - bias, atol=1e-4)
    residual = bias.repeat(x[..., 0].numel(), 1)
    Linear(weight).accumulate(residual, x.flatten(0, -2))
    assert residual.allclose(expected.flatten(0, -2), atol=1e-4)


@pytest.mark.parametrize("token_count", [1, 2, 5])
def test_fused_operations_match_their_float64_definitions(token_count):
    torch.manual_seed(0)
    shapes = [(token_count, 96), (96,), (44, 96), (token_count, 44)]
    x, scale, weight, residual = (torch.randn(shape, device=DEVICE_TYPE) / 4 for shape in shapes)
    layer, norm = Linear(weight), RmsNorm(scale=scale, epsilon=1e-6)
    product = x.double() @ weight.double().T
    normalized = x.double() * (x.double().square().mean(1, keepdim=True) + 1e-6).rsqrt() * scale
    gate_up = normalized @ weight.double().T
    gate, up = gate_up.chunk(2, dim=1)
    expected_residual = residual + product

    layer.accumulate(residual, x)
    for actual, expected in [
        (residual, expected_residual),
        (layer.forward_gelu(x), product * (1 + (product / 2**0.5).erf()) / 2),
        (layer.forward_normalized(x, norm), gate_up),
        (layer.forward_swiglu(x, norm), gate * gate.sigmoid() * up),
    ]:
        torch.testing.assert_close(actual, expected.float())


def test_memory_is_bounded_when_no_input_shape_repeats():
    output = subprocess.check_output([sys.executable, "-c", MEASURE_RSS_GROWTH_SCRIPT])
    assert int(output) < 32 << 20
