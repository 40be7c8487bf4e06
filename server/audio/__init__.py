"""Decoding of uploaded files and live frames to 16 kHz mono PCM."""
