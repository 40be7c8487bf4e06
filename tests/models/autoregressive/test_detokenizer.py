from types import SimpleNamespace

from models.autoregressive.decoder import GenerationResult
from models.autoregressive.detokenizer import detokenize_output


def detokenize_tokens(vocabulary, tokens, start_index=0, is_complete=True):
    result = GenerationResult(tokens=tokens, logprobs=[-0.5] * len(tokens), is_complete=is_complete)
    tokenizer = SimpleNamespace(get_token_bytes=vocabulary.__getitem__)
    return detokenize_output(result, tokenizer, start_index=start_index, duration_seconds=2.5)


def test_token_spans_exclude_header_control_tokens_and_trailing_punctuation():
    vocabulary = [b"header", b"", b" fox", b"", b"trot", b",", b" ", b"7"]
    vocabulary += [b"\xe4\xb8", b"", b"\xad", b" "]  # one character in two tokens, then a space
    output = detokenize_tokens(vocabulary, list(range(len(vocabulary))), start_index=1)
    assert [word.text for word in output.words] == [" foxtrot,", " 7", "中"]
    spans = [(span.start_index, span.stop_index) for span in output.token_spans]
    assert spans == [(2, 5), (6, 8), (8, 11)]
    assert {(word.start, word.end) for word in output.words} == {(0.0, 2.5)}


def test_trailing_loop_is_dropped_only_from_truncated_output():
    vocabulary, tokens = [b" a", b" b"], [0, 1, 1, 1, 1]
    assert len(detokenize_tokens(vocabulary, tokens, is_complete=True).words) == 5
    assert len(detokenize_tokens(vocabulary, tokens, is_complete=False).words) == 2
