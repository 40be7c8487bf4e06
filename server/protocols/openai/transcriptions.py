"""`POST /v1/audio/transcriptions` and `POST /v1/audio/translations`, which take the same form."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from models.types import Transcript
from server.protocols.json_response import JsonResponse
from server.protocols.openai import responses
from server.protocols.openai.errors import report_stream_error
from server.protocols.openai.upload import STATUS_CLIENT_CLOSED_REQUEST, Upload, UploadDependency
from server.transcription.options import check_transcript_word_timestamps
from server.transcription.subtitles import build_cues, format_srt, format_vtt
from server.transcription.transcripts import join_transcripts

router = APIRouter()

MAX_INLINE_RENDER_CHUNKS = 10  # longer files are rendered in a thread, off the event loop
SSE_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
SSE_NO_SPEECH_COMMENT = b": no speech\n\n"
SSE_DONE = b"data: [DONE]\n\n"


@router.post("/v1/audio/transcriptions")
@router.post("/v1/audio/translations")
async def create_transcription(request: Request, upload: UploadDependency) -> Response:
    """Transcribe or translate the uploaded file."""
    if not upload.form.stream:
        return await _cancel_on_disconnect(request, _transcribe_file(upload))
    await upload.job.start()
    events = _generate_sse_events(upload)
    return StreamingResponse(events, headers=SSE_HEADERS, media_type="text/event-stream")


async def _transcribe_file(upload: Upload) -> Response:
    transcripts = [transcript async for transcript in upload.job]
    if len(transcripts) > MAX_INLINE_RENDER_CHUNKS:
        return await asyncio.to_thread(_render_response, upload, transcripts)
    return _render_response(upload, transcripts)


def _render_response(upload: Upload, transcripts: list[Transcript]) -> Response:
    form, job = upload.form, upload.job
    match form.response_format:
        case "text":
            return PlainTextResponse(join_transcripts(transcripts) + "\n")
        case "srt":
            return PlainTextResponse(format_srt(build_cues(transcripts, job.duration)))
        case "vtt":
            cues = build_cues(transcripts, job.duration)
            return PlainTextResponse(format_vtt(cues), media_type="text/vtt")
        case "json":
            return JsonResponse(
                responses.build_json_response(
                    transcripts, job.duration, include_logprobs=form.has_logprobs
                )
            )
        case "verbose_json":
            if form.has_words:
                check_transcript_word_timestamps(transcripts)
            return JsonResponse(
                responses.build_verbose_response(
                    transcripts,
                    job.duration,
                    job.model,
                    include_words=form.has_words,
                    is_translation=job.options.translate,
                )
            )


async def _generate_sse_events(upload: Upload) -> AsyncIterator[bytes]:
    include_logprobs = upload.form.has_logprobs
    transcripts = []
    try:
        async for transcript in upload.job:
            transcripts.append(transcript)
            delta = responses.build_delta_event(transcript, include_logprobs=include_logprobs)
            yield _encode_sse_event(delta) if transcript.words else SSE_NO_SPEECH_COMMENT
        done = responses.build_done_event(transcripts, include_logprobs=include_logprobs)
        yield _encode_sse_event(done)
        yield SSE_DONE
    except Exception as error:
        yield _encode_sse_event(report_stream_error(error))


def _encode_sse_event(event: msgspec.Struct) -> bytes:
    return b"data: " + msgspec.json.encode(event) + b"\n\n"


async def _cancel_on_disconnect(
    request: Request, handler: Coroutine[Any, Any, Response]
) -> Response:
    """Return the response of `handler`, or cancel it if the client disconnects first."""
    handler_task = asyncio.create_task(handler)
    # The body has been read, so the only remaining ASGI message is the disconnect.
    disconnect_task = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([handler_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
        if handler_task.done():
            return handler_task.result()
        return Response(status_code=STATUS_CLIENT_CLOSED_REQUEST)
    finally:
        handler_task.cancel()
        disconnect_task.cancel()
