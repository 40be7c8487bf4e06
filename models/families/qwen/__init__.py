"""Qwen3-ASR, and the forced aligner that shares its architecture."""
