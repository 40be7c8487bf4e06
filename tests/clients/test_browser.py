"""The web page in Chromium, with a WAV file as the microphone input."""

import contextlib
import re
import shutil
import socket
import subprocess

import pytest

from tests.support.clients import RealtimeClient, encode_wav
from tests.support.data import WHISPER_TINY, concatenate_clips, load_speech_clip, make_silence
from tests.support.server import Server, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

CHROMIUM_PATH = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM_PATH, reason="needs chromium")

API_KEY = "s3cret/+="  # has characters that a subprotocol must percent-encode
TEST_HOSTNAME = "keel.test"  # mapped to loopback; over http it is not a secure context
# Each clip is one turn.
SHORT_CLIP_NAME = "1688-142285-0002"
LONG_CLIP_NAME = "1995-1837-0001"

# Clicks Stop as soon as `seconds` of audio have been sent.
STOP_AFTER_SECONDS_SCRIPT = """(seconds) => {
  const originalSend = WebSocket.prototype.send;
  let remainingSamples = seconds * new AudioContext().sampleRate;
  WebSocket.prototype.send = function (data) {
    originalSend.call(this, data);
    if (typeof data === "string" || remainingSamples <= 0) return;
    remainingSamples -= data.length;
    if (remainingSamples <= 0) document.getElementById("record-button").click();
  };
}"""
DROP_FILE_SCRIPT = """([name, bytes]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
NGINX_CONFIG_TEMPLATE = """daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .;
  fastcgi_temp_path .; scgi_temp_path .; uwsgi_temp_path .;
  server {
    listen 127.0.0.1:%d ssl; ssl_certificate tls.pem; ssl_certificate_key tls.key;
    location /speech/ {
      proxy_pass %s/;
      proxy_http_version 1.1;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-Proto $scheme;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection $http_connection;
    }
  }
}"""


@pytest.fixture(scope="module")
def shared_server():
    with Server(WHISPER_TINY, key=API_KEY, max_streams=1, max_upload="2MB") as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(shared_server.is_idle)


@pytest.fixture
def open_page(tmp_path):
    """Yield a function that opens a page. An exception or a CSP violation in it fails the test."""
    browser_errors = []

    def record_console_error(message):
        if message.type == "error" and not re.match("Failed to load|WebSocket conn", message.text):
            browser_errors.append(message.text)

    def open_page(url, key=API_KEY, microphone_samples=None, allow_microphone=True, **page_options):
        flags = [f"--host-resolver-rules=MAP {TEST_HOSTNAME} 127.0.0.1", "--no-proxy-server"]
        if microphone_samples is not None:
            (tmp_path / "microphone.wav").write_bytes(encode_wav(microphone_samples).read())
            flags.append("--use-fake-device-for-media-stream")
            flags.append(f"--use-file-for-fake-audio-capture={tmp_path}/microphone.wav%noloop")
        if allow_microphone:
            flags.append("--use-fake-ui-for-media-stream")
        else:
            flags.append("--deny-permission-prompts")
        browser = playwright_driver.chromium.launch(executable_path=CHROMIUM_PATH, args=flags)
        page = browser.new_page(**page_options)
        page.on("pageerror", browser_errors.append)
        page.on("console", record_console_error)
        page.goto(url)
        if key:
            submit_api_key(page, key)
        return page

    with playwright.sync_playwright() as playwright_driver:
        yield open_page
    assert not browser_errors


def submit_api_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def press_button(page, name):
    page.get_by_role("button", name=name).press("Enter")


def choose_file(page, content, name="talk.wav"):
    with page.expect_file_chooser() as chooser:
        press_button(page, "Choose a file")
    chooser.value.set_files({"name": name, "mimeType": "audio/wav", "buffer": content})


def get_alerts(page):
    return page.get_by_role("alert").filter(has_text=re.compile(r"\S"))


def get_metric_tile(page, title):
    return page.get_by_role("figure").filter(has_text=title)


def fits_viewport_width(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_page_prompts_for_api_key_until_it_is_valid(server, open_page):
    page = open_page(server.url, key="wrong")
    expect(get_alerts(page)).to_have_text("That key is wrong.")
    submit_api_key(page, API_KEY)
    expect(page.get_by_label("Model")).to_have_value(
        server.http.get("/v1/models").json()["data"][0]["id"]
    )
    page.reload()
    expect(page.locator("#server-status")).to_have_text("Ready")


def test_page_updates_transcript_and_metrics_while_streaming(server, open_page):
    samples, _ = concatenate_clips([load_speech_clip(LONG_CLIP_NAME)] * 2, gap=0)
    page = open_page(server.url, microphone_samples=samples)
    page.get_by_label("Language").select_option(label="English")
    page.get_by_label("Keywords").fill("cotton")
    with page.expect_websocket() as websocket_info:
        press_button(page, "Start listening")
    received_frames = []
    websocket_info.value.on("framereceived", lambda frame: received_frames.append(frame))
    expect(page.locator(".partial-text")).to_contain_text(re.compile(r"\w"))
    expect(get_metric_tile(page, "Streams")).to_contain_text("1 of 1")
    expect(get_metric_tile(page, "Lag")).to_contain_text(re.compile(r"\d ms"))
    expect(get_metric_tile(page, "Host memory")).to_contain_text(re.compile(r"\d [MG]iB"))
    page.get_by_label("Keywords").fill("cotton, hopes")
    page.keyboard.press("Tab")
    expect(page.get_by_role("log")).to_contain_text(
        re.compile("first great sorrow.*built around it", re.I)
    )
    assert any(
        '"language":"en","keywords":["cotton","hopes"]' in frame for frame in received_frames
    )
    press_button(page, "Stop")
    expect(get_metric_tile(page, "Streams")).to_contain_text("0 of 1")
    expect(get_alerts(page)).to_have_count(0)


def test_stop_button_in_mid_sentence_keeps_last_word(server, open_page):
    samples = load_speech_clip(LONG_CLIP_NAME).samples
    word_timestamp_fields = {"response_format": "verbose_json", "timestamp_granularities": "word"}
    words = server.post(encode_wav(samples), **word_timestamp_fields).json()["words"]
    page = open_page(server.url, microphone_samples=samples)
    stop_seconds = next(word["end"] for word in words if "itself" in word["word"])
    page.evaluate(STOP_AFTER_SECONDS_SCRIPT, stop_seconds)
    press_button(page, "Start listening")
    expect(page.locator("#live-status")).to_have_text("Listening")
    expect(page.locator("#live-status")).to_be_empty()
    assert "itself" in page.get_by_role("log").inner_text()
    assert page.locator(".partial-text").count() == get_alerts(page).count() == 0


def test_dropped_file_yields_transcript_and_downloads(server, open_page):
    audio = load_speech_clip(SHORT_CLIP_NAME).path.read_bytes()
    page = open_page(server.url, viewport={"width": 320, "height": 640})
    expect(page.get_by_label("Model")).to_be_visible()
    page.evaluate(DROP_FILE_SCRIPT, ["<i>talk.flac", list(audio)])
    expect(page.get_by_label("File transcript")).to_contain_text("so silly")
    expect(page.locator("#file-status")).to_have_text("<i>talk.flac, 0:03")
    for label, suffix in (("Text", "txt"), ("SRT", "srt"), ("VTT", "vtt")):
        with page.expect_download() as download:
            page.get_by_role("link", name=label).click()
        expected = server.post(audio, response_format=label.lower()).text
        assert download.value.path().read_text() == expected
        assert download.value.suggested_filename.endswith(f"talk.{suffix}")
    assert fits_viewport_width(page)


def test_invalid_oversized_or_silent_file_shows_reason(server, open_page):
    page = open_page(server.url)
    choose_file(page, b"not audio")
    expect(get_alerts(page)).to_have_text(server.post(b"not audio").json()["error"]["message"])
    choose_file(page, bytes(3_000_000))
    expect(get_alerts(page)).to_contain_text("larger than this server's limit")
    choose_file(page, encode_wav(make_silence(1)).read())
    expect(page.locator("#file-status")).to_have_text("No speech was found in talk.wav.")


def test_cancel_button_aborts_file_request(server, open_page):
    page = open_page(server.url)
    samples, _ = concatenate_clips([load_speech_clip(LONG_CLIP_NAME)] * 8)
    choose_file(page, encode_wav(samples, format="FLAC").read())
    expect(page.locator("#file-status")).to_contain_text("Transcribing")
    press_button(page, "Cancel")
    wait_until(server.is_idle)
    expect(page.locator("#file-status")).to_have_text("Cancelled.")
    assert get_alerts(page).count() == 0


def test_unavailable_microphone_shows_reason(server, open_page):
    blocked_page = open_page(server.url, microphone_samples=make_silence(1), allow_microphone=False)
    insecure_page = open_page(server.url.replace("127.0.0.1", TEST_HOSTNAME))
    no_device_page = open_page(server.url)
    no_device_page.evaluate("""() => {  // independent of the host's audio devices
      const devices = navigator.mediaDevices;
      devices.getUserMedia = () => Promise.reject(new DOMException("", "NotFoundError"));
    }""")
    cases = (
        (blocked_page, "is blocked"),
        (insecure_page, "https"),
        (no_device_page, "No microphone"),
    )
    for page, expected_message in cases:
        press_button(page, "Start listening")
        expect(get_alerts(page)).to_contain_text(expected_message)


def test_page_reports_full_or_restarting_server_and_recovers(server, open_page):
    samples, _ = concatenate_clips([load_speech_clip(SHORT_CLIP_NAME)])
    page = open_page(server.url, microphone_samples=samples)
    with RealtimeClient(server):
        press_button(page, "Start listening")
        expect(get_alerts(page)).to_contain_text("The server is full")
    wait_until(server.is_idle)
    press_button(page, "Start listening")
    expect(page.locator("#live-status")).to_have_text("Listening")
    server.get_engine_process().kill()
    expect(get_alerts(page)).to_contain_text("being restarted")
    expect(page.locator("#server-status")).to_contain_text("loading")
    expect(page.locator("#server-status")).to_have_text("Ready")
    press_button(page, "Start listening")
    expect(page.get_by_role("log")).to_contain_text("so silly")
    page.close()


def test_docs_page_renders_every_path_and_schema(server, open_page):
    document = server.http.get("/openapi.json").json()
    page = open_page(server.url + "/docs", viewport={"width": 320, "height": 640})
    expect(page.locator("#contents")).to_be_visible()
    sections = set(page.locator("section").evaluate_all("nodes => nodes.map(n => n.id)"))
    assert sections == {"contents", *document["paths"], *document["components"]["schemas"]}
    links = page.locator("main a").evaluate_all("nodes => nodes.map(n => n.getAttribute('href'))")
    assert {link.removeprefix("#") for link in links} <= sections
    text = page.locator("main").inner_text()
    assert "timestamp_granularities[]" in text and "undefined" not in text
    assert fits_viewport_width(page)


@contextlib.contextmanager
def run_https_proxy(server, config_directory):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    (config_directory / "nginx.conf").write_text(NGINX_CONFIG_TEMPLATE % (port, server.url))
    certificate_command = (
        f"openssl req -x509 -newkey rsa -nodes -subj /CN={TEST_HOSTNAME} "
        "-keyout tls.key -out tls.pem"
    )
    subprocess.run(
        certificate_command.split(), cwd=config_directory, check=True, capture_output=True
    )
    nginx_command = ["nginx", "-p", config_directory, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(nginx_command) as nginx:
        try:
            wait_until((config_directory / "nginx.pid").exists)
            yield f"https://{TEST_HOSTNAME}:{port}/speech/"
        finally:
            nginx.terminate()


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_page_works_under_path_prefix_behind_https_proxy_without_key(open_page, tmp_path):
    clip = load_speech_clip(SHORT_CLIP_NAME)
    samples, _ = concatenate_clips([clip])
    with (
        Server(WHISPER_TINY, allowed_hosts=TEST_HOSTNAME) as server,
        run_https_proxy(server, tmp_path) as url,
    ):
        page = open_page(url, key=None, microphone_samples=samples, ignore_https_errors=True)
        press_button(page, "Start listening")
        expect(page.get_by_role("log")).to_contain_text("so silly")
        press_button(page, "Stop")
        choose_file(page, clip.path.read_bytes())
        expect(page.get_by_label("File transcript")).to_contain_text("so silly")
        page.get_by_role("link", name="API").click()
        expect(page.locator("#contents")).to_contain_text("/v1/realtime")
