"""A state dict that reads each tensor on access, for checkpoints too large to keep resident."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from safetensors import safe_open
from torch import Tensor


class LazyTensors(Mapping[str, Tensor]):
    """The tensors of safetensors files. Raises OSError or SafetensorError for an unreadable file.

    The files are not memory-mapped: every page that was read would count towards RSS until the
    whole model had loaded.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        files = [safe_open(path, "pt", backend="pread") for path in paths]
        self._file_by_name = {name: file for file in files for name in file.offset_keys()}

    def __getitem__(self, name: str) -> Tensor:
        return self._file_by_name[name].get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._file_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_by_name)

    def __len__(self) -> int:
        return len(self._file_by_name)
