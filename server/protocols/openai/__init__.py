"""OpenAI's file and realtime transcription protocols."""
