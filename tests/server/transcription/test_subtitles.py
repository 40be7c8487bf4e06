import numpy as np
import pytest

from models.types import Transcript, Word
from server.transcription.subtitles import build_cues, format_srt, format_vtt
from tests.server.transcription.helpers import make_words

LRE, RLE, PDF = "\u202a", "\u202b", "\u202c"


def test_subtitle_formats_neutralize_markup_in_text():
    word = Word(" <b>a\n\n1 --> {\\an8} &", 3599.9996, 3661.5, [])
    cues = build_cues([Transcript(words=[word])], duration=4000)
    assert format_srt(cues) == "1\n01:00:00,000 --> 01:01:01,500\n‹b›a 1 --› (\\an8) &\n\n"
    assert format_vtt(cues).endswith("01:01:01.500\n&lt;b&gt;a 1 --&gt; {\\an8} &amp;\n\n")


def test_build_cues_extends_short_cues_and_wraps_long_ones_in_two_lines():
    texts = [" Yes.", " No.", *[" seven"] * 9, " eight.", *"文" * 60]
    start_times = [0, 0.5, *np.arange(70) / 10 + 3]
    words = [Word(text, start, start + 0.1, []) for text, start in zip(texts, start_times)]
    cues = build_cues([Transcript(words=words)], duration=10)
    assert [(cue.start_seconds, cue.end_seconds) for cue in cues[:2]] == [(0, 0.5), (0.5, 1.5)]
    line_lengths = [[len(line) for line in cue.text.split("\n")] for cue in cues[2:]]
    assert line_lengths == [[29, 30], [15, 15], [15, 15]]


def test_build_cues_splits_text_that_does_not_wrap_into_two_lines():
    text = " ".join(["a" * 30, "b" * 20, "c" * 30])  # 82 columns, but three lines
    cues = build_cues([Transcript(words=make_words(text))], duration=10)
    assert [cue.text for cue in cues] == ["a" * 30 + "\n" + "b" * 20, "c" * 30]


def test_build_cues_orders_overlapping_channels_and_limits_ends_within_each_channel():
    first_words = [Word(" One.", 0, 3, []), Word(" Three.", 4, 4.2, [])]
    transcripts = [
        Transcript(words=first_words, channel=0),
        Transcript(words=[Word(" Two.", 1, 1.1, []), Word(" Four.", 4.1, 4.3, [])], channel=1),
        Transcript(words=[Word(" Five.", 4.5, 4.6, [])], channel=0),
    ]
    cues = build_cues(transcripts, duration=5)
    assert [(cue.text, cue.start_seconds, cue.end_seconds) for cue in cues] == [
        ("One.", 0, 3),
        ("Two.", 1, 2),
        ("Three.", 4, 4.5),
        ("Four.", 4.1, 5),
        ("Five.", 4.5, 5),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "שלום לכולם! Windows טוב. OK.",
            [f"{RLE}שלום לכולם!{PDF}", f"{RLE}Windows טוב.{PDF}", "OK."],
        ),
        ("سلام means peace. نعم.", [f"{LRE}سلام means peace.{PDF}", f"{RLE}نعم.{PDF}"]),
        ("مرحبا " * 8, [f"{RLE}مرحبا مرحبا مرحبا مرحبا{PDF}\n{RLE}مرحبا مرحبا مرحبا مرحبا{PDF}"]),
    ],
)
def test_subtitle_formats_state_direction_of_lines_with_right_to_left_letters(text, expected):
    cues = build_cues([Transcript(words=make_words(text.strip()))], duration=10)
    for document in format_srt(cues), format_vtt(cues):
        blocks = [block for block in document.split("\n\n") if "-->" in block]
        assert [block.partition("-->")[2].partition("\n")[2] for block in blocks] == expected
