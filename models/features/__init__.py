"""Mel features, and the layout of audio in a stage's input."""
