"""A continuous-batching decoder, its KV cache, and the `WindowRecognizer` that uses them."""
