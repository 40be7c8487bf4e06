"""The FastConformer encoder, its decoding heads, and its checkpoint formats."""
