"""Subtitle cues, and their SRT and WebVTT formats."""

import html
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from models.types import Transcript, join_words
from server.transcription.segments import MAX_LINE_COLUMNS, split_segments
from server.transcription.text_breaks import wrap_lines

MIN_CUE_SECONDS = 1.0  # unless the channel's next cue starts earlier
# SRT has no escape syntax, so markup characters are replaced with similar glyphs.
_SRT_MARKUP_REPLACEMENTS = str.maketrans("<>{}", "‹›()")
_LEFT_TO_RIGHT_LINE = "\N{LEFT-TO-RIGHT EMBEDDING}%s\N{POP DIRECTIONAL FORMATTING}"
_RIGHT_TO_LEFT_LINE = "\N{RIGHT-TO-LEFT EMBEDDING}%s\N{POP DIRECTIONAL FORMATTING}"


@dataclass(kw_only=True)
class Cue:
    start_seconds: float
    end_seconds: float
    text: str
    channel: int | None


def build_cues(transcripts: Sequence[Transcript], duration: float) -> list[Cue]:
    """Return one cue for each segment, ordered by start.

    No cue overlaps the next one of its channel, or exceeds `duration` seconds.
    """
    cues = [cue for transcript in transcripts for cue in _generate_cues(transcript)]
    cues.sort(key=attrgetter("start_seconds"))
    end_limits: dict[int | None, float] = {}  # by channel
    for cue in reversed(cues):
        cue.end_seconds = min(cue.end_seconds, end_limits.get(cue.channel, duration))
        end_limits[cue.channel] = cue.start_seconds
    return cues


def format_srt(cues: Iterable[Cue]) -> str:
    """Return `cues` as an SRT document."""
    blocks = []
    for number, cue in enumerate(cues, 1):
        text = cue.text.translate(_SRT_MARKUP_REPLACEMENTS)
        blocks.append(f"{number}\n{_format_time_range(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def format_vtt(cues: Iterable[Cue]) -> str:
    """Return `cues` as a WebVTT document."""
    blocks = ["WEBVTT\n\n"]
    for cue in cues:
        text = html.escape(cue.text, quote=False)
        blocks.append(f"{_format_time_range(cue, '.')}\n{text}\n\n")
    return "".join(blocks)


def _generate_cues(transcript: Transcript) -> Iterator[Cue]:
    is_right_to_left = _is_mostly_right_to_left(transcript.text)
    for words in split_segments(transcript.words, transcript.languages):
        lines = wrap_lines(join_words(words), transcript.languages, MAX_LINE_COLUMNS)
        yield Cue(
            start_seconds=words[0].start,
            end_seconds=max(words[-1].end, words[0].start + MIN_CUE_SECONDS),
            text=_join_lines(lines, is_right_to_left),
            channel=transcript.channel,
        )


def _join_lines(lines: Sequence[str], is_in_right_to_left_text: bool) -> str:
    """Join a cue's `lines`, and state their direction if they have right-to-left letters.

    Many SRT players assume left-to-right lines, which puts punctuation at the wrong end. WebVTT
    takes each line's direction from its first letter, which may be that of a foreign name.
    """
    text = "\n".join(lines)
    if not _count_letters_by_direction(text)[1]:
        return text
    is_right_to_left = is_in_right_to_left_text or _is_mostly_right_to_left(text)
    template = _RIGHT_TO_LEFT_LINE if is_right_to_left else _LEFT_TO_RIGHT_LINE
    return "\n".join(template % line for line in lines)


def _is_mostly_right_to_left(text: str) -> bool:
    left_to_right_count, right_to_left_count = _count_letters_by_direction(text)
    return right_to_left_count > left_to_right_count


def _count_letters_by_direction(text: str) -> tuple[int, int]:
    """Return the numbers of left-to-right and of right-to-left letters in `text`."""
    class_counts = Counter(map(unicodedata.bidirectional, text))
    return class_counts["L"], class_counts["R"] + class_counts["AL"]


def _format_time_range(cue: Cue, decimal_separator: str) -> str:
    start = _format_timestamp(cue.start_seconds, decimal_separator)
    end = _format_timestamp(cue.end_seconds, decimal_separator)
    return f"{start} --> {end}"


def _format_timestamp(time_seconds: float, decimal_separator: str) -> str:
    seconds, milliseconds = divmod(round(time_seconds * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_separator}{milliseconds:03}"
