"""Measures other implementations on the same workloads, each tuned. `benchmarks.speed` runs this.

The timings exclude networking and file reading. This module imports nothing from Keel, so that it
can run in a separate environment.
"""

import importlib.util
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import soundfile
import torch

SAMPLE_RATE = 16_000
NEMO_FRAME_MS = 80
NEMO_LEFT_CONTEXT_FRAMES = 70
NEMO_MEL_BINS = 128
WHISPER_WINDOW_SECONDS = 30


def print_results(peer, **results):
    print(json.dumps({"peer": peer, **results}), flush=True)


def measure_min_seconds(function, run_count=2):
    """Return the shortest of `run_count` timings of `function`. The first run is the warm-up."""
    durations = []
    for _ in range(run_count):
        torch.cuda.synchronize()
        start_time = time.monotonic()
        function()
        torch.cuda.synchronize()
        durations.append(time.monotonic() - start_time)
    return min(durations)


def load_english_clips(manifest):
    """Return the float32 samples and the reference texts of the clips not in another language."""
    all_entries = map(json.loads, Path(manifest).read_bytes().splitlines())
    entries = [entry for entry in all_entries if entry.get("language", "en") == "en"]
    paths = [Path(manifest).parent / entry["audio"] for entry in entries]
    clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
    return clips, [entry["text"] for entry in entries]


def benchmark_nemo():
    """Measure only the streaming encoder, with caches that are already in batch order."""
    from nemo.collections.asr.modules import ConformerEncoder

    with torch.device("cuda"):
        encoder = ConformerEncoder(
            feat_in=NEMO_MEL_BINS, n_layers=24, d_model=1024, n_heads=8,
            use_bias=False, xscaling=False, conv_kernel_size=9,
            subsampling="dw_striding", subsampling_factor=8, subsampling_conv_channels=256,
            causal_downsampling=True, conv_norm_type="layer_norm", conv_context_size="causal",
            att_context_style="chunked_limited",
            att_context_size=[[NEMO_LEFT_CONTEXT_FRAMES, frames] for frames in (13, 1, 0)],
        ).to("cuda", torch.bfloat16).eval()  # fmt: skip
    for lookahead_frames in (0, 1, 13):
        seconds_per_chunk = min(
            measure_nemo_step(encoder, lookahead_frames, batch_size) / batch_size
            for batch_size in (256, 1024)
        )
        chunk_ms = NEMO_FRAME_MS * (lookahead_frames + 1)
        throughput = round(chunk_ms / 1000 / seconds_per_chunk)
        print_results(f"NeMo encoder, {chunk_ms} ms", audio_seconds_per_second=throughput)


def measure_nemo_step(encoder, lookahead_frames, batch_size):
    encoder.set_default_att_context_size([NEMO_LEFT_CONTEXT_FRAMES, lookahead_frames])
    encoder.setup_streaming_params()
    attention_cache, conv_cache, cache_lengths = encoder.get_initial_cache_state(
        batch_size, torch.bfloat16, "cuda"
    )
    config = encoder.streaming_cfg
    frame_count = config.chunk_size[1] + config.pre_encode_cache_size[1]
    step = partial(
        encoder.cache_aware_stream_step,
        processed_signal=torch.randn(batch_size, NEMO_MEL_BINS, frame_count).to(attention_cache),
        processed_signal_length=torch.full_like(cache_lengths, frame_count),
        cache_last_channel=attention_cache,
        cache_last_time=conv_cache,
        cache_last_channel_len=cache_lengths + NEMO_LEFT_CONTEXT_FRAMES,
        keep_all_outputs=False,
    )
    return measure_min_seconds(step, run_count=4)


def benchmark_qwen(checkpoint_directory, manifest):
    from transformers import AutoProcessor, Qwen3ASRForConditionalGeneration

    model = Qwen3ASRForConditionalGeneration.from_pretrained(checkpoint_directory, dtype="auto")
    model.cuda()
    processor = AutoProcessor.from_pretrained(checkpoint_directory)
    clips, _ = load_english_clips(manifest)
    request = processor.apply_transcription_request(clips, language="Chinese")
    for batch_size in (1, 128, 512):
        clip_indices = torch.arange(batch_size) % len(clips)
        inputs = {name: value[clip_indices].cuda() for name, value in request.items()}
        inputs["input_features"] = inputs["input_features"].to(model.dtype)
        seconds = measure_min_seconds(partial(model.generate, **inputs, max_new_tokens=200))
        audio_seconds = sum(len(clips[index]) for index in clip_indices) / SAMPLE_RATE
        print_results(
            f"transformers, batch {batch_size}",
            ms=round(1000 * seconds),
            audio_seconds_per_second=round(audio_seconds / seconds),
        )


def benchmark_whisper(checkpoint_directory, manifest, token_count=103):
    from transformers import (
        GenerationMixin,
        WhisperFeatureExtractor,
        WhisperForConditionalGeneration,
    )

    model = WhisperForConditionalGeneration.from_pretrained(checkpoint_directory, dtype="auto")
    model.cuda()
    clips, _ = load_english_clips(manifest)
    extractor = WhisperFeatureExtractor(model.config.num_mel_bins)
    features = extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    for batch_size in (64, 256):
        clip_indices = torch.arange(batch_size) % len(features)
        prompt_ids = torch.full((batch_size, 4), model.config.decoder_start_token_id)
        # Whisper's own `generate` adds a loop over segments, which misbehaves with random weights.
        generate = partial(
            GenerationMixin.generate,
            model,
            input_features=features[clip_indices].to("cuda", model.dtype),
            decoder_input_ids=prompt_ids.cuda(),
            min_new_tokens=token_count,
            max_new_tokens=token_count,
        )
        throughput = round(WHISPER_WINDOW_SECONDS * batch_size / measure_min_seconds(generate))
        print_results(f"transformers, batch {batch_size}", audio_seconds_per_second=throughput)


def benchmark_faster_whisper(model_name, manifest):
    from ctranslate2.converters import TransformersConverter

    def run_in_new_process(label, **model_options):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            future = executor.submit(run_faster_whisper, directory, manifest, model_options)
        print_results(f"faster-whisper int8, {label}", **future.result())

    with tempfile.TemporaryDirectory() as directory:
        converter = TransformersConverter(model_name, copy_files=["tokenizer.json"])
        converter.convert(directory, quantization="int8", force=True)
        run_in_new_process("stock")
        for name in ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"):
            os.environ[name] = str(1 << 30)  # glibc reads these at process startup
        run_in_new_process("tuned", cpu_threads=1, num_workers=os.cpu_count())


def run_faster_whisper(model_directory, manifest, model_options):
    """Return the throughput, and the (reference, transcript) pairs for the caller to score."""
    from faster_whisper import WhisperModel

    model = WhisperModel(model_directory, "cpu", compute_type="int8", **model_options)
    clips, references = load_english_clips(manifest)

    def transcribe_clip(clip):
        segments, _ = model.transcribe(clip, language="en", beam_size=1, without_timestamps=True)
        return " ".join(segment.text for segment in segments)

    transcribe_clip(clips[0])  # warm-up
    start_time = time.monotonic()
    with ThreadPoolExecutor(model_options.get("num_workers", 1)) as executor:
        transcripts = list(executor.map(transcribe_clip, clips))
    throughput = sum(map(len, clips)) / SAMPLE_RATE / (time.monotonic() - start_time)
    return {
        "audio_seconds_per_second": round(throughput, 1),
        "transcript_pairs": list(zip(references, transcripts)),
    }


def benchmark_onnx_encoder(model_name, manifest):
    """Time Parakeet's encoder alone in int8, without feature extraction or decoding."""
    import onnxruntime
    from transformers import AutoFeatureExtractor

    extractor, (clips, _) = (
        AutoFeatureExtractor.from_pretrained(model_name),
        load_english_clips(manifest),
    )
    inputs = [
        {"features": extractor(clip, sampling_rate=SAMPLE_RATE, return_tensors="np").input_features}
        for clip in clips
    ]
    core_count = len(os.sched_getaffinity(0))
    for label, path in export_int8_encoders(model_name).items():
        for worker_count in (1, core_count):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = core_count // worker_count
            run_encoder = partial(onnxruntime.InferenceSession(path, options).run, None)
            run_encoder(inputs[0])  # warm-up
            start_time = time.monotonic()
            with ThreadPoolExecutor(worker_count) as executor:
                list(executor.map(run_encoder, inputs))
            throughput = sum(map(len, clips)) / SAMPLE_RATE / (time.monotonic() - start_time)
            print_results(
                f"ONNX Runtime int8 encoder, {label}",
                workers=worker_count,
                audio_seconds_per_second=round(throughput, 1),
            )


def export_int8_encoders(model_name):
    """Return the paths of a stock and a tuned quantisation, which are cached across runs."""
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from transformers import AutoModel

    directory = Path(tempfile.gettempdir()) / "keel-benchmarks" / "onnx" / model_name
    paths = {"stock": directory / "stock.onnx", "tuned": directory / "tuned.onnx"}
    if all(path.exists() for path in paths.values()):
        return paths
    directory.mkdir(parents=True, exist_ok=True)
    encoder = AutoModel.from_pretrained(model_name, attn_implementation="eager").encoder
    with tempfile.TemporaryDirectory() as export_directory:
        float_path = f"{export_directory}/float.onnx"
        torch.onnx.export(
            encoder,
            (torch.zeros(1, 800, encoder.config.num_mel_bins),),
            float_path,
            input_names=["features"],
            dynamic_axes={"features": {1: "mel_frames"}},
            dynamo=False,
        )
        quantize_dynamic(float_path, paths["stock"], weight_type=QuantType.QUInt8)
        # Quantised convolutions are slower than float ones.
        quantize_dynamic(float_path, paths["tuned"], ["MatMul"], weight_type=QuantType.QInt8)
    return paths


BENCHMARKS = {
    "nemo": benchmark_nemo,
    "qwen": benchmark_qwen,
    "whisper": benchmark_whisper,
    "faster_whisper": benchmark_faster_whisper,
    "onnxruntime": benchmark_onnx_encoder,
}


def main(peer, *arguments):
    if peer in ("nemo", "faster_whisper", "onnxruntime") and not importlib.util.find_spec(peer):
        sys.exit(f"{peer} is not installed, so it was not measured")
    with torch.no_grad():
        BENCHMARKS[peer](*arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
