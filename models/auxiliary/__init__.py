"""Models that support a speech recognizer, such as voice activity detection (VAD)."""
