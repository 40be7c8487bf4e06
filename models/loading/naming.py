"""The name under which a model is served. Clients import this, so it does not import torch."""

from pathlib import Path


def get_model_name(source: str) -> str:
    """Return the served name for `source`: a directory's name, a file's stem, or a Hub id."""
    path = Path(source).expanduser().absolute()
    if path.is_dir():
        return path.name
    return path.stem if path.is_file() else source
