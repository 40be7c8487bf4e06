"""The static files of the web page and `/docs`, and the two endpoints that only the page uses."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec
from fastapi import APIRouter, Request
from fastapi.responses import FileResponse, StreamingResponse

from models.types import ModelInfo, Transcript, join_words
from server.protocols.json_response import JsonResponse
from server.protocols.openai.errors import report_stream_error
from server.protocols.openai.upload import UploadDependency
from server.transcription.file_job import FileJob
from server.transcription.subtitles import build_cues, format_srt, format_vtt
from server.transcription.transcripts import join_transcripts

router = APIRouter()

STATIC_DIRECTORY = Path(__file__).with_name("static")
STATIC_FILES = {  # URL path -> file
    **{
        f"/static/{file.name}": file
        for file in STATIC_DIRECTORY.iterdir()
        if file.suffix != ".html"
    },
    "/": STATIC_DIRECTORY / "index.html",
    "/docs": STATIC_DIRECTORY / "docs.html",
}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
STATIC_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def get_static_file(request: Request) -> FileResponse:
    """Serve one of STATIC_FILES."""
    return FileResponse(STATIC_FILES[request.scope["path"]], headers=STATIC_HEADERS)


for url_path in STATIC_FILES:
    router.add_api_route(url_path, get_static_file, methods=["GET", "HEAD"])


@router.get("/page/models")
async def list_model_languages(request: Request) -> JsonResponse:
    """List each model with its languages, for the page's selectors."""
    models = request.app.state.engine_pool.get_models()
    return JsonResponse(
        [{"name": model.name, "languages": _build_language_labels(model)} for model in models]
    )


@router.post("/page/transcript")
async def stream_transcript(upload: UploadDependency) -> StreamingResponse:
    """Stream JSON Lines: the text of each chunk, then the transcript in every download format.

    The public API returns one format for each request, so it would transcribe the file three times.
    """
    await upload.job.start()
    lines = (msgspec.json.encode(update) + b"\n" async for update in _generate_updates(upload.job))
    headers = {"X-Accel-Buffering": "no"}
    return StreamingResponse(lines, headers=headers, media_type="application/jsonl")


def _build_language_labels(model: ModelInfo) -> dict[str, str]:
    """Map each `language` value that `model` accepts to its display name."""
    labels = {}
    for language in set(model.language_aliases.values()) - {"auto"}:
        code, _, region = language.partition("-")
        name = model.language_names.get(code, code).title()
        labels[language] = f"{name} ({region})" if region else name
    return labels


async def _generate_updates(job: FileJob) -> AsyncIterator[object]:
    transcripts = []
    try:
        async for transcript in job:
            transcripts.append(transcript)
            yield {"text": join_words(transcript.words), "seconds": job.duration}
        yield {"downloads": await asyncio.to_thread(_render_downloads, transcripts, job.duration)}
    except Exception as error:
        yield report_stream_error(error)


def _render_downloads(transcripts: list[Transcript], duration: float) -> dict[str, str]:
    """Map each file extension to the transcript in that format."""
    cues = build_cues(transcripts, duration)
    return {
        "txt": join_transcripts(transcripts) + "\n",
        "srt": format_srt(cues),
        "vtt": format_vtt(cues),
    }
