# A laptop, or any machine without a GPU.   keel serve --config configs/laptop.yaml
device: cpu
model:
  - nvidia/parakeet-tdt-0.6b-v3  # 25 European languages
  - openai/whisper-base  # other languages and translation; whisper-small is more accurate
max_streams: 2  # both models re-decode each live turn every second, which is CPU-intensive
