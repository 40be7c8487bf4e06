"""Selects and loads one of a checkpoint's decoding heads."""

from collections.abc import Callable

from models.config import ModelConfig
from models.conformer.config import ConformerCheckpoint, ConformerConfig
from models.conformer.heads.ctc import CtcHead
from models.conformer.heads.head import Head
from models.conformer.heads.tdt import TdtHead
from models.conformer.heads.transducer import TransducerHead
from models.layers.weights import Weights
from models.loading.checkpoint import CheckpointError

HEAD_CLASSES: dict[str, Callable[[Weights, ConformerConfig, float], Head]] = {
    "rnnt": TransducerHead,
    "ctc": CtcHead,
}


def load_head(
    model_name: str, checkpoint: ConformerCheckpoint, weights: Weights, config: ModelConfig
) -> Head:
    """Load the head of `config.decoder_type`, or else the checkpoint's default head."""
    decoder_type = config.decoder_type or next(iter(checkpoint.decoder_types), "rnnt")
    if decoder_type not in checkpoint.decoder_types:
        raise CheckpointError(f"{model_name} has no {decoder_type} head")
    is_tdt = decoder_type == "rnnt" and checkpoint.config.durations
    head_class = TdtHead if is_tdt else HEAD_CLASSES[decoder_type]
    return head_class(weights, checkpoint.config, config.keyword_weight)
