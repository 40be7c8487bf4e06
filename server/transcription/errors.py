"""Errors that a client's request causes. Each protocol maps them to its own wire format.

Server-side failures are in `server.ipc.errors`.
"""


class TranscriptionError(Exception):
    """The request cannot be served as it was made. The message is safe to send to the client."""


class ModelNotFoundError(TranscriptionError):
    """No loaded model has the requested name."""


class LanguageNotSupportedError(TranscriptionError):
    """The model does not support the requested language."""


class KeywordLimitError(TranscriptionError):
    """The keywords exceed the model's `max_keyword_characters`."""


class TranslationNotSupportedError(TranscriptionError):
    """The model cannot translate."""


class WordTimestampsNotSupportedError(TranscriptionError):
    """The model has no word timestamps, or has none for the spoken language."""


class InvalidAudioError(TranscriptionError):
    """The file cannot be decoded, or exceeds the duration limit."""


class AudioFormatError(TranscriptionError):
    """A live session received a file instead of raw samples. The session stays open."""


class EmptyCommitError(TranscriptionError):
    """A commit found too little audio for a turn. The session stays open."""


class InvalidFrameError(TranscriptionError):
    """A frame was too large or violated the transport's protocol. The session ends."""


class IdleTimeoutError(TranscriptionError):
    """The client of a live session sent nothing within the idle timeout."""
