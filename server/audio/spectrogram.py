"""Spectrograms of a file's channels, and a test of whether one channel is a copy of another.

A copy may be attenuated, delayed, filtered or reverberant, so only powers are compared. Speech is
sparse in time and frequency: a second voice has most of its power in cells that the first lacks.
"""

from functools import cached_property

import numpy as np

from models.types import SAMPLE_RATE

HOP_SAMPLES = 256
FRAME_SECONDS = HOP_SAMPLES / SAMPLE_RATE
FFT_WINDOW = np.hanning(2 * HOP_SAMPLES).astype(np.float32)
SPEECH_BINS = slice(4, 124)  # 125 to 3,875 Hz, which telephone audio also has
BINS_PER_BAND = 2
MIN_POWER = 1e-7  # of a cell; about that of 16-bit quantisation noise
NOISE_QUANTILE = 0.1
NOISE_MARGIN = 10.0  # over that quantile; stationary noise stays below it
MIN_RELATIVE_POWER = 1e-3  # of the loudest frame, for a frame to be active
SMOOTHING_FRAMES = 13  # about a syllable

MAX_DELAY_FRAMES = round(1.0 / FRAME_SECONDS)
MIN_COPY_CORRELATION = 0.07  # of the onsets
REVERBERATION_DECAY_PER_FRAME = 0.22  # in log power; 60 dB in 1 s
ACTIVITY_SPAN_FRAMES = 25  # around an active frame, where a copy may be audible
STRONG_CELL_QUANTILE = 0.9
GAIN_QUANTILE = 0.3  # below the median, because double talk only raises the ratio
GAIN_MARGIN = 6.0
MAX_COPY_GAIN = 6.0  # with the margin; far louder audio is the original, not the copy
MAX_COPY_RESIDUAL = 0.3  # the fraction of a frame's power that the original may leave unexplained
MAX_EQUAL_DIFFERENCE = 0.25  # as a fraction of a cell's power
MIN_EQUAL_FRACTION = 0.95  # for a copy at any time, such as an announcement to both sides of a call


class Spectrogram:
    """The power of `samples`, [samples], in frames of HOP_SAMPLES.

    `power` and `foreground`, which excludes stationary noise, are [frames, bands]. `envelope` is
    the smoothed foreground power, and it and `is_active` are [frames].
    """

    def __init__(self, samples: np.ndarray) -> None:
        self.power = _compute_band_power(samples)
        noise = _estimate_noise(self.power)
        self.noise_power = float(noise.sum())
        self.foreground = np.where(self.power > NOISE_MARGIN * noise, self.power, np.float32(0))
        frame_power = self.foreground.sum(1)
        self.envelope = smooth_frames(frame_power)
        self.is_active = frame_power > max(
            NOISE_MARGIN * self.noise_power, MIN_RELATIVE_POWER * frame_power.max()
        )
        self._log_power = np.log(self.power + NOISE_MARGIN * noise)

    @cached_property
    def onset_spectrum(self) -> np.ndarray:
        """The FFT over time of the changes in log power, which are scaled to unit norm."""
        onsets = self._log_power[2:] - self._log_power[:-2]
        onsets /= np.linalg.norm(onsets) or 1
        fft_length = 1 << (len(onsets) + MAX_DELAY_FRAMES).bit_length()
        return np.fft.rfft(onsets, fft_length, axis=0)

    @cached_property
    def reverberant_power(self) -> np.ndarray:
        """An upper bound on `power` after reverberation: [frames, bands]."""
        decay = REVERBERATION_DECAY_PER_FRAME * np.arange(len(self.power), dtype=np.float32)
        log_power = np.log(self.power + np.float32(MIN_POWER)) + decay[:, None]
        power = np.exp(np.maximum.accumulate(log_power) - decay[:, None])
        power[:-1] = np.maximum(power[:-1], power[1:])  # a delay is accurate to one frame
        return power


def measure_copy_gain(channel: Spectrogram, source: Spectrogram) -> np.ndarray:
    """Return the power of `channel` over that of `source` where it holds only a copy: [frames].

    Every other frame is NaN, which fails any comparison.
    """
    gain = np.where(measure_equal_fraction(channel, source) > MIN_EQUAL_FRACTION, 1.0, np.nan)
    for delay_frames in _find_delays(channel, source):
        band_gains = _estimate_band_gains(channel.power, _shift(source.power, delay_frames))
        is_unexplained = channel.power > band_gains * _shift(source.reverberant_power, delay_frames)
        residual = smooth_frames((channel.foreground * is_unexplained).sum(1))
        is_copy = residual < MAX_COPY_RESIDUAL * channel.envelope + channel.noise_power
        is_copy &= _shift(smooth_frames(source.is_active, ACTIVITY_SPAN_FRAMES) > 0, delay_frames)
        source_envelope = _shift(source.envelope, delay_frames) + MIN_POWER
        np.divide(channel.envelope, source_envelope, out=gain, where=is_copy)
    return gain


def measure_equal_fraction(channel: Spectrogram, other: Spectrogram) -> np.ndarray:
    """Return the fraction of the foreground of `channel` that is equal in `other`: [frames]."""
    is_equal = np.abs(channel.power - other.power) < MAX_EQUAL_DIFFERENCE * channel.power
    return smooth_frames((channel.foreground * is_equal).sum(1)) / (channel.envelope + MIN_POWER)


def smooth_frames(values: np.ndarray, width_frames: int = SMOOTHING_FRAMES) -> np.ndarray:
    """Return the centred moving average of `values`: [frames] -> [frames]."""
    averages = np.convolve(values, np.full(width_frames, 1 / width_frames))
    return averages[width_frames // 2 :][: len(values)]


def _compute_band_power(samples: np.ndarray) -> np.ndarray:
    """Return [frames, bands], averaged over three frames. The frames cover every sample."""
    padded = np.pad(samples, (3 * HOP_SAMPLES // 2, 5 * HOP_SAMPLES // 2 - 1))
    frames = np.lib.stride_tricks.sliding_window_view(padded, len(FFT_WINDOW))[::HOP_SAMPLES]
    power = np.abs(np.fft.rfft(frames * FFT_WINDOW)[:, SPEECH_BINS]) ** 2
    bands = np.sum([power[:, index::BINS_PER_BAND] for index in range(BINS_PER_BAND)], 0)
    return (bands[:-2] + bands[1:-1] + bands[2:]) / 3


def _estimate_noise(power: np.ndarray) -> np.ndarray:
    """Return the power of the stationary noise, ignoring digital silence: [bands]."""
    audible = power[power.max(1) > MIN_POWER]
    if not len(audible):
        return np.full(power.shape[1], MIN_POWER, np.float32)
    return np.maximum(_get_quantile(audible, NOISE_QUANTILE), np.float32(MIN_POWER))


def _find_delays(channel: Spectrogram, source: Spectrogram) -> list[int]:
    """Return the frames by which a copy of `source` may lag in `channel`. There are up to two."""
    if not (channel.foreground.any() and source.is_active.any()):
        return []
    correlations = np.fft.irfft(np.vecdot(source.onset_spectrum, channel.onset_spectrum))
    # A negative delay is either a copy that leads, or the stronger echo in the other direction.
    delays = {
        max(range(min_delay, MAX_DELAY_FRAMES + 1), key=correlations.__getitem__)
        for min_delay in (-MAX_DELAY_FRAMES, 0)
    }
    return [delay for delay in sorted(delays) if correlations[delay] > MIN_COPY_CORRELATION]


def _estimate_band_gains(power: np.ndarray, source_power: np.ndarray) -> np.ndarray:
    """Return the highest power ratio that a copy has in each band, from the source's peaks."""
    first_strong = int(STRONG_CELL_QUANTILE * len(power))
    strong_frames = np.argpartition(source_power, first_strong, 0)[first_strong:]
    ratios = np.take_along_axis(power / (source_power + MIN_POWER), strong_frames, 0)
    return np.minimum(GAIN_MARGIN * _get_quantile(ratios, GAIN_QUANTILE), MAX_COPY_GAIN)


def _get_quantile(values: np.ndarray, quantile: float) -> np.ndarray:
    """Return the quantile along the first axis. `np.quantile` is several times slower."""
    index = int(quantile * len(values))
    return np.partition(values, index, 0)[index]


def _shift(values: np.ndarray, delay_frames: int) -> np.ndarray:
    """Delay `values` along the first axis, or advance them, and fill with zeros."""
    padding = np.zeros((abs(delay_frames), *values.shape[1:]), values.dtype)
    return np.concatenate([padding, values, padding])[len(padding) - delay_frames :][: len(values)]
