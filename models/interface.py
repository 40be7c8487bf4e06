"""The interface between the engine and a model family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch

from cuda_cache.arena import Pool
from models.auxiliary.interface import AuxiliaryModels
from models.config import ModelConfig
from models.context import LoadedModel, ModelContext
from models.loading.checkpoint import Checkpoint
from models.redecoding.language_routing import FallbackModel, LanguageRouter
from models.stream import Stream, StreamListener
from models.types import DecodeOptions, ModelInfo

# (float samples, options, the live chunk_ms or None for a file) -> text
ReferenceFunction = Callable[[np.ndarray, DecodeOptions, int | None], str]


class Model(LoadedModel, ABC):
    """A speech recognizer. The engine opens and feeds streams, and runs the context's queues."""

    info: ModelInfo
    live_pools: Sequence[Pool] = ()  # every live stream needs a row of each, which limits streams
    # The engine gives a model's `language_router` the `fallback_model` of the next model with one.
    language_router: LanguageRouter | None = None
    fallback_model: FallbackModel | None = None

    @abstractmethod
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: ModelConfig,
        context: ModelContext,
        auxiliary: AuxiliaryModels,
    ) -> None:
        """Load the weights, and declare pools, stages and queues in `context`.

        The pools are sized afterwards, when every model has declared its own.
        """
        super().__init__(context)

    @abstractmethod
    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        """Start a live turn, or with `is_live` false, a file chunk."""

    @staticmethod
    @abstractmethod
    def load_reference(checkpoint: Checkpoint, torch_device: torch.device) -> ReferenceFunction:
        """Load the same checkpoint with transformers in fp32, for `keel check`."""
