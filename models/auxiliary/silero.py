"""The Silero VAD network, in fp32."""

from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from cuda_cache.memory import MemoryScope
from models.audio.gain import FULL_SCALE
from models.layers.linear import Linear
from models.layers.weights import Weights

VAD_WINDOW_SAMPLES = 512  # for each speech probability
VAD_CONTEXT_SAMPLES = 64  # before a window, which the network also reads
LSTM_WIDTH = 128
FFT_SIZE, HOP_SAMPLES = 256, 128
# The input frames and the stride of each convolution.
CONVOLUTIONS = {"conv1": (4, 1), "conv2": (4, 2), "conv3": (2, 2), "conv4": (1, 1)}


class Silero:
    def __init__(self, memory: MemoryScope) -> None:
        # Importing the package would limit torch to one thread, so only its weights are read.
        spec = find_spec("silero_vad")
        assert spec and spec.origin
        path = Path(spec.origin).parent / "data" / "silero_vad_16k.safetensors"
        weights = Weights(load_file(path), memory, precision=torch.float32)
        self._stft_basis = weights.load_tensor(weights["stft_conv.weight"].flatten(1).T)
        self._layers = [
            _load_conv_as_linear(weights / name, frame_count, stride)
            for name, (frame_count, stride) in CONVOLUTIONS.items()
        ]
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        self._lstm_weights = [weights.load_tensor(f"lstm_cell.{name}") for name in names]
        self._classifier = _load_conv_as_linear(weights / "final_conv", frame_count=1, stride=1)

    def __call__(self, windows: Tensor, initial_state: Tensor) -> tuple[Tensor, Tensor]:
        """Run on the output of `split_windows`, from an LSTM state of [batch, 2, LSTM_WIDTH].

        Return the speech probabilities [batch, windows], and the state after each window
        [batch, windows, 2, LSTM_WIDTH].
        """
        padded = F.pad(windows, (0, VAD_CONTEXT_SAMPLES), "reflect")
        frames = padded.unfold(2, FFT_SIZE, HOP_SAMPLES).contiguous()
        x = torch.hypot(*(frames @ self._stft_basis).chunk(2, dim=-1)).flatten(2)
        for layer in self._layers:
            x = layer(x).relu_()
        state = (initial_state[:, 0].contiguous(), initial_state[:, 1].contiguous())
        hidden_and_cell_states: list[Tensor] = []
        for window in x.unbind(1):
            state = torch.lstm_cell(window, state, *self._lstm_weights)
            hidden_and_cell_states += state
        states = torch.stack(hidden_and_cell_states, 1).unflatten(1, (-1, 2))
        return self._classifier(states[:, :, 0].relu()).sigmoid().squeeze(2), states


def split_windows(pcm: Tensor) -> Tensor:
    """int16 [batch, context + samples] -> float [batch, windows, context + VAD_WINDOW_SAMPLES]"""
    size = VAD_CONTEXT_SAMPLES + VAD_WINDOW_SAMPLES
    return (pcm / FULL_SCALE).unfold(1, size, VAD_WINDOW_SAMPLES)


def _load_conv_as_linear(conv: Weights, frame_count: int, stride: int) -> Linear:
    """Express a convolution over a few frames as one matrix, with both sides [frame, channel]."""
    weight = conv["weight"].double()
    channel_count, kernel_size = weight.shape[1:]
    impulses = torch.eye(frame_count * channel_count).to(weight)
    impulses = impulses.view(-1, frame_count, channel_count)
    responses = F.conv1d(impulses.mT, weight, stride=stride, padding=kernel_size // 2).mT
    return conv.create_linear(responses.flatten(1).T, conv["bias"].repeat(responses.shape[1]))
