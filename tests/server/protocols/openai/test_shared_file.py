import contextlib
import io

import pytest

from server.audio.container import AudioDecodeError
from server.audio.files import decode_file_chunks
from server.protocols.openai.shared_file import SharedFile
from tests.support.clients import encode_audio
from tests.support.data import make_synthetic_audio

SAMPLE_COUNT = 16_000 * 100


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("matroska", "flac")])
def test_decoder_stops_without_reading_upload_that_was_closed(container, codec, capfd):
    upload = io.BytesIO(encode_audio(make_synthetic_audio(SAMPLE_COUNT), container, codec))
    with upload, SharedFile(upload) as file:
        chunks = decode_file_chunks(file, max_seconds=1000)
        decoded_chunks = [next(chunks)]
    with contextlib.suppress(AudioDecodeError):
        decoded_chunks.extend(chunks)
    assert sum(map(len, decoded_chunks)) // 2 < SAMPLE_COUNT
    assert not capfd.readouterr().err
