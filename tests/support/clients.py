"""A synchronous realtime client, and encoders for audio uploads."""

import base64
import io
import json

import av
import soundfile
from websockets.sync.client import connect

from models.types import SAMPLE_RATE

PCM_16K = {"type": "audio/pcm", "rate": SAMPLE_RATE}
RECEIVE_TIMEOUT_SECONDS = 120


def encode_wav(samples, rate=SAMPLE_RATE, format="WAV"):
    """Return a BytesIO of `samples`, [samples] or [samples, channels], in a libsndfile `format`."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format=format)
    file.seek(0)
    return file


def encode_audio(samples, container, codec, rate=48_000, layout="stereo"):
    """Return the bytes of a file that FFmpeg encodes from 16 kHz mono int16 `samples`."""
    # libmp3lame can fail at its default bit rate.
    codec_options = {"bit_rate": 64_000} if codec == "libmp3lame" else {}
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout, **codec_options)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = SAMPLE_RATE, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def get_event_type(event):
    """Return the last component of the event's dotted type, such as "delta"."""
    return event["type"].rpartition(".")[2]


class RealtimeClient:
    """A connection to /v1/realtime. `events` records every event that has been received.

    Methods take an `event_type` in the form that `get_event_type` returns.
    """

    def __init__(self, server, query="", **connect_options):
        url = server.url.replace("http", "ws") + "/v1/realtime" + query
        default_options = {"proxy": None, "max_queue": None, "ping_interval": None}
        if server.key and "subprotocols" not in connect_options:
            default_options["additional_headers"] = {"Authorization": f"Bearer {server.key}"}
        self.socket = connect(url, **default_options | connect_options)
        self.events = []

    def __enter__(self):
        self.socket.__enter__()
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, event_type, **fields):
        """Send an event. An `event_type` without a dot gets the prefix "input_audio_buffer."."""
        prefix = "" if "." in event_type else "input_audio_buffer."
        self.socket.send(json.dumps({"type": prefix + event_type, **fields}))

    def update(self, include=None, **audio_input):
        """Send a session.update without waiting for the response."""
        self.send("session.update", session={"audio": {"input": audio_input}, "include": include})

    def configure(self, vad=False, include=None, format=PCM_16K, **transcription):
        """Update the session, and return the configuration that the server confirms."""
        turn_detection = {"type": "server_vad"} if vad else None
        self.update(
            include, format=format, transcription=transcription, turn_detection=turn_detection
        )
        return self.wait_for_event("updated")["session"]

    def send_audio(self, samples, size=5120, binary=True):
        """Send `samples` in frames of `size` bytes, as binary messages or as base64 events."""
        pcm = samples.tobytes()
        for start in range(0, len(pcm), size):
            frame = pcm[start : start + size]
            if binary:
                self.socket.send(frame)
            else:
                self.send("append", audio=base64.b64encode(frame).decode())

    def transcribe_turn(self, samples, **send_options):
        """Send and commit `samples`, and return the "completed" event."""
        self.send_audio(samples, **send_options)
        self.send("commit")
        return self.wait_for_event("completed")

    def receive_event(self, timeout=RECEIVE_TIMEOUT_SECONDS):
        """Record and return the next event, or raise TimeoutError after `timeout` seconds."""
        event = json.loads(self.socket.recv(timeout=timeout))
        self.events.append(event)
        return event

    def wait_for_event(self, event_type):
        """Return the next event of `event_type`. An error event before it fails the test."""
        while True:
            event = self.receive_event()
            if get_event_type(event) == event_type:
                return event
            assert get_event_type(event) not in ("error", "failed"), event

    def read_until_closed(self):
        """Receive events until ConnectionClosed is raised. An error event fails the test."""
        self.wait_for_event(None)

    def finish(self):
        """Wait until every committed turn is completed, and return all the transcripts."""
        self.send("clear")
        self.wait_for_event("cleared")
        while len(self.get_events("completed")) < len(self.get_events("committed")):
            self.wait_for_event("completed")
        return [event["transcript"] for event in self.get_events("completed")]

    def get_events(self, event_type):
        return [event for event in self.events if get_event_type(event) == event_type]
