"""Feeds token sequences to a `NemotronStream`, through a fake and the real 3.5 tokenizer."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from sentencepiece import SentencePieceProcessor

from models.conformer.encoder import get_window_samples
from models.conformer.heads.keywords import KeywordTokenizer
from models.families.nemotron.stream import ENCODER_FRAME_BYTES, NemotronStream
from models.loading.tokenizer import HuggingFaceTokenizer, Tokenizer
from models.types import SAMPLE_BYTES, DecodeOptions
from tests.models.conformer.test_keywords import check_last_tokens_boosted
from tests.support.data import get_external_data_path, load_speech_clips, normalize_words
from tests.support.model_harness import RecordingListener

REAL_CHECKPOINT = "checkpoints/real-size/nemotron-3.5-asr-streaming-0.6b"
# Tokens, one frame apart unless `+N` adds N frames, then the expected deltas and languages.
TEXT_CASES = [
    ("▁Also . ▁ <en-US> +20 ▁Die ▁ R om an . ▁ <de-DE>", "Also.| Die| Roman.", "en de"),
    ("▁Die ▁kultur +5 ell ▁El +5 ement", "Die| kulturell| Element", ""),
    ("▁Also ▁ 3 . 5 ▁ 1 , 0 0 0 ▁ U . S .", "Also| 3.5| 1,000| U.S.", ""),
    ("▁Die . ▁ < sl - S I > ▁El . ▁ < m t - M T >", "Die.| El.", "sl mt"),
    ("▁ a ▁ < ▁ 5 ▁ < sl -", "a| <| 5", ""),
    ("▁A T <unk> T ▁ 5 0 <unk> ▁of ▁ <unk> 5 <unk> .", "AT| T| 50| of| 5|.", ""),
    ("▁ 日 <unk> 本 ▁。 ▁ <ja-JP> ▁ は 、 ▁ い", "日|本|。|は|、|い", "ja"),
    ("▁ <en-US>", "", ""),
]
# A keyword, and the spelling in which the model can write it.
KEYWORD_CASES = [("AT&T", "AT T"), ("TCP/IP", "TCP IP"), ("O’Brien", "O'Brien")]


class FakeTokenizer(Tokenizer):
    """Has the tokens of the cases above, and encodes one character per token."""

    def __init__(self):
        tokens = [token for case in TEXT_CASES for token in case[0].split() if token[0] != "+"]
        characters = "".join(spelling for _, spelling in KEYWORD_CASES).replace(" ", "")
        self.vocabulary = list(dict.fromkeys(["<unk>", *tokens, *characters]))
        super().__init__(control_token_ids={0}, unknown_id=0)

    def encode(self, text):
        return [self.get_token_id(character) or 0 for character in f" {text}".replace(" ", "▁")]

    def get_token_id(self, token):
        return self.vocabulary.index(token) if token in self.vocabulary else None

    def _get_token_string(self, token_id):
        return self.vocabulary[token_id]


@pytest.fixture(scope="module")
def real_tokenizer():
    tokenizer = HuggingFaceTokenizer(get_external_data_path(REAL_CHECKPOINT))
    tokenizer.vocabulary = range(tokenizer.get_token_id("<pad>"))
    return tokenizer


@pytest.fixture(params=["fake", "real"])
def tokenizer(request):
    return FakeTokenizer() if request.param == "fake" else request.getfixturevalue("real_tokenizer")


def run_stream(tokenizer, script):
    """Run a live stream of one-frame chunks that emits `script`, and return its listener."""
    frames = []
    for item in script.split():
        frames += [[]] * int(item) if item[0] == "+" else [[(tokenizer.get_token_id(item), 0, 0.0)]]
    batch = []
    pipeline = Mock(
        tokenizer=tokenizer,
        language=None,
        config=SimpleNamespace(chunk_frames=1, max_chunks_per_step=1),
        window_bytes=get_window_samples(1) * SAMPLE_BYTES,
        stride_bytes=ENCODER_FRAME_BYTES,
        batch_queue=SimpleNamespace(add=batch.append),
    )
    stream = NemotronStream(pipeline, 0, DecodeOptions(), listener := RecordingListener(), True)
    pipeline.slot_queue.add.call_args.args[0].on_allocated(1)
    stream.feed(bytes(len(frames) * ENCODER_FRAME_BYTES), is_last=True)
    while batch:
        batch.pop().on_result((1, frames.pop(0) if frames else []))
    return listener


def test_stream_sends_whole_words_without_tags_or_extra_spaces(tokenizer):
    for script, expected_deltas, expected_languages in TEXT_CASES:
        listener = run_stream(tokenizer, script)
        assert "|".join(listener.deltas) == expected_deltas
        assert listener.final.text == expected_deltas.replace("|", "")
        assert listener.final.languages == tuple(expected_languages.split())


def test_word_after_sentence_end_starts_at_its_own_first_token():
    words = run_stream(FakeTokenizer(), TEXT_CASES[0][0]).final.words
    assert [word.start for word in words] == pytest.approx([0, 24 * 0.08, 25 * 0.08])


def is_spelling_boosted(tokenizer, keywords, tokens):
    keyword_tokenizer = KeywordTokenizer(tokenizer, len(tokenizer.vocabulary))
    row = keyword_tokenizer.encode_blocks(DecodeOptions(keywords=tuple(keywords))).reshape(1, -1)
    return row.size > 0 and check_last_tokens_boosted(tokenizer, row, [tokens]) == [True]


def test_keyword_with_unknown_symbol_is_boosted_as_the_model_writes_it(tokenizer):
    for keyword, spelling in KEYWORD_CASES:
        tokens = list(f" {spelling}".replace(" ", "▁"))
        assert is_spelling_boosted(tokenizer, [keyword], tokens), keyword
    assert not is_spelling_boosted(tokenizer, ["C++"], ["▁", "C"])


def test_keywords_are_boosted_in_their_unigram_spellings(real_tokenizer):
    model_path = get_external_data_path(REAL_CHECKPOINT) / "tokenizer.model"
    unigram = SentencePieceProcessor(model_file=str(model_path))
    words = (word for clip in load_speech_clips() for word in normalize_words(clip.text))
    keywords = list(dict.fromkeys(word for word in words if len(word) > 5))[:100]
    assert sum(unigram.encode(word) != real_tokenizer.encode(word) for word in keywords) > 50
    keyword_tokenizer = KeywordTokenizer(real_tokenizer, len(real_tokenizer.vocabulary))
    row = keyword_tokenizer.encode_blocks(DecodeOptions(keywords=tuple(keywords))).reshape(1, -1)
    for tokens in unigram.encode(keywords, out_type=str):
        assert check_last_tokens_boosted(real_tokenizer, row, [tokens]) == [True], tokens
