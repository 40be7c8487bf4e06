import asyncio

import pytest

from models.types import SAMPLE_RATE
from tests.clients.doc_examples import load_example, run_example
from tests.support.data import concatenate_clips

pytest.importorskip("pipecat.services.openai.stt")
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.audio.vad.vad_analyzer import VADParams
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.audio.vad_processor import VADProcessor
from pipecat.workers.runner import WorkerRunner

FRAME_SAMPLES = SAMPLE_RATE // 50
TRANSCRIPT_FRAME_TYPES = frames.TranscriptionFrame, frames.InterimTranscriptionFrame


def build_worker(code, use_client_vad):
    processors = [run_example(code)["stt"]]
    if use_client_vad:
        analyzer = SileroVADAnalyzer(params=VADParams(stop_secs=0.6))
        processors.insert(0, VADProcessor(vad_analyzer=analyzer))
    worker = PipelineWorker(Pipeline(processors), enable_rtvi=False)
    worker.set_reached_downstream_filter(TRANSCRIPT_FRAME_TYPES)
    return worker


async def collect_output_frames(code, clips, use_client_vad):
    """Stream `clips` through the example's pipeline, and return its transcript and error frames."""
    worker = build_worker(code, use_client_vad)
    samples, _ = concatenate_clips(clips, gap=2)
    output_frames = []
    pipeline_started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: pipeline_started.set())
    for event_name in ("on_frame_reached_downstream", "on_pipeline_error"):
        worker.add_event_handler(event_name, lambda _, frame: output_frames.append(frame))

    def has_all_transcripts():
        return len(get_transcripts(output_frames, frames.TranscriptionFrame)) >= len(clips)

    async def send_audio():
        await pipeline_started.wait()
        for start in range(0, len(samples), FRAME_SAMPLES):
            pcm = samples[start : start + FRAME_SAMPLES].tobytes()
            await worker.queue_frame(frames.InputAudioRawFrame(pcm, SAMPLE_RATE, 1))
            await asyncio.sleep(FRAME_SAMPLES / SAMPLE_RATE)
        while not has_all_transcripts():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await worker.queue_frame(frames.EndFrame())

    runner = WorkerRunner(handle_sigint=False)
    await runner.add_workers(worker)
    await asyncio.wait_for(asyncio.gather(runner.run(), send_audio()), timeout=60)
    return output_frames


def get_transcripts(output_frames, frame_type):
    return [frame.text for frame in output_frames if isinstance(frame, frame_type)]


@pytest.mark.parametrize(
    ("mode", "extra_arguments"),
    [("File", ""), ("Realtime", ""), ("Realtime", 'turn_detection={"type": "server_vad"}')],
)
def test_pipecat_example_transcribes_two_turns(client_fixture, mode, extra_arguments):
    code = load_example(client_fixture.server, "Pipecat", mode, extra_arguments)
    use_client_vad = "server_vad" not in extra_arguments
    output_frames = asyncio.run(collect_output_frames(code, client_fixture.clips, use_client_vad))
    final_transcripts = get_transcripts(output_frames, frames.TranscriptionFrame)
    interim_transcripts = get_transcripts(output_frames, frames.InterimTranscriptionFrame)
    client_fixture.assert_transcripts_match(final_transcripts)
    assert bool(interim_transcripts) == (mode == "Realtime")
    assert [frame for frame in output_frames if not isinstance(frame, TRANSCRIPT_FRAME_TYPES)] == []
