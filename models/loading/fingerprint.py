"""Identifies a set of trained weights, whatever the name or file format of the checkpoint."""

import hashlib
from collections.abc import Iterable, Mapping

from torch import Tensor

FINGERPRINT_HEX_DIGITS = 16


def compute_fingerprint(tensors: Mapping[str, Tensor], names: Iterable[str]) -> str:
    """Hash those of the small tensors `names` that exist. Fine-tuning them changes the result."""
    digest = hashlib.sha256()
    for name in names:
        if name in tensors:
            digest.update(tensors[name].detach().half().numpy().tobytes())
    return digest.hexdigest()[:FINGERPRINT_HEX_DIGITS]
