"""Whisper, from tiny to large-v3-turbo."""
