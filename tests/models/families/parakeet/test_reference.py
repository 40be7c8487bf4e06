"""`keel check` on Parakeet checkpoints."""

import pytest

from tests.models.families.parakeet.helpers import recognize_clips
from tests.server.commands.test_check import run_check
from tests.support.checkpoints import (
    PARAKEET_CONTROL_TOKEN_ID,
    PARAKEET_HEADS,
    make_random_parakeet,
)
from tests.support.data import FIXTURES_DIRECTORY, load_test_clips
from tests.support.model_harness import ModelHarness, make_fp32_device


@pytest.mark.parametrize("head", PARAKEET_HEADS)
def test_check_passes_when_a_control_token_is_emitted(tmp_path, head):
    model = make_random_parakeet(tmp_path, head)
    output_layer = model.ctc_head if head == "ctc" else model.joint.head
    output_layer.bias[PARAKEET_CONTROL_TOKEN_ID] += 2.5
    model.save_pretrained(tmp_path)
    harness = ModelHarness(tmp_path, make_fp32_device("cpu"))
    [hypothesis] = recognize_clips(harness, [load_test_clips()[4].samples])
    assert PARAKEET_CONTROL_TOKEN_ID in hypothesis.tokens

    result = run_check(tmp_path, "--device=cpu")
    assert result.exit_code == 0, result.output
    # `auto` selects int8 only for a checkpoint with a validated fingerprint.
    assert "file, 32 bits on CPU: the same: w" in result.output
    assert "8 bits" not in result.output


def test_check_reports_a_nemo_file_in_one_line():
    result = run_check(FIXTURES_DIRECTORY / "full_tdt_ctc.nemo", "--device=cpu")
    assert result.exit_code == 1
    assert result.output.splitlines()[-1].startswith("keel: transformers cannot read a .nemo file")
