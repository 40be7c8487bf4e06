from collections import Counter
from itertools import product
from string import ascii_letters, ascii_lowercase

import numpy as np
import pytest
import torch

from cuda_cache.device import Device
from models.conformer.heads import ops
from models.conformer.heads.keywords import (
    MAX_KEYWORD_CHARACTERS,
    KeywordTokenizer,
    make_keyword_rows,
)
from models.conformer.heads.layout import (
    MAX_KEYWORD_ENTRIES,
    NO_TOKEN,
    PERSISTENT_ROWS,
    ROOT_STATE,
    EmissionColumn,
    StateRow,
)
from models.conformer.nemo_checkpoint import load_nemo_checkpoint
from models.loading.checkpoint import Checkpoint
from models.loading.tokenizer import Tokenizer
from models.types import DecodeOptions
from server.commands.bench.wer import compute_wer
from server.engine.session_manager import SessionManager
from server.ipc import messages
from tests.support.data import (
    NEMO_HYBRID,
    add_noise,
    get_test_checkpoint,
    load_speech_clips,
    load_test_clips,
    make_silence,
    make_synthetic_audio,
    normalize_words,
)
from tests.support.model_harness import ModelHarness

WHOLE_CLIP_SAMPLES = 10**6  # a frame size that feeds any clip at once
FRONTEND_ID = b"frontend"


@pytest.fixture(scope="module")
def harness(device):
    return ModelHarness(get_test_checkpoint("nemotron-en"), device, max_streams=16)


@pytest.fixture(scope="module")
def high_weight_harness(device):
    """Most of the checkpoint's words are one token, which the default weight barely boosts."""
    checkpoint = get_test_checkpoint("nemotron-en")
    return ModelHarness(checkpoint, device, max_streams=16, keyword_weight=3.25)


@pytest.fixture(scope="module")
def clips():
    return load_test_clips()


@pytest.fixture(scope="module")
def keyword_tokenizer():
    conformer = load_nemo_checkpoint(Checkpoint.find(str(NEMO_HYBRID)))
    return KeywordTokenizer(conformer.tokenizer, conformer.config.blank_id)


class CharacterTokenizer(Tokenizer):
    """Encodes one character per token, though `vocabulary` may also have longer tokens."""

    def __init__(self, vocabulary):
        self.vocabulary = vocabulary
        self._token_ids = {token: token_id for token_id, token in enumerate(vocabulary)}
        super().__init__(control_token_ids=set())

    def encode(self, text):
        return [self._token_ids[character] for character in f" {text}"]

    def get_token_id(self, token):
        return self._token_ids.get(token)

    def _get_token_string(self, token_id):
        return self.vocabulary[token_id]


def encode_row(tokenizer, keywords):
    keyword_tokenizer = KeywordTokenizer(tokenizer, len(tokenizer.vocabulary))
    return keyword_tokenizer.encode_blocks(DecodeOptions(keywords=tuple(keywords))).reshape(1, -1)


def check_last_tokens_boosted(tokenizer, row, sequences):
    """Return whether the last token of each sequence wins over a slightly more likely token.

    The sequences have equal lengths. Their other tokens are certain, and so are always emitted.
    """
    competitor_id, blank_id = len(tokenizer.vocabulary), len(tokenizer.vocabulary) + 1
    token_ids = torch.tensor([list(map(tokenizer.get_token_id, tokens)) for tokens in sequences])
    decode_state = torch.zeros(len(StateRow), len(sequences), dtype=torch.int32)
    decode_state[StateRow.HAS_KEYWORDS], decode_state[StateRow.LAST_TOKEN] = 1, NO_TOKEN
    decode_state[StateRow.END] = token_ids.shape[1]
    for index, token_id in enumerate(token_ids.T):
        logits = torch.full((len(sequences), 1, blank_id + 1), -50.0)
        logits.scatter_(2, token_id[:, None, None], 0.0)
        if index == token_ids.shape[1] - 1:
            logits[:, :, competitor_id] = 0.5
        emission = ops.decode_rnnt_token(
            logits, decode_state, torch.from_numpy(row), 8.0, blank_id, max_symbols_per_frame=1
        )
    return (emission[:, EmissionColumn.TOKEN] == token_ids[:, -1]).tolist()


def transcribe_with_keywords(harness, recordings, keyword_lists, is_live=False):
    streams = [harness.open_stream(is_live, keywords=tuple(words)) for words in keyword_lists]
    listeners = harness.feed_streams(streams, recordings, [WHOLE_CLIP_SAMPLES] * len(streams))
    return [listener.final.text for listener in listeners]


def test_spoken_keywords_reduce_wer_in_noise(high_weight_harness, clips):
    harness = high_weight_harness
    cases = [(clip, snr) for snr in (9, 6, 3) for clip in clips]
    recordings = [add_noise(clip.samples, snr, seed) for seed, (clip, snr) in enumerate(cases)]
    references = [clip.text for clip, _ in cases]

    def measure_wer(keyword_lists):
        hypotheses = transcribe_with_keywords(harness, recordings, keyword_lists)
        return compute_wer(Counter(zip(references, hypotheses)))

    baseline_wer = measure_wer([()] * len(references))
    boosted_wer = measure_wer(map(normalize_words, references))
    print("WER without and with keywords:", baseline_wer, boosted_wer)
    assert boosted_wer <= 0.85 * baseline_wer  # varies with the seed: see benchmarks/keywords.py


# With the delay, the checkpoint is less certain of some words.
@pytest.mark.parametrize(("is_live", "delay"), [(False, 0), (True, 0), (False, 0.05)])
def test_unspoken_keywords_do_not_change_clean_transcripts(harness, clips, is_live, delay):
    all_words = {word for clip in clips for word in normalize_words(clip.text)}
    recordings = [np.concatenate([make_silence(delay), clip.samples]) for clip in clips]
    unspoken_words = [sorted(all_words - set(normalize_words(clip.text))) for clip in clips]
    actual = transcribe_with_keywords(harness, recordings, unspoken_words, is_live)
    assert actual == transcribe_with_keywords(harness, recordings, [()] * len(clips), is_live)


def test_keywords_do_not_affect_other_streams_or_reused_slots(high_weight_harness, clips):
    harness = high_weight_harness
    recordings = [add_noise(clips[-1].samples, 3, 0)] * 2
    keywords = normalize_words(clips[-1].text)

    def transcribe_pair(*keyword_lists):
        return transcribe_with_keywords(harness, recordings, keyword_lists, is_live=True)

    baseline, _ = transcribe_pair((), ())
    boosted, _ = transcribe_pair(keywords, keywords)
    assert baseline != boosted
    assert transcribe_pair(keywords, ()) == [boosted, baseline]
    assert transcribe_pair((), keywords) == [baseline, boosted]


def test_set_keywords_takes_effect_within_a_turn(high_weight_harness, clips):
    harness = high_weight_harness
    samples, keywords = add_noise(clips[-1].samples, 3, 0), tuple(normalize_words(clips[-1].text))

    def transcribe_turn(initial_keywords, updated_keywords):
        stream = harness.open_stream(is_live=True, keywords=initial_keywords)
        stream.feed(make_silence(1).tobytes())
        harness.run_until_idle()
        stream.set_keywords(updated_keywords)
        return harness.feed_streams([stream], [samples], [WHOLE_CLIP_SAMPLES])[0].final.text

    boosted, baseline = transcribe_turn(keywords, keywords), transcribe_turn((), ())
    assert boosted != baseline
    assert transcribe_turn((), keywords) == boosted
    assert transcribe_turn(keywords, ()) == baseline


def test_real_parakeet_spells_spoken_names_as_listed_and_inserts_no_others():
    names = ("Sherburn", "Gryce", "Anthony Lattimer")
    clips = [next(c for c in load_speech_clips() if name.upper() in c.text) for name in names]
    harness = ModelHarness("nvidia/parakeet-tdt-0.6b-v3", Device())
    keywords = (*names, "Theodora", "Winslow", "Heathcliff")

    def find_keywords(**options):
        transcripts = harness.transcribe_files([clip.samples for clip in clips], **options)
        return [[word for word in keywords if word in result.text] for result in transcripts]

    expected = [[name] for name in names]
    assert find_keywords() != expected
    assert find_keywords(keywords=keywords) == expected


def test_keyword_tokenizer_normalizes_text_and_skips_unencodable_keywords(keyword_tokenizer):
    def encode_keywords(*keywords):
        return keyword_tokenizer.encode_blocks(DecodeOptions(keywords=keywords)).tolist()

    assert encode_keywords("Kilo  Tunes") == encode_keywords("kilo tunes")
    assert encode_keywords("kilo tunes") != encode_keywords("kilo") != []
    assert encode_keywords("kilo", "日本", "\u200b") == encode_keywords("kilo")
    assert encode_keywords("<unk>") == encode_keywords("unk")  # text, without its symbols


@pytest.mark.parametrize(
    ("keywords", "tokens", "is_boosted"),
    [
        (["Gryce"], " |G|r|y", True),
        (["Gryce"], " Gr|y", True),
        (["Gryce"], " G|ry|ce", True),
        (["Gryce"], " gr|YCE", True),
        (["gryce"], " Gr|yce", True),
        (["Gryce"], " Gr|ice", False),
        (["Gryce"], " a|G|r|y", False),  # not at the start of a word
        (["Gryce"], " Gr|ice|y", False),  # the match has ended
        (["Gryce"], " Gr| Gr|y", True),  # the match starts again
        (["Gryce"], " G", False),  # a common prefix
        (["Ada"], " Ada", True),
        (["Ada Grace"], " Ada| Gr", True),
        (["Ada Grace", "Gryce"], " Ada| Gr|y", True),  # through the fallback state
        (["Éa"], " |é|a", True),
        (["東京都"], "a|東|京", True),
        (["東京都"], " |東京|都", True),
        (["東京a", "京都"], "東|京|都", True),
    ],
)
def test_keyword_matches_any_tokenization_of_its_text(keywords, tokens, is_boosted):
    subwords = [" G", " Gr", " gr", " a", " Ada", "ry", "ce", "yce", "YCE", "ice", "東京"]
    tokenizer = CharacterTokenizer([*" AGÉacdegryé東京都", *subwords])
    row = encode_row(tokenizer, keywords)
    assert check_last_tokens_boosted(tokenizer, row, [tokens.split("|")]) == [is_boosted]


def test_every_keyword_is_boosted_at_max_characters():
    keyword_count = 1000
    shape = (keyword_count, MAX_KEYWORD_CHARACTERS // keyword_count)
    letters = np.random.default_rng(0).choice(list(ascii_lowercase), shape).tolist()
    pairs = map("".join, product(ascii_lowercase, repeat=2))
    tokenizer = CharacterTokenizer([" ", *ascii_letters, *pairs])
    row = encode_row(tokenizer, map("".join, letters))
    assert row.size <= MAX_KEYWORD_ENTRIES
    assert all(check_last_tokens_boosted(tokenizer, row, [[" ", *word] for word in letters]))


def test_uploading_keywords_resets_keyword_state_of_that_slot_only(harness):
    pipeline = harness.model.live_pipeline
    blocks = pipeline.components.keyword_tokenizer.encode_blocks(DecodeOptions(keywords=("kilo",)))
    keyword_states = pipeline.pool["decode_state"][StateRow.KEYWORD_STATE - PERSISTENT_ROWS.start]
    keyword_states[1:4] = 5
    pipeline._keyword_stage(blocks, make_keyword_rows(slot=2, block_count=len(blocks)))
    assert keyword_states[1:4].tolist() == [5, ROOT_STATE, 5]


def open_session_with_unique_keyword(sessions, session_id, pcm):
    keyword = "".join("aeioudklmn"[int(digit)] for digit in str(session_id))
    batch = [
        messages.OpenLive(session_id),
        messages.Configure(session_id, "hybrid", DecodeOptions(keywords=(keyword,)), None),
        messages.Audio(session_id, pcm),
    ]
    sessions.handle_messages(FRONTEND_ID, batch)


def count_graph_captures(harness):
    return sum(group.capture_count for group in harness.memory.graphs.groups)


@pytest.mark.parametrize("head", ["rnnt", "ctc"])
def test_1100_closed_streams_leak_no_slots_or_keywords(device, head):
    harness = ModelHarness(NEMO_HYBRID, device, head=head, max_streams=20, chunk_ms=160)
    sessions, pipeline = SessionManager(harness.loaded), harness.model.live_pipeline
    keyword_cache = pipeline.components.keyword_tokenizer.cache
    pcm = make_synthetic_audio(3000).tobytes()
    sessions.handle_messages(FRONTEND_ID, [messages.Handshake(0)])
    initial_capture_count = count_graph_captures(harness)

    for first_id in range(1, 1101, 20):
        session_ids = range(first_id, first_id + 20)
        for session_id in session_ids:
            # Half of the sessions have too little audio for a step.
            open_session_with_unique_keyword(
                sessions, session_id, pcm[:200] if session_id % 2 else pcm
            )
        harness.executor.step()
        harness.executor.step()
        assert len(keyword_cache) == len(pipeline.pending_keyword_streams) == 10
        sessions.handle_messages(FRONTEND_ID, list(map(messages.Close, session_ids)))
        harness.run_until_idle()
    assert harness.count_rows_in_use() == 0
    assert not pipeline.pending_keyword_streams
    assert not keyword_cache
    assert count_graph_captures(harness) == initial_capture_count
