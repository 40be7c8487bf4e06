"""Locates a checkpoint on disk or on the Hugging Face Hub, and reads its files."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError

from models.loading.lazy_tensors import LazyTensors
from models.loading.naming import get_model_name

# A repository often has the same weights in several formats. Only safetensors cannot execute code.
DOWNLOAD_PATTERNS = [
    "*.json",
    "*.txt",
    "*.jinja",
    "*.model",
    "model.safetensors",
    "model-*.safetensors",
]


class CheckpointError(Exception):
    """A checkpoint is missing, damaged or unsupported."""


class _DelayedProgressBar(tqdm):
    """Appears after one second, so that a cached model prints no progress bar."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1})

    def display(self, *args: Any, **kwargs: Any) -> bool:  # `refresh` ignores `delay`
        return time.time() >= self.start_t + self.delay and super().display(*args, **kwargs)


def _download_snapshot(repo_id: str, revision: str | None, on_progress: Callable[[], None]) -> Path:
    """Download the safetensors checkpoint of `repo_id`, or else its `.nemo` files."""

    class ReportingProgressBar(_DelayedProgressBar):
        def update(self, n: float | None = 1) -> bool | None:  # also called on a disabled bar
            if n:
                on_progress()
            return super().update(n)

    def download_files(patterns: list[str]) -> Path:
        return Path(
            snapshot_download(
                repo_id, revision=revision, allow_patterns=patterns, tqdm_class=ReportingProgressBar
            )
        )

    directory = download_files(DOWNLOAD_PATTERNS)
    return directory if any(directory.glob("*.safetensors")) else download_files(["*.nemo"])


@dataclass(frozen=True)
class Checkpoint:
    name: str
    directory: Path
    nemo_path: Path | None = None  # set if the checkpoint is a `.nemo` file

    @classmethod
    def find(
        cls,
        source: str,
        revision: str | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> "Checkpoint":
        """Open a local directory or `.nemo` file, or else download the Hub repository `source`.

        A download gets `revision`, by default the latest, and calls `on_progress` for each block.
        """
        name, path = get_model_name(source), Path(source).expanduser().absolute()
        if path.is_dir():
            return cls._from_directory(name, path)
        if path.is_file():
            return cls(name, path.parent, nemo_path=path)
        if path.suffix == ".nemo":
            raise CheckpointError(f"there is no file {source}")
        try:
            directory = _download_snapshot(source, revision, on_progress)
        except Exception as error:  # the Hub client also lets its HTTP library's errors through
            reason = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            raise CheckpointError(
                f"{source} is not a directory, and its Hugging Face Hub download failed: {reason}"
            ) from error
        return cls._from_directory(name, directory)

    @classmethod
    def _from_directory(cls, name: str, directory: Path) -> "Checkpoint":
        nemo_paths = (
            [] if any(directory.glob("*.safetensors")) else sorted(directory.glob("*.nemo"))
        )
        if len(nemo_paths) > 1:
            raise CheckpointError(f"{name} has several .nemo files: name one, like {nemo_paths[0]}")
        return cls(name, directory, *nemo_paths)

    @property
    def revision(self) -> str | None:
        """The commit hash, if the checkpoint is in the Hub's cache."""
        return self.directory.name if self.directory.parent.name == "snapshots" else None

    @property
    def model_type(self) -> str | None:
        return "nemo" if self.nemo_path else self.read_json("config.json").get("model_type")

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.directory / name).read_bytes())
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {name} of {self.name}: {error}") from error

    @cached_property
    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.directory)

    @cached_property
    def generation_config(self) -> Any:
        if (self.directory / "generation_config.json").exists():
            return transformers.GenerationConfig.from_pretrained(self.directory)
        return transformers.GenerationConfig.from_model_config(self.config)

    def open_tensors(self) -> LazyTensors:
        """Return the stored tensors under their stored names, without reading them yet."""
        paths = sorted(self.directory.glob("model*.safetensors"))
        if not paths:
            raise CheckpointError(f"{self.name} has no model.safetensors")
        try:
            return LazyTensors(paths)
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the weights of {self.name}: {error}") from error

    def load_model(self, architecture: str, **kwargs: Any) -> Any:
        """Load the transformers class `architecture`, which handles shards and tied weights."""
        try:
            model, loading_info = getattr(transformers, architecture).from_pretrained(
                self.directory, use_safetensors=True, output_loading_info=True, **kwargs
            )
        except (OSError, SafetensorError) as error:
            raise CheckpointError(f"cannot read the weights of {self.name}: {error}") from error
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise CheckpointError(
                f"{self.name} lacks {len(missing_keys)} tensors, such as {missing_keys[0]}"
            )
        return model
