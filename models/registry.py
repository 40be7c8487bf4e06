"""Maps a checkpoint to the class that serves it."""

from models.auxiliary.interface import Aligner
from models.conformer.nemo_checkpoint import is_cache_aware
from models.context import ModelContext
from models.families.nemotron.model import Nemotron
from models.families.parakeet.model import Parakeet
from models.families.qwen.aligner import ForcedAligner
from models.families.qwen.model import Qwen
from models.families.whisper.model import Whisper
from models.interface import Model
from models.loading.checkpoint import Checkpoint, CheckpointError

# Keyed by the `model_type` in config.json.
MODEL_CLASSES: dict[str, type[Model]] = {
    "nemotron_asr_streaming": Nemotron,
    "nemotron3_5_asr": Nemotron,
    "parakeet_ctc": Parakeet,
    "parakeet_rnnt": Parakeet,
    "parakeet_tdt": Parakeet,
    "qwen3_asr": Qwen,
    "whisper": Whisper,
}


def get_model_class(checkpoint: Checkpoint) -> type[Model]:
    if checkpoint.nemo_path:
        return Nemotron if is_cache_aware(checkpoint) else Parakeet
    if (model_type := checkpoint.model_type) not in MODEL_CLASSES:
        raise CheckpointError(
            f"{checkpoint.name} is of type {model_type}; "
            f"Keel serves {', '.join(MODEL_CLASSES)} and .nemo files"
        )
    return MODEL_CLASSES[model_type]


def load_aligner(checkpoint: Checkpoint, context: ModelContext) -> Aligner:
    return ForcedAligner(checkpoint, context)
