import pytest
import torch
import torch.nn.functional as F

from models.layers import int8
from models.layers.linear import Int8Linear, Linear
from models.layers.norm import RmsNorm
from tests.support.model_harness import compute_relative_error

pytestmark = pytest.mark.skipif(not int8.is_int8_supported(), reason="int8 requires an x86-64 CPU")

MAX_RELATIVE_ERROR = 0.02


@pytest.fixture(autouse=True, params=[int8.OnednnMatmul, int8.FbgemmMatmul])
def matmul_class(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(int8, "select_matmul_class", lambda: request.param)
    return request.param


@pytest.mark.parametrize("batch_shape", [(), (1,), (7,), (3, 50)])
@pytest.mark.parametrize("in_features, out_features", [(1, 16), (67, 33), (1100, 300)])
def test_linear_approximates_fp32_on_strided_input(batch_shape, in_features, out_features):
    weight, bias = torch.randn(out_features, in_features), torch.randn(out_features)
    x = torch.randn(*batch_shape, 2 * in_features)[..., ::2]
    layer, original_x = Int8Linear(weight, bias), x.clone()
    for actual, expected in [
        (layer(x), F.linear(x, weight, bias)),
        (layer.forward_without_bias(x), F.linear(x, weight)),
    ]:
        assert actual.shape == expected.shape
        assert compute_relative_error(actual, expected) < MAX_RELATIVE_ERROR
    assert x.equal(original_x)


def test_linear_accepts_empty_batch():
    assert Int8Linear(torch.randn(16, 8))(torch.empty(0, 8)).shape == (0, 16)


def test_fused_operations_approximate_fp32():
    weight, x, residual = torch.randn(44, 96) / 8, torch.randn(5, 96), torch.randn(5, 44)
    norm = RmsNorm(scale=torch.randn(96), epsilon=1e-6)

    def run_fused_operations(layer):
        total = residual.clone()
        layer.accumulate(total, x)
        normalized, swiglu = layer.forward_normalized(x, norm), layer.forward_swiglu(x, norm)
        return total, layer.forward_gelu(x), normalized, swiglu

    results = zip(run_fused_operations(Int8Linear(weight)), run_fused_operations(Linear(weight)))
    for actual, expected in results:  # SwiGLU multiplies two outputs, so their errors add
        assert compute_relative_error(actual, expected) < 2 * MAX_RELATIVE_ERROR


@pytest.mark.parametrize("row_count", [1, 4, 100])
@pytest.mark.parametrize("in_features", [64, 1027])
def test_matmul_does_not_saturate_on_extreme_values(matmul_class, row_count, in_features):
    weight = torch.randint(-1, 2, (48, in_features)).float()
    weight[0], weight[1] = 1, -1
    weight[2] = torch.tensor([1.0, 0, 0, 1, 0, 1, 1, 0]).repeat(in_features)[:in_features]
    x = torch.randint(0, 2, (row_count, in_features)) * 254.0 - 127
    x[0] = 127
    values, _ = int8.quantize_weight(weight)
    assert matmul_class(values, torch.ones(48))(x.clone()).equal(x @ values.float().T)


def test_quantized_column_pairs_fit_in_int16():
    """Covers saturation on a CPU with VNNI, where the products themselves cannot show it."""
    values, _ = int8.quantize_weight(torch.cat([torch.randn(500, 64), torch.ones(1, 64)]))
    for same_sign_values in (values.int().clamp(min=0), values.int().clamp(max=0)):
        pair_sums = same_sign_values.unflatten(1, (-1, 2)).sum(2)
        assert 255 * pair_sums.abs().max() <= torch.iinfo(torch.int16).max


def test_row_result_is_independent_of_other_rows():
    layer, x = Int8Linear(torch.randn(64, 200), torch.randn(64)), torch.randn(40, 200)
    x[1] *= 1e6
    x[2], x[3] = torch.nan, torch.inf
    batched = layer(x)
    for index in (0, 1, 4, 39):
        assert batched[index].equal(layer(x[index : index + 1])[0])


def test_zero_rows_and_infinite_bias_give_exact_results():
    weight, bias, x = torch.randn(16, 32), torch.randn(16), torch.randn(2, 32)
    weight[10:], bias[10:], x[0] = 0, -torch.inf, 0
    output = Int8Linear(weight, bias)(x)
    assert output[0].equal(bias)
    assert output[1, 10:].isneginf().all()
