"""The steps around a recognizer's pass: gain, the speech gate, fallback passes and word times."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from models.audio.gain import normalize_gain
from models.auxiliary.vad import Vad
from models.redecoding.fallback import FallbackDecoder
from models.redecoding.interface import Hypothesis, WindowRecognizer
from models.redecoding.local_agreement import find_prefix_end
from models.redecoding.timestamps import (
    clamp_words_to_segments,
    find_segment_boundaries,
    trim_words_to_speech,
)
from models.redecoding.window import Window
from models.types import SAMPLE_RATE, DecodeOptions, Transcript


class WindowTranscriber:
    """Transcribes one window. Without `decode_fallback`, every hypothesis counts as reliable.

    `reads_prompt` is whether the recognizer is conditioned on the text of `DecodeOptions.context`.
    """

    def __init__(
        self,
        recognizer: WindowRecognizer,
        *,
        vad: Vad,
        decode_fallback: bool,
        reads_prompt: bool = True,
    ) -> None:
        self._recognizer = recognizer
        self._vad = vad
        self._decode_fallback = decode_fallback
        self._reads_prompt = reads_prompt

    async def transcribe_window(
        self,
        samples: np.ndarray,
        options: DecodeOptions,
        *,
        draft: Sequence[int] = (),
        is_final: bool = True,
    ) -> Hypothesis:
        """Return the checked hypothesis for the int16 `samples`, which is empty without speech."""
        samples, speech_times = normalize_gain(samples), np.empty(0)
        if is_final or not draft:  # a draft shows that an earlier pass found speech
            speech_times = await self._vad.find_speech(samples)
            if not len(speech_times):  # recognizers hallucinate text on non-speech
                return Hypothesis(transcript=Transcript(), tokens=[], speech_seconds=0)
        window = Window(samples=samples, speech_times=speech_times)
        hypothesis = await self._decode_window(window, options, draft, is_final)
        if is_final and options.word_timestamps and hypothesis.transcript.words:
            await self._adjust_word_times(window, hypothesis.transcript)
        speech_seconds = window.speech_seconds or None
        return replace(hypothesis, speech_seconds=speech_seconds, speech_times=speech_times)

    async def _decode_window(
        self, window: Window, options: DecodeOptions, draft: Sequence[int], is_final: bool
    ) -> Hypothesis:
        if not self._decode_fallback:
            hypothesis = await self._recognizer.recognize_window(window.samples, options, draft)
            return replace(hypothesis, is_reliable=True)
        decoder = FallbackDecoder(self._recognizer, window, reads_prompt=self._reads_prompt)
        return await (decoder.decode_final if is_final else decoder.decode_partial)(options, draft)

    async def _adjust_word_times(self, window: Window, transcript: Transcript) -> None:
        if transcript.has_word_timestamps:
            clamp_words_to_segments(transcript.words, window.segments)
        else:
            await self._assign_segment_times(window, transcript)
            trim_words_to_speech(transcript.words, window.speech_times)

    async def _assign_segment_times(self, window: Window, transcript: Transcript) -> None:
        """Give each word the times of the speech segment that contains it.

        Each segment but the last is transcribed alone, only to find where its words end.
        """
        duration_seconds = window.duration_seconds
        options = DecodeOptions(language=transcript.language)
        word_texts = [word.text for word in transcript.words]
        segment_word_texts: list[str] = []
        start_index = 0
        for start, end in pairwise(find_segment_boundaries(window.speech_times, duration_seconds)):
            stop_index = len(word_texts)
            if end < duration_seconds:
                part = window.slice_samples(int(start * SAMPLE_RATE), int(end * SAMPLE_RATE))
                segment = await self._recognizer.recognize_window(part.samples, options, ())
                segment_word_texts += [word.text for word in segment.transcript.words]
                stop_index = max(start_index, find_prefix_end(segment_word_texts, word_texts))
            for word in transcript.words[start_index:stop_index]:
                word.start, word.end = start, end
            start_index = stop_index
