"""The bodies of HTTP responses. Each Struct defines both the JSON and its OpenAPI schema.

Docstrings and `Meta` descriptions appear in `/openapi.json`. A field that is UNSET is omitted.
"""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

Seconds = Annotated[float, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
OptionalChannel = Annotated[
    int | UnsetType,
    Meta(description="The audio channel, from 0. Only if channels are transcribed separately."),
]


class ModelResponse(Struct):
    id: Annotated[
        str,
        Meta(
            description="The Hub id, the directory's last component, or the file's name without "
            "`.nemo`."
        ),
    ]
    object: Literal["model"]
    created: Annotated[int, Meta(description="When the server started, in Unix time.")]
    owned_by: str


class ModelListResponse(Struct):
    object: Literal["list"]
    data: Annotated[list[ModelResponse], Meta(description="The default comes first.")]


class Language(Struct):
    code: Annotated[str, Meta(description="ISO 639.")]


class Usage(Struct, tag="duration"):
    seconds: Seconds


class TokenLogprob(Struct, gc=False):
    token: str
    bytes: Annotated[
        list[int], Meta(description="The exact form, since a token may be part of a character.")
    ]
    logprob: float


class WordTimestamp(Struct, gc=False):
    word: str
    start: Seconds
    end: Seconds
    probability: Annotated[Probability, Meta(description="The mean probability of its tokens.")]
    channel: OptionalChannel = UNSET


class Segment(Struct):
    id: int
    seek: int
    start: Seconds
    end: Seconds
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: Annotated[
        Probability, Meta(description="Whisper's own, and 0 for the other families.")
    ]
    channel: OptionalChannel = UNSET


OptionalLogprobs = Annotated[
    list[TokenLogprob] | UnsetType, Meta(description="With `include[]=logprobs`.")
]


class TranscriptionResponse(Struct):
    """The response to `response_format=json`."""

    text: str
    languages: list[Language]
    usage: Usage
    logprobs: OptionalLogprobs = UNSET


class VerboseTranscriptionResponse(Struct):
    """The response to `response_format=verbose_json`."""

    task: Literal["transcribe", "translate"]
    language: Annotated[
        str,
        Meta(
            description="Its name in English, or empty if there was no speech. A translation says "
            "`english`."
        ),
    ]
    duration: Seconds
    text: str
    segments: list[Segment]
    usage: Usage
    words: Annotated[
        list[WordTimestamp] | UnsetType, Meta(description="With `timestamp_granularities[]=word`.")
    ] = UNSET


class TextDeltaEvent(Struct, tag="transcript.text.delta"):
    """The text of the next chunk of a file, or the next utterance of a separate channel."""

    delta: str
    logprobs: OptionalLogprobs = UNSET
    channel: OptionalChannel = UNSET


class TextDoneEvent(Struct, tag="transcript.text.done"):
    """The whole text of a file."""

    text: str
    languages: list[Language]
    logprobs: OptionalLogprobs = UNSET
