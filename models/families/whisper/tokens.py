"""Whisper's special tokens, and the decoder prompts that are built from them."""

import unicodedata

from models.loading.checkpoint import CheckpointError
from models.loading.language_aliases import LANGUAGE_NAMES
from models.loading.tokenizer import HuggingFaceTokenizer
from models.text.words import is_unspaced
from models.types import DecodeOptions

MIN_MULTILINGUAL_VOCAB_SIZE = 51_865
MAX_CONTEXT_TOKENS = 223  # as in training
CLAUSE_SEPARATORS = ",;:\uff0c\u3001\uff1b\uff1a\u060c"  # also in their CJK and Arabic forms


class SpecialTokens:
    def __init__(self, tokenizer: HuggingFaceTokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self.eos_id = self._get_token_id("endoftext")
        self.start_of_transcript_id = self._get_token_id("startoftranscript")
        self._start_of_previous_id = self._get_token_id("startofprev")
        self._no_timestamps_id = self._get_token_id("notimestamps")
        self.no_speech_id = self._no_timestamps_id - 1  # its name differs between releases
        self._transcribe_id = self._get_token_id("transcribe")
        self._translate_id = self._get_token_id("translate")
        self.is_multilingual = vocab_size >= MIN_MULTILINGUAL_VOCAB_SIZE
        languages = ["en"]
        if self.is_multilingual:
            languages = [code for code in LANGUAGE_NAMES if tokenizer.get_token_id(f"<|{code}|>")]
        self.language_ids = {code: self._get_token_id(code) for code in languages}

    def build_context_tokens(self, options: DecodeOptions) -> list[int]:
        """Encode the keywords and the prompt as the transcript of the preceding audio."""
        if not options.context:
            return []
        tokens = self._tokenizer.encode(" " + _end_sentence(options.context))
        return [self._start_of_previous_id, *tokens[-MAX_CONTEXT_TOKENS:]]

    def build_task_tokens(self, language: str, translate: bool = False) -> list[int]:
        """Return the start-of-transcript sequence, whose length is the same for any arguments."""
        if not self.is_multilingual:
            return [self.start_of_transcript_id, self._no_timestamps_id]
        task_id = self._translate_id if translate else self._transcribe_id
        language_id = self.language_ids[language]
        return [self.start_of_transcript_id, language_id, task_id, self._no_timestamps_id]

    def _get_token_id(self, name: str) -> int:
        if (token_id := self._tokenizer.get_token_id(f"<|{name}|>")) is None:
            raise CheckpointError(f"the tokenizer has no token <|{name}|>")
        return token_id


def _end_sentence(text: str) -> str:
    """End `text` with a full stop, unless it has other final punctuation.

    Whisper continues an unfinished sentence, so it omits speech that equals that sentence's end.
    """
    text = text.rstrip(CLAUSE_SEPARATORS)
    if not text or unicodedata.category(text[-1]) == "Po":
        return text
    return text + ("。" if is_unspaced(text[-1]) else ".")
