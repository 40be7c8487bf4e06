"""Live and file transcription with any `WindowRecognizer`, independent of its decoder type."""
