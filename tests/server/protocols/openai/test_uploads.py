"""The forms that different HTTP clients give to the same upload."""

import asyncio
import http.client
import json

import httpx
import pytest
from starlette.datastructures import FormData, Headers

from server.protocols.openai.errors import ApiError
from server.protocols.openai.multipart import FORM_LIMITS, read_form
from server.protocols.openai.upload import TranscriptionForm
from tests.support.clients import encode_wav
from tests.support.data import load_test_clips

PATH = "/v1/audio/transcriptions"
MODEL_FIELD = {"model": "nemotron-en"}


@pytest.fixture(scope="module")
def clip():
    return load_test_clips()[3]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_h2c_upgrade_is_ignored_on_every_request_of_a_connection(server, clip, is_chunked):
    files = {"file": clip.path.read_bytes()}
    request = server.http.build_request("POST", PATH, files=files, data=MODEL_FIELD)
    body = [request.read()] if is_chunked else request.read()
    connection = http.client.HTTPConnection(request.url.host, request.url.port, timeout=120)
    for persistence in ("keep-alive", "close"):
        headers = {
            "Content-Type": request.headers["Content-Type"],
            "Connection": f"Upgrade, HTTP2-Settings, {persistence}",
            "Upgrade": "h2c",
            "HTTP2-Settings": "AAMAAABk",
        }
        connection.request("POST", PATH, body, headers)
        assert json.load(connection.getresponse())["text"] == clip.text


def test_file_part_without_filename_may_exceed_field_limit(server, clip):
    content = encode_wav(clip.samples).getvalue()
    assert len(content) > FORM_LIMITS["max_part_size"]
    response = server.http.post(PATH, files={"file": (None, content)}, data=MODEL_FIELD)
    assert response.json()["text"] == clip.text


@pytest.mark.parametrize(("name", "filename"), [("file", "b"), ("file", None), ("file[1]", "b")])
def test_second_file_part_gets_400(server, clip, name, filename):
    content = clip.path.read_bytes()
    response = server.http.post(PATH, files=[("file", content), (name, (filename, content))])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "file")
    assert "2 `file` parts" in response.text


@pytest.mark.parametrize("suffixes", [("", ""), ("[]", "[]"), ("[0]", "[1]"), ("[10]", "")])
def test_list_fields_accept_plain_bracketed_and_indexed_names(suffixes):
    expected = {
        "timestamp_granularities": ["word", "segment"],
        "languages": ["en", "fr"],
        "keywords": ["Keel", "Ada"],
        "include": ["logprobs", "other"],
    }
    items = [
        (name + suffix, value)
        for name, values in expected.items()
        for suffix, value in zip(suffixes, values)
    ]
    form = TranscriptionForm.from_form_data(FormData([*items, ("timestamp_granularities[]", "")]))
    assert form.model_dump(include=set(expected)) == expected


def parse_form(convert_form_data, **request_arguments):
    """Encode a form with httpx, parse it, and return `convert_form_data(form_data)`."""
    request = httpx.Request("POST", PATH, **request_arguments)

    async def generate_body():
        yield request.read()

    async def parse():
        async with read_form(Headers(request.headers), generate_body()) as form_data:
            return convert_form_data(form_data)

    return asyncio.run(parse())


def test_longest_prompt_and_keywords_fit_in_form_limit():
    four_byte_character = "\U00020000"
    keywords, prompt = [four_byte_character * 200] * 1000, four_byte_character * 16_000
    parts = [(f"keywords[{index}]", keyword) for index, keyword in enumerate(keywords)]
    files = [(name, (None, text, "text/plain; charset=utf-8")) for name, text in parts]
    form = parse_form(TranscriptionForm.from_form_data, files=files, data={"prompt": prompt})
    assert (form.keywords, form.prompt) == (keywords, prompt)


@pytest.mark.parametrize(
    ("name", "value"), [("a", "a" * 4000), ("a" * 4000, "")], ids=["value", "name"]
)
def test_field_values_or_names_over_form_limit_raise_error(name, value):
    with pytest.raises(ApiError, match="exceed 1 MiB in total"):
        parse_form(len, files=[(name, (None, value))] * 300)


def test_content_of_file_parts_other_than_audio_is_discarded():
    files = [("other", b"12"), ("file", b"123"), ("file", b"1234")]
    sizes = parse_form(lambda form: [file.size for _, file in form.multi_items()], files=files)
    assert sizes == [0, 3, 0]
