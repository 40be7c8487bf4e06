"""Compares a Triton kernel with its PyTorch reference. On a CPU, Triton interprets the kernel."""

import torch

from tests.support.model_harness import compute_relative_error

DEVICE_TYPE = "cuda" if torch.cuda.is_available() else "cpu"


def is_float_tensor(value):
    return torch.is_tensor(value) and value.is_floating_point()


def assert_kernel_matches(ops, kernels, name, *arguments):
    """Compare the output of the operation `name`, and its in-place updates, with fp32 PyTorch."""
    dtype = [*filter(is_float_tensor, arguments)][-1].dtype
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    copies = [value.float().clone() if is_float_tensor(value) else value for value in arguments]
    expected = getattr(ops, name).__wrapped__(*copies)
    actual = getattr(kernels, name)(*arguments)
    assert actual.shape == expected.shape
    assert compute_relative_error(actual, expected) < tolerance
    for argument, copy in zip(arguments, copies):
        if is_float_tensor(argument) and len(argument) > 1:
            first_row = 1 if argument.dim() == 3 else 0  # row 0 of a ring buffer is scratch
            assert compute_relative_error(argument[first_row:], copy[first_row:]) < tolerance
