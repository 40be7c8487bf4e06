"""Named columns for the integer input of a stage."""

from typing import Generic, TypeVar

from msgspec import Struct
from msgspec.structs import astuple
from torch import Tensor

from cuda_cache.arena import TensorSpec
from cuda_cache.stage import make_int_spec

Column = TypeVar("Column", int, Tensor)


class StageRow(Struct, Generic[Column], gc=False):
    """A row whose fields are its columns, in order. In a padding row, every column is 0.

    The host fills one with integers and packs it. A stage function fills one with the columns of
    its input, each a tensor of shape [rows].
    """

    @classmethod
    def make_spec(cls) -> TensorSpec:
        return make_int_spec(len(cls.__struct_fields__))

    def pack(self) -> tuple[int, ...]:
        """Return a plain tuple, which NumPy converts faster than a named tuple."""
        return astuple(self)


class PositionRow(StageRow[Column]):
    """One token of a sequence."""

    kv_offset: Column
    position: Column
