import json
import os
import pickle
import string
import traceback
from pathlib import Path

import pytest

from server.settings import SettingsError, load_settings

PRESETS_DIRECTORY = Path(__file__).parents[2] / "configs"
SECRET = "hunter2xyz"


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "keel.yaml"


def test_flags_override_environment_which_overrides_yaml(config_path, monkeypatch):
    config_path.write_bytes(
        b"\xef\xbb\xbfport: 1\r\nchunk-ms: 80\r\nmax_streams: 1\r\n"
        b"memory_limit: 12 GiB\r\nmax_upload: 1GB"
    )
    monkeypatch.setattr(
        os, "environ", {"KEEL_PORT": "2", "KEEL_MAX_STREAMS": "2", "KEEL_MODEL": "a, b"}
    )
    settings = load_settings(config_path, port=3, host=None)
    assert (settings.port, settings.max_streams, settings.chunk_ms) == (3, 2, 80)
    assert (settings.model, settings.memory_limit) == (["a", "b"], 12 << 30)
    assert settings.max_upload == 10**9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_encoding_is_detected(config_path, encoding):
    config_path.write_text("aligner: modèle", encoding=encoding)
    assert load_settings(config_path).aligner == "modèle"


@pytest.mark.parametrize("text", ["", "max_file_seconds:", "max_file_seconds: null"])
def test_yaml_without_value_keeps_default(config_path, text):
    config_path.write_text(text)
    assert load_settings(config_path).max_file_seconds == 24 * 3600


@pytest.mark.parametrize("precision", ["auto", "fp32", "16", "8"])
def test_yaml_precision_is_parsed_as_string(config_path, precision):
    config_path.write_text(f"precision: {precision}")
    assert load_settings(config_path).precision == precision


def test_yaml_is_read_from_pipe():
    read_fd, write_fd = os.pipe()
    with os.fdopen(read_fd):
        os.write(write_fd, b"max_files: 3")
        os.close(write_fd)
        assert load_settings(Path(f"/dev/fd/{read_fd}")).max_files == 3


def test_settings_unpickle_without_yaml_file(config_path):
    config_path.write_text("max_files: 3")
    serialized = pickle.dumps(load_settings(config_path))
    config_path.unlink()
    assert pickle.loads(serialized).max_files == 3


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("max_stream: 3", "no setting `max_stream`; did you mean `max_streams`"),
        ("port: 1\n1: 3", "unknown setting as key number 2"),
        ("allowed_hosts: keel:8000", "^allowed_hosts: .*without a scheme, port"),
        ("port: 1\napi_key: @a", "invalid YAML at line 2, column 10"),
        ("precision: 4", "^precision: .*'16' or '8'"),
        ("port: -1", "^port: "),
        ("port: -1\nengines: 0", "^port: .*; engines: "),
        ("host: 0.0.0.0", "^listening on 0.0.0.0"),
        ("- a", "key: value"),
        ("port: [", "cannot read"),
    ],
)
def test_invalid_yaml_raises_one_line_error(config_path, text, expected_error):
    config_path.write_text(text)
    with pytest.raises(SettingsError, match=expected_error) as raised:
        load_settings(config_path)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    "template",
    [
        "api_key: !!int {}",
        "api_key: !!bool {}",
        "api_key: [{}]",
        "api_key: {{{}}}",
        "api_key: {}\0",
        "api_key: {}\n  port: 1",
        "api_key: {}\nhost: [",
        "api_key:{}",
        "api_key={}: 1",
        "apikey: {}",
        "{{api_key: a,{}}}",
        "{{api_key:{}}}",
        "host: 0.0.0.0\n  api_key:{}",
        "port: tcp://a\n  api_key:{}",
        *(f"api_key: {prefix}{{}}" for prefix in "@`%*!|>'\"[,"),
    ],
)
def test_invalid_yaml_error_omits_secret(config_path, template):
    config_path.write_text(template.format(SECRET))
    with pytest.raises(SettingsError) as raised:
        load_settings(config_path)
    assert SECRET not in "".join(traceback.format_exception(raised.value))


def test_quoted_key_may_contain_any_punctuation(config_path):
    config_path.write_text(f"api_key: {json.dumps(string.punctuation)}")
    assert load_settings(config_path).api_key.get_secret_value() == string.punctuation


def test_missing_yaml_file_raises_error(config_path):
    with pytest.raises(SettingsError, match=r"cannot read .*keel\.yaml"):
        load_settings(config_path)


def test_kubernetes_service_link_port_is_rejected_unless_overridden(monkeypatch):
    monkeypatch.setenv("KEEL_PORT", "tcp://10.96.0.2:8000")
    with pytest.raises(SettingsError, match=r"Service named keel.*enableServiceLinks"):
        load_settings()
    assert load_settings(port=8000).port == 8000


def test_presets_are_valid():
    presets = list(PRESETS_DIRECTORY.glob("*.yaml"))
    assert len(presets) == 3
    assert all(load_settings(preset).model for preset in presets)
