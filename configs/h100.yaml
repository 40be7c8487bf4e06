# An 80 GB H100 with 16 cores, for live English.   keel serve --config configs/h100.yaml
device: cuda:0
model:
  - nvidia/nemotron-speech-streaming-en-0.6b
chunk_ms: 160  # 80 has lower latency and lower throughput; 560 and 1120 have more lookahead
max_streams: 5000  # with JSON frames and server VAD; 8000 with binary frames and commits
