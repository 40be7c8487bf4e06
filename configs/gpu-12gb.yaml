# A 12 GB card that also drives a display.   keel serve --config configs/gpu-12gb.yaml
device: cuda:0
model:
  - nvidia/nemotron-3.5-asr-streaming-0.6b
memory_limit: 10GiB  # an upper limit; the memory plan in the log shows the actual usage
max_streams: 512  # 6 MB per stream; startup fails if they exceed memory_limit
