"""Turns a `WindowRecognizer` into the streams that a `Model` must provide."""

from cuda_cache.arena import CapacityRequest
from models.auxiliary.vad import Vad
from models.context import ModelContext
from models.redecoding.interface import LanguageDetector, Transcriber, WindowRecognizer
from models.redecoding.language_changes import MultilingualTranscriber
from models.redecoding.language_restriction import RestrictingTranscriber
from models.redecoding.language_routing import LanguageRouter
from models.redecoding.stream import RedecodingStream
from models.redecoding.window_transcriber import WindowTranscriber
from models.stream import Stream, StreamListener
from models.text.language_identifier import TextLanguageIdentifier
from models.types import DecodeOptions

# Under overload, further partial decodes wait, which keeps the stages' queues short for finals.
MAX_CONCURRENT_PARTIAL_DECODES = 96


class Redecoder:
    """Opens a model's streams, and owns the pool `updates`, which limits their partial decodes.

    `decode_fallback` and `reads_prompt` are those of `WindowTranscriber`.
    `language_router` is for a recognizer that detects no language. One that does has a
    `language_detector`, and a `text_identifier` if it reports no `slice_probabilities`.
    """

    def __init__(
        self,
        recognizer: WindowRecognizer,
        *,
        context: ModelContext,
        vad: Vad,
        decode_fallback: bool,
        reads_prompt: bool = True,
        language_router: LanguageRouter | None = None,
        language_detector: LanguageDetector | None = None,
        text_identifier: TextLanguageIdentifier | None = None,
    ) -> None:
        self.transcriber = WindowTranscriber(
            recognizer, vad=vad, decode_fallback=decode_fallback, reads_prompt=reads_prompt
        )
        self._uses_turn_context = recognizer.may_skip_speech  # which implies word timestamps
        self._language_router = language_router
        self._language_detector = language_detector
        self._text_identifier = text_identifier
        request = CapacityRequest(
            requested=MAX_CONCURRENT_PARTIAL_DECODES, minimum=MAX_CONCURRENT_PARTIAL_DECODES
        )
        pool = context.memory.create_pool("updates", {}, request)  # no tensors: a semaphore
        self.partial_decode_queue = context.add_allocation_queue(pool)

    def open_stream(
        self, options: DecodeOptions, listener: StreamListener, is_live: bool
    ) -> Stream:
        return RedecodingStream(
            options,
            listener,
            is_live,
            transcriber=self._create_transcriber(options),
            partial_decode_queue=self.partial_decode_queue,
            uses_turn_context=self._uses_turn_context,
        )

    def _create_transcriber(self, options: DecodeOptions) -> Transcriber:
        if self._language_router:
            return self._language_router.create_transcriber(self.transcriber, options)
        if options.language or not self._language_detector:
            return self.transcriber
        return MultilingualTranscriber(
            RestrictingTranscriber(self.transcriber),
            detector=self._language_detector,
            identifier=self._text_identifier,
        )
