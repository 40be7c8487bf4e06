"""Reads a `.nemo` file without NeMo. It runs no code from the file, and extracts nothing."""

import io
import pickle
import re
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath

import torch
import yaml
from torch import Tensor

from models.conformer.config import PROMPT_TENSOR_NAME, ConformerCheckpoint, ConformerConfig
from models.conformer.nemo_config import CacheAwareConfig, NemoConfig, parse_nemo_config
from models.loading.checkpoint import Checkpoint, CheckpointError
from models.loading.tokenizer import SentencePieceTokenizer

# A pattern in NeMo's tensor names -> its replacement in transformers' names, applied in order.
TENSOR_RENAMES = {
    r"pre_encode\.conv\.0\.": "subsampling.conv_in.",
    r"pre_encode\.conv\.2\.": "subsampling.layers.0.depthwise_conv.",
    r"pre_encode\.conv\.3\.": "subsampling.layers.0.pointwise_conv.",
    r"pre_encode\.conv\.5\.": "subsampling.layers.1.depthwise_conv.",
    r"pre_encode\.conv\.6\.": "subsampling.layers.1.pointwise_conv.",
    r"pre_encode\.out\.": "subsampling.linear.",
    r"batch_norm": "norm",
    r"linear_([qkv])\.": r"\1_proj.",
    r"linear_out": "o_proj",
    r"linear_pos": "relative_k_proj",
    r"pos_bias": "bias",
    r"prediction\.embed": "embedding",
    r"prediction\.dec_rnn\.": "",
    r"^joint\.enc": "encoder_projector",
    r"^joint\.pred": "decoder.decoder_projector",
    r"joint_net\.\d": "head",  # the index depends on whether training used dropout
    r"^(ctc_)?decoder\.decoder_layers\.0": "ctc_head",
    r"prompt_kernel\.0": "prompt_projector.linear_1",
    r"prompt_kernel\.2": "prompt_projector.linear_2",
}
ARCHIVE_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    tarfile.TarError,
    yaml.YAMLError,
    zlib.error,
)
DEFAULT_FFT_SIZE = 512
DEFAULT_MAX_SYMBOLS_PER_FRAME = 10


def is_cache_aware(checkpoint: Checkpoint) -> bool:
    """Read only the configuration in `checkpoint.nemo_path`. Raises `CheckpointError`."""
    with _open_archive(checkpoint) as archive:
        return isinstance(_read_config(checkpoint.name, archive), CacheAwareConfig)


def load_nemo_checkpoint(checkpoint: Checkpoint) -> ConformerCheckpoint:
    """Read `checkpoint.nemo_path`. Raises `CheckpointError` if it is invalid or unsupported."""
    with _open_archive(checkpoint) as archive:
        nemo_config = _read_config(checkpoint.name, archive)
        tokenizer = SentencePieceTokenizer(_read_member(archive, nemo_config.tokenizer.model_path))
        tensors = _load_tensors(_read_member(archive, "model_weights.ckpt"))
    config = _convert_config(
        nemo_config, blank_id=tokenizer.size, is_prompted=PROMPT_TENSOR_NAME in tensors
    )
    return ConformerCheckpoint(config=config, tensors=tensors, tokenizer=tokenizer)


@contextmanager
def _open_archive(checkpoint: Checkpoint) -> Iterator[tarfile.TarFile]:
    """Open the archive, and convert an error in reading it to `CheckpointError`."""
    try:
        with tarfile.open(checkpoint.nemo_path) as archive:
            yield archive
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"the weights of {checkpoint.name} contain objects other than tensors, "
            "and loading those could run code"
        ) from None
    except ARCHIVE_ERRORS as error:
        reason = str(error).partition("\n")[0]
        raise CheckpointError(f"{checkpoint.name} is not a valid .nemo file: {reason}") from error


def _read_config(model_name: str, archive: tarfile.TarFile) -> NemoConfig:
    return parse_nemo_config(model_name, yaml.safe_load(_read_member(archive, "model_config.yaml")))


def _read_member(archive: tarfile.TarFile, path: str) -> bytes:
    """Return the contents of the first regular file that has the base name of `path`."""
    file_name = PurePosixPath(path.removeprefix("nemo:")).name
    for member in archive:
        if member.isfile() and PurePosixPath(member.name).name == file_name:
            return archive.extractfile(member).read()  # type: ignore[union-attr]
    raise FileNotFoundError(f"the archive has no member {file_name}")


def _load_tensors(data: bytes) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in torch.load(io.BytesIO(data), "cpu", weights_only=True).items():
        for pattern, replacement in TENSOR_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return tensors


def _convert_config(config: NemoConfig, *, blank_id: int, is_prompted: bool) -> ConformerConfig:
    prompt_ids = config.model_defaults.prompt_dictionary if is_prompted else {}
    return ConformerConfig(
        left_context_frames=config.left_context_frames,
        encoder_layer_count=config.encoder.n_layers,
        mel_bin_count=config.preprocessor.features,
        fft_size=config.preprocessor.n_fft or DEFAULT_FFT_SIZE,
        preemphasis=config.preprocessor.preemph or 0.0,
        scales_input=config.encoder.xscaling,
        blank_id=blank_id,
        predictor_layer_count=config.decoder.prednet.pred_rnn_layers,
        max_symbols_per_frame=config.decoding.greedy.max_symbols or DEFAULT_MAX_SYMBOLS_PER_FRAME,
        durations=config.durations,
        prompt_ids=prompt_ids,
        default_prompt_id=prompt_ids.get("auto", next(iter(prompt_ids.values()), 0)),
        language=None,
    )
