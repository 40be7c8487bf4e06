import itertools

import pytest
from typer.testing import CliRunner

from models.layers.int8 import is_int8_supported
from models.layers.transformer import FeedForward
from server.commands.cli import app
from tests.support.checkpoints import convert_to_original_layout
from tests.support.data import WHISPER_TINY, get_test_checkpoint, load_test_clips


def run_check(model, *flags):
    return CliRunner().invoke(app, ["check", str(model), str(load_test_clips()[4].path), *flags])


@pytest.mark.parametrize("flags", [[], ["--language=English"]])
@pytest.mark.parametrize("name", ["nemotron-en", "nemotron-3.5", "qwen3-asr", "original-layout"])
def test_check_passes_for_test_checkpoint(name, flags, tmp_path):
    if name == "original-layout":
        checkpoint = convert_to_original_layout(get_test_checkpoint("qwen3-asr"), tmp_path / name)
    else:
        checkpoint = get_test_checkpoint(name)
    result = run_check(checkpoint, *flags)
    assert result.exit_code == 0, result.output
    assert "the same: yankee juliet zulu nine nine" in result.output


def test_check_fails_for_whisper_only_when_a_layer_is_broken(monkeypatch):
    assert "Keel and transformers agree" in run_check(WHISPER_TINY).output
    monkeypatch.setattr(FeedForward, "forward_inplace", lambda self, x: None)
    result = run_check(WHISPER_TINY)
    assert result.exit_code == 1
    assert "DISAGREE" in result.output


def test_check_reports_unsupported_language_in_one_line():
    result = run_check(get_test_checkpoint("nemotron-en"), "--language=de")
    assert result.exit_code == 1
    assert "keel: nemotron-en does not know the language `de`" in result.output


@pytest.mark.parametrize("precision", ["8", "16"])
@pytest.mark.parametrize("name", ["nemotron-en", "qwen3-asr"])
def test_check_reports_reduced_precision_and_fp32(name, precision):
    if precision == "8" and not is_int8_supported():
        pytest.skip("int8 requires an x86-64 CPU")
    result = run_check(get_test_checkpoint(name), "--device=cpu", f"--precision={precision}")
    assert result.exit_code == 0, result.output
    for path_name, bit_count in itertools.product(["file", "live"], [precision, 32]):
        assert f"{path_name}, {bit_count} bits on CPU: the same: yankee juliet" in result.output


def test_check_reports_unsupported_precision_in_one_line(monkeypatch):
    monkeypatch.setattr("models.layers.precision.is_int8_supported", lambda: False)
    result = run_check(get_test_checkpoint("nemotron-en"), "--precision=8")
    assert result.exit_code == 1
    assert "keel: precision 8 requires an x86-64 CPU" in result.output
