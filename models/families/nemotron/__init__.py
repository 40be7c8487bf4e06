"""Nemotron streaming ASR (English and 3.5), and other cache-aware FastConformers from NeMo."""
