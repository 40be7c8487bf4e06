"""Parses the multipart form of a file request into a `FileJob`."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, BinaryIO, Literal, Self, cast

from fastapi import Depends, Request
from pydantic import Field, ValidationError
from starlette.datastructures import FormData
from starlette.requests import ClientDisconnect

from server.audio.files import ChannelMode
from server.ipc.engine_client import Channel
from server.protocols.openai import multipart
from server.protocols.openai.errors import ApiError, convert_validation_error
from server.protocols.openai.params import ShortString, TranscriptionParams
from server.protocols.openai.shared_file import SharedFile
from server.transcription.file_job import FileJob
from server.transcription.options import check_model_word_timestamps

LIST_FIELDS = ("languages", "keywords", "timestamp_granularities", "include")
STATUS_CLIENT_CLOSED_REQUEST = 499


class TranscriptionForm(TranscriptionParams):
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    include: list[ShortString] = Field(default_factory=list)
    stream: bool = False
    channels: ChannelMode = "auto"
    temperature: float = Field(0, ge=0, le=2)  # validated but unused: decoding is greedy

    @classmethod
    def from_form_data(cls, form_data: FormData) -> Self:
        """Validate `form_data`, or raise `ApiError`. An empty field counts as absent."""
        fields: dict[str, Any] = {name: value for name, value in form_data.items() if value != ""}
        for name in LIST_FIELDS:
            fields[name] = multipart.get_list_field(form_data, name)
        if isinstance(hotwords := form_data.get("hotwords"), str):
            fields["keywords"] += hotwords.split(",")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @property
    def has_timestamps(self) -> bool:
        """Whether the response contains segment or cue times."""
        return not self.stream and self.response_format in ("verbose_json", "srt", "vtt")

    @property
    def has_words(self) -> bool:
        """Whether the response contains the `words` field."""
        is_verbose = not self.stream and self.response_format == "verbose_json"
        return is_verbose and "word" in self.timestamp_granularities

    @property
    def has_logprobs(self) -> bool:
        """Whether the client requested the `logprobs` field."""
        return "logprobs" in self.include


@dataclass(frozen=True, kw_only=True)
class Upload:
    form: TranscriptionForm
    job: FileJob


async def receive_upload(request: Request) -> AsyncIterator[Upload]:
    """Hold a file slot and the spooled file until the response has been sent.

    The slot is acquired first, so that a full server rejects the request before reading its body.
    """
    multipart.check_content_type(request)
    try:
        async with (
            request.app.state.upload_admission.admit_upload(request) as (channel, body),
            multipart.read_form(request.headers, body) as form_data,
        ):
            form = TranscriptionForm.from_form_data(form_data)
            with SharedFile(multipart.get_audio_file(form_data).file) as file:
                yield _build_upload(request, form, cast(BinaryIO, file), channel)
    except ClientDisconnect:
        raise ApiError(STATUS_CLIENT_CLOSED_REQUEST, "The upload was cut off.") from None


UploadDependency = Annotated[Upload, Depends(receive_upload)]


def _build_upload(
    request: Request, form: TranscriptionForm, file: BinaryIO, channel: Channel
) -> Upload:
    model, options = form.resolve_request(
        request.app.state.engine_pool.get_models(),
        word_timestamps=form.has_timestamps,
        translate=request.url.path.endswith("translations"),
    )
    if form.has_words:
        check_model_word_timestamps(model)
    job = FileJob(
        channel=channel,
        model=model,
        options=options,
        file=file,
        max_seconds=request.app.state.settings.max_file_seconds,
        channel_mode=form.channels,
    )
    return Upload(form=form, job=job)
