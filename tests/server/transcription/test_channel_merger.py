from hypothesis import given
from hypothesis import strategies as st

from models.types import Token, Transcript, Word
from server.transcription.channel_merger import MAX_UTTERANCE_SECONDS, ChannelMerger

WORD_SECONDS = 0.5


def make_transcript(channel, text_by_start, logprob=-0.1):
    words = [
        Word(f" {text}", start, start + WORD_SECONDS, [Token(0, b"", logprob)])
        for first_start, sentence in text_by_start.items()
        for index, text in enumerate(sentence.split())
        for start in [first_start + index * WORD_SECONDS]
    ]
    return Transcript(words=words, language="en", channel=channel)


def merge_transcripts(*transcripts, drop_duplicates=True):
    merger = ChannelMerger(drop_duplicates=drop_duplicates)
    for transcript in transcripts:
        merger.add(transcript)
    return [(utterance.channel, utterance.text) for utterance in merger.release()]


def test_merger_orders_overlapping_sentences_by_start_without_interleaving():
    assert merge_transcripts(
        make_transcript(0, {0: "I spoke to Mr. Smith today. He agrees."}),
        make_transcript(1, {1: "Oh, did you really?", 9: "Good."}),
    ) == [
        (0, "I spoke to Mr. Smith today."),
        (1, "Oh, did you really?"),
        (0, "He agrees."),
        (1, "Good."),
    ]


def test_merger_splits_unpunctuated_text_at_pauses():
    assert merge_transcripts(
        make_transcript(0, {0: "your name", 4: "thank you"}), make_transcript(1, {2: "ada"})
    ) == [(0, "your name"), (1, "ada"), (0, "thank you")]


def test_merger_holds_sentence_that_continues_in_next_chunk():
    merger = ChannelMerger(drop_duplicates=True)
    merger.add(make_transcript(0, {0: "Hello.", 28: "The number is"}))
    merger.add(make_transcript(1, {29: "Yes."}))
    assert [utterance.text for utterance in merger.release(30)] == ["Hello."]
    merger.add(make_transcript(0, {30: "four two."}))
    assert [part.text for part in merger.release()] == ["The number is", "four two.", "Yes."]


def test_merger_releases_monologue_without_sentence_ends():
    merger = ChannelMerger(drop_duplicates=True)
    end_seconds = int(2 * MAX_UTTERANCE_SECONDS)
    for start in range(0, end_seconds, 30):
        merger.add(make_transcript(0, {start: "and " * 60}))
    assert list(merger.release(end_seconds))


def test_merger_keeps_more_confident_version_of_duplicate():
    transcripts = [
        make_transcript(0, {0: "Please hold a line, caller."}, logprob=-0.9),
        make_transcript(1, {0.2: "Please hold the line, caller."}),
    ]
    assert merge_transcripts(*transcripts) == [(1, "Please hold the line, caller.")]
    assert len(merge_transcripts(*transcripts, drop_duplicates=False)) == 2


def test_merger_keeps_words_that_other_speaker_repeats_or_shares():
    utterances = merge_transcripts(
        make_transcript(0, {0: "Four one five nine.", 9: "Bye now."}),
        make_transcript(1, {2: "Four one five nine.", 9: "Bye now."}),
    )
    assert [channel for channel, _ in utterances] == [0, 1, 0, 1]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 59), st.booleans()), max_size=40))
def test_merger_output_does_not_depend_on_when_it_is_released(words):
    """Each of `words` is (channel, start in seconds, whether it ends a sentence)."""
    incremental, whole = (ChannelMerger(drop_duplicates=False) for _ in range(2))
    released = []
    for chunk_start in range(0, 60, 10):
        for channel in range(3):
            text_by_start = {
                start: "Word!" if is_last else "Word"
                for word_channel, start, is_last in sorted(words)
                if word_channel == channel and chunk_start <= start < chunk_start + 10
            }
            incremental.add(make_transcript(channel, text_by_start))
            whole.add(make_transcript(channel, text_by_start))
        released += incremental.release(chunk_start + 10)
    released += incremental.release()
    assert released == list(whole.release())
    assert sum(len(part.words) for part in released) == len({word[:2] for word in words})
