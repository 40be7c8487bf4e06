import asyncio

import pytest

from models.types import SAMPLE_RATE
from tests.clients.doc_examples import load_example, run_example
from tests.support.data import concatenate_clips

pytest.importorskip("livekit.plugins.openai")
from livekit import rtc
from livekit.agents import inference, stt
from livekit.agents.utils import http_context

FRAME_SAMPLES = SAMPLE_RATE // 50


async def collect_speech_events(code, clips):
    """Stream `clips` to the example's service as an AgentSession does, and return its events."""
    samples, _ = concatenate_clips(clips, gap=2)
    events = []
    async with http_context.open(), run_example(code)["stt"] as service:
        if not service.capabilities.streaming:
            local_vad = inference.VAD(model="silero")
            service = stt.StreamAdapter(stt=service, vad=local_vad)
        async with service.stream() as stream, asyncio.timeout(60):
            send_task = asyncio.create_task(send_audio(stream, samples))
            while len(get_transcripts(events, stt.SpeechEventType.FINAL_TRANSCRIPT)) < len(clips):
                events.append(await anext(stream))
            await send_task
    return events


async def send_audio(stream, samples):
    for start in range(0, len(samples) - FRAME_SAMPLES, FRAME_SAMPLES):
        pcm = samples[start : start + FRAME_SAMPLES].tobytes()
        stream.push_frame(rtc.AudioFrame(pcm, SAMPLE_RATE, 1, FRAME_SAMPLES))
        await asyncio.sleep(FRAME_SAMPLES / SAMPLE_RATE)


def get_transcripts(events, event_type):
    return [event.alternatives[0].text for event in events if event.type == event_type]


@pytest.mark.parametrize(
    ("mode", "extra_arguments"),
    [
        ("File", ""),
        ("File", 'model="whisper-1"'),  # with this model, the plugin requests verbose_json
        ("Realtime", ""),
        ("Realtime", 'model="gpt-live-transcribe", keywords=["Keel"]'),
    ],
)
def test_livekit_example_transcribes_two_turns(client_fixture, mode, extra_arguments):
    code = load_example(client_fixture.server, "LiveKit", mode, extra_arguments)
    events = asyncio.run(collect_speech_events(code, client_fixture.clips))
    final_transcripts = get_transcripts(events, stt.SpeechEventType.FINAL_TRANSCRIPT)
    interim_transcripts = get_transcripts(events, stt.SpeechEventType.INTERIM_TRANSCRIPT)
    client_fixture.assert_transcripts_match(final_transcripts)
    assert bool(interim_transcripts) == (mode == "Realtime")
