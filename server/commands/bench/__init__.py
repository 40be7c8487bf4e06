"""`keel bench`: a load generator for any server with OpenAI's transcription API."""
