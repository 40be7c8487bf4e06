"""Dispatches a function in an `ops` module to its namesake in the sibling `kernels` module."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def dispatch_to_kernel(reference: Callable[P, T]) -> Callable[P, T]:
    """Use the Triton kernel if the first argument is a CUDA tensor. Only that imports Triton."""

    @functools.cache
    def import_kernel() -> Callable[P, T]:
        package = reference.__module__.rpartition(".")[0]
        return getattr(importlib.import_module(f"{package}.kernels"), reference.__name__)

    @functools.wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
        first_tensor: Any = args[0]
        return (import_kernel() if first_tensor.is_cuda else reference)(*args, **kwargs)

    return dispatch
