"""The routes of the web page. `tests/clients/test_browser.py` runs the page itself."""

import json
import re

from models.types import SAMPLE_RATE
from server.web.routes import STATIC_FILES
from tests.server.frontend.app_client import create_app_client
from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import concatenate_clips, load_test_clips, make_call

MEDIA_TYPES = {".html": "text/html", ".js": "javascript", ".css": "text/css", ".svg": "image/svg"}
LINK_PATTERN = re.compile(r'(?:href=|src=|from |import |new URL\()"([^"]*)"')


def test_static_files_load_without_key_under_strict_content_security_policy():
    client = create_app_client(api_key="s3cret")
    for url_path, file in STATIC_FILES.items():
        response = client.get(url_path)
        assert response.content == file.read_bytes()
        assert MEDIA_TYPES[file.suffix] in response.headers["content-type"]
        directives = response.headers["content-security-policy"].split("; ")
        policy = dict(directive.split(" ", 1) for directive in directives)
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}


def test_static_files_link_only_to_each_other():
    links = {
        link for file in STATIC_FILES.values() for link in LINK_PATTERN.findall(file.read_text())
    }
    linked_names = {link.removeprefix("static/").removeprefix("./") for link in links}
    assert linked_names == {url_path.rpartition("/")[2] for url_path in STATIC_FILES}


def test_realtime_accepts_every_language_that_page_models_lists(server):
    models = server.http.get("/page/models").json()
    expected_names = [model.id for model in server.openai.models.list()]
    assert [model["name"] for model in models] == expected_names
    with RealtimeClient(server) as client:
        for model in models:
            assert any(label.startswith("English") for label in model["languages"].values())
            for language in model["languages"]:
                client.configure(model=model["name"], language=language)  # fails on an error event


def test_page_transcript_downloads_equal_api_responses(server):
    audio = encode_wav(concatenate_clips(load_test_clips()[3:5])[0]).read()
    fields = {"model": "nemotron-en", "response_format": "srt"}
    response = server.http.post("/page/transcript", files={"file": audio}, data=fields)
    *text_updates, last_update = map(json.loads, response.text.splitlines())
    expected = {
        extension: server.post(audio, model="nemotron-en", response_format=response_format).text
        for extension, response_format in {"txt": "text", "srt": "srt", "vtt": "vtt"}.items()
    }
    assert last_update == {"downloads": expected}
    assert "radio" in expected["txt"]
    assert "".join(update["text"] for update in text_updates).strip() == expected["txt"].strip()


def test_page_transcript_of_call_has_every_turn_and_the_file_duration(server):
    samples, turns = make_call()
    files, fields = {"file": encode_wav(samples)}, {"model": "nemotron-en"}
    response = server.http.post("/page/transcript", files=files, data=fields)
    *text_updates, _ = map(json.loads, response.text.splitlines())
    assert "".join(update["text"] for update in text_updates) == " ".join(text for _, text in turns)
    assert text_updates[-1]["seconds"] == len(samples) / SAMPLE_RATE
