"""Loads the audio clips of a benchmark, with their reference texts."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.types import SAMPLE_BYTES, SAMPLE_RATE
from server.audio.container import AudioDecodeError
from server.audio.files import decode_file_chunks


@dataclass(frozen=True, kw_only=True)
class _ManifestEntry:
    path: Path
    text: str | None = None
    language: str | None = None


@dataclass(frozen=True, kw_only=True)
class Clip:
    path: Path
    pcm: bytes  # mono int16 at SAMPLE_RATE
    text: str | None  # the reference transcript
    language: str | None  # of `text`

    @property
    def duration_seconds(self) -> float:
        return len(self.pcm) / SAMPLE_BYTES / SAMPLE_RATE


def load_clips(inputs: list[Path], language: str | None) -> list[Clip]:
    """Decode `inputs`, which are audio files and `.jsonl` manifests.

    If `language` is set, manifest entries in other languages are skipped.
    """
    entries: list[_ManifestEntry] = []
    for path in inputs:
        if path.suffix == ".jsonl":
            entries.extend(_read_manifest(path, language))
        else:
            entries.append(_ManifestEntry(path=path))
    if not entries:
        suffix = f" in `{language}`" if language else ""
        raise AudioDecodeError(f"there is no audio to send{suffix}")
    return [_decode_clip(entry) for entry in entries]


def get_common_language(clips: list[Clip]) -> str | None:
    """Return the language of the reference texts, or None if it is unknown or they are mixed."""
    languages = {clip.language for clip in clips if clip.text is not None}
    return languages.pop() if len(languages) == 1 else None


def _decode_clip(entry: _ManifestEntry) -> Clip:
    try:
        with entry.path.open("rb") as file:
            pcm = b"".join(decode_file_chunks(file, math.inf))
    except (AudioDecodeError, OSError) as error:
        raise AudioDecodeError(f"{entry.path}: {error}") from None
    return Clip(path=entry.path, pcm=pcm, text=entry.text, language=entry.language)


def _read_manifest(path: Path, language: str | None) -> Iterator[_ManifestEntry]:
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            fields = json.loads(line) if line.strip() else None
            if fields and (entry := _parse_entry(fields, path.parent, language)):
                yield entry
        except (ValueError, KeyError, TypeError, AttributeError):
            raise AudioDecodeError(
                f"{path}, line {line_number}: expected a JSON object with `audio`"
            ) from None


def _parse_entry(
    fields: dict[str, Any], directory: Path, language: str | None
) -> _ManifestEntry | None:
    """Return None if the entry has no reference in `language`.

    A key such as `text_zh` holds the expected transcript when that language is forced.
    """
    if f"text_{language}" in fields:
        text = fields[f"text_{language}"]
    elif language in (None, fields.get("language", language)):
        text = fields.get("text")
    else:
        return None
    return _ManifestEntry(
        path=directory / fields["audio"], text=text, language=language or fields.get("language")
    )
