"""The description of a FastConformer, independent of its checkpoint format."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from models.loading.tokenizer import Tokenizer

# Decoder type -> a tensor that only that head has, in order of preference.
HEAD_TENSOR_NAMES = {"rnnt": "joint.head.weight", "ctc": "ctc_head.weight"}
PROMPT_TENSOR_NAME = "prompt_projector.linear_1.weight"  # only in language-prompted models


@dataclass(frozen=True, kw_only=True)
class ConformerConfig:
    """The hyperparameters that cannot be derived from the shapes of the tensors."""

    # Attention's left context for each supported chunk size. It is empty for a full-context model.
    left_context_frames: dict[int, int] = field(default_factory=dict)
    encoder_layer_count: int
    mel_bin_count: int
    fft_size: int
    preemphasis: float
    scales_input: bool  # whether the subsampling output is multiplied by sqrt(width)
    blank_id: int
    predictor_layer_count: int
    max_symbols_per_frame: int
    durations: tuple[int, ...] = ()  # in frames, for each duration output of a TDT joint network
    # By locale. It is empty unless the model takes a language prompt.
    prompt_ids: dict[str, int] = field(default_factory=dict)
    default_prompt_id: int = 0
    language: str | None = None  # an ISO 639 code, if the model is known to be monolingual


@dataclass(frozen=True, kw_only=True)
class ConformerCheckpoint:
    """The contents of a checkpoint, in host memory."""

    config: ConformerConfig
    tensors: Mapping[str, Tensor]  # with transformers' names
    tokenizer: Tokenizer

    @property
    def decoder_types(self) -> list[str]:
        """The heads that the checkpoint has, with the default first."""
        return [
            decoder_type
            for decoder_type, tensor_name in HEAD_TENSOR_NAMES.items()
            if tensor_name in self.tensors
        ]
