"""Checkpoints, weights and tokenizers."""
