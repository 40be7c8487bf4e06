"""The auxiliary models that the speech recognizers of an engine share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from models.auxiliary.vad import Vad
from models.context import LoadedModel
from models.types import Word


class Aligner(LoadedModel, ABC):
    """Computes word timestamps for a recognizer that has none."""

    @abstractmethod
    async def align_words(
        self, words: list[Word], samples: np.ndarray, language: str | None
    ) -> bool:
        """Set the start and end of `words` in seconds from the start of the int16 `samples`.

        Return False, with `words` unchanged, if `language` or the length is not supported.
        """


@dataclass(frozen=True, kw_only=True)
class AuxiliaryModels:
    vad: Vad
    aligner: Aligner | None = None

    def get_models(self) -> list[LoadedModel]:
        return [model for model in (self.vad, self.aligner) if model is not None]
