"""Loads `.nemo` files, and compares with NeMo's own outputs from `fixtures/make_nemo.py`."""

import io
import os
import pickle
import re
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml
from huggingface_hub.utils import filter_repo_objects

from cuda_cache.device import Device
from models.conformer.encoder import ENCODER_FRAME_MS
from models.conformer.heads.head import Head
from models.conformer.nemo_checkpoint import _read_member, load_nemo_checkpoint
from models.families.nemotron.model import Nemotron
from models.families.nemotron.stream import NemotronStream
from models.families.parakeet.model import Parakeet
from models.loading.checkpoint import Checkpoint, CheckpointError
from tests.models.families.parakeet.helpers import recognize_clips
from tests.support.data import NEMO_HYBRID
from tests.support.model_harness import ModelHarness, compute_relative_error, make_fp32_device

BLANK_ID = 48
NEMO_DIRECTORY = Path(os.environ.get("KEEL_TEST_NEMO", NEMO_HYBRID.parent))
NEMO_TDT_CTC = NEMO_HYBRID.with_name("full_tdt_ctc.nemo")
# (variant, head, lookahead in frames or "full") for each token sequence that NeMo produced.
PARITY_CASES = [
    (path.stem, *key.split("/"))
    for path in sorted(NEMO_DIRECTORY.glob("*.npz"))
    for key in np.load(path)
    if key.startswith(("rnnt", "ctc"))
]
CACHE_AWARE_CASES = [case for case in PARITY_CASES if case[2] != "full"]
FULL_CONTEXT_CASES = [case[:2] for case in PARITY_CASES if case[2] == "full"]


def record_tokens(monkeypatch):
    """Return a list that receives each (token, frame), including control tokens."""
    emitted, add_token = [], NemotronStream._add_token

    def record_and_add_token(stream, token, frame, logprob):
        add_token(stream, token, frame, logprob)
        emitted.append((token, stream._last_token_frame))

    monkeypatch.setattr(NemotronStream, "_add_token", record_and_add_token)
    return emitted


def record_encoder_frames(monkeypatch, harness):
    """Return a list that receives the encoder's output for the first chunk of each batch."""
    frames, project_frames = [], Head.project_frames

    def record_and_project_frames(head, encoded, prompt_id):
        frames.append(encoded[0].cpu())
        return project_frames(head, encoded, prompt_id)

    # Run eagerly, because a graph replay calls no Python.
    monkeypatch.setattr(harness.memory.graphs, "get_graph", lambda *_: None)
    monkeypatch.setattr(Head, "project_frames", record_and_project_frames)
    return frames


@pytest.mark.parametrize(("variant", "head", "lookahead"), CACHE_AWARE_CASES)
def test_frames_and_tokens_match_nemo(device_type, monkeypatch, variant, head, lookahead):
    nemo_outputs = np.load(NEMO_DIRECTORY / f"{variant}.npz")
    samples = nemo_outputs["samples"]
    expected_frames = torch.from_numpy(nemo_outputs[f"frames/{lookahead}"])
    expected_tokens = [token for token in nemo_outputs[f"{head}/{lookahead}"] if token != BLANK_ID]
    frame_count = len(expected_frames)
    assert len(set(expected_tokens)) > 5
    harness = ModelHarness(
        NEMO_DIRECTORY / f"{variant}.nemo",
        make_fp32_device(device_type),
        chunk_ms=ENCODER_FRAME_MS * (int(lookahead) + 1),
        head=head,
        max_streams=2,
    )
    harness.fill_pools_with_nan()

    emitted = record_tokens(monkeypatch)
    harness.transcribe_live([samples], [3001], language="de-DE")
    assert [token for token, frame in emitted if frame < frame_count] == expected_tokens

    model = harness.model
    if model.file_pipeline.config.chunk_frames == model.live_pipeline.config.chunk_frames:
        emitted.clear()
        harness.transcribe_files([samples], language="de-DE")
        assert [token for token, frame in emitted if frame < frame_count] == expected_tokens

    frames = record_encoder_frames(monkeypatch, harness)
    harness.open_stream(is_live=True).feed(samples.tobytes())
    harness.run_until_idle()
    assert compute_relative_error(torch.cat(frames)[:frame_count], expected_frames) < 1e-4


@pytest.mark.parametrize(("variant", "head"), FULL_CONTEXT_CASES)
def test_full_context_frames_and_tokens_match_nemo(device_type, monkeypatch, variant, head):
    nemo_outputs = np.load(NEMO_DIRECTORY / f"{variant}.npz")
    samples = nemo_outputs["samples"]
    expected_frames = torch.from_numpy(nemo_outputs["frames/full"])
    expected_tokens = [token for token in nemo_outputs[f"{head}/full"] if token != BLANK_ID]
    assert len(set(expected_tokens)) > 5
    path = NEMO_DIRECTORY / f"{variant}.nemo"
    harness = ModelHarness(path, make_fp32_device(device_type), head=head)
    harness.fill_pools_with_nan()
    assert recognize_clips(harness, [samples])[0].tokens == expected_tokens

    rows, project_frames = [], Head.project_frames

    def record_and_project_frames(head, encoded, prompt_id):
        rows.extend(encoded.cpu())
        return project_frames(head, encoded, prompt_id)

    monkeypatch.setattr(harness.memory.graphs, "get_graph", lambda *_: None)
    monkeypatch.setattr(Head, "project_frames", record_and_project_frames)
    recognize_clips(harness, [samples])
    assert compute_relative_error(torch.cat(rows)[: len(expected_frames)], expected_frames) < 1e-4


@pytest.mark.parametrize(("path", "family"), [(NEMO_HYBRID, Nemotron), (NEMO_TDT_CTC, Parakeet)])
def test_archive_selects_its_family_and_its_weights_are_read_once(path, family):
    with patch("models.conformer.nemo_checkpoint._read_member", wraps=_read_member) as read_member:
        assert type(ModelHarness(path, Device()).model) is family
    assert [call.args[1] for call in read_member.call_args_list].count("model_weights.ckpt") == 1


def test_max_symbols_is_read_from_greedy_decoding_config():
    checkpoint = load_nemo_checkpoint(Checkpoint.find(str(NEMO_HYBRID)))
    assert checkpoint.config.max_symbols_per_frame == 6


def write_modified_archive(path, modify, mode="w", source_path=NEMO_HYBRID):
    """Copy `source_path` to `path`, after `modify(config, members)` has edited it in place.

    A member that `modify` sets to a string is written as it is.
    """
    with tarfile.open(source_path) as source:
        members = {
            Path(member.name).name: source.extractfile(member).read()
            for member in source
            if member.isfile()
        }
    config = yaml.safe_load(members["model_config.yaml"])
    modify(config, members)
    if isinstance(members.get("model_config.yaml"), bytes):
        members["model_config.yaml"] = yaml.safe_dump(config)
    with tarfile.open(path, mode) as archive:
        for name, contents in members.items():
            data = contents.encode() if isinstance(contents, str) else contents
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


def override_config(section, **values):
    return lambda config, _: config[section].update(values)


def override_members(overrides):
    return lambda _, members: members.update(overrides)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (override_config("encoder", att_context_style="regular"), "encoder.att_context_size is"),
        (override_config("encoder", causal_downsampling=False), "custom is not a cache-aware"),
        (override_config("encoder", conv_context_size=None), "custom is not a cache-aware"),
        (lambda config, _: config.pop("encoder"), "it has no Conformer encoder"),
        (override_config("encoder", att_context_size=[-1, 3]), "encoder.att_context_size"),
        (override_config("encoder", conv_norm_type="batch_norm"), "conv_norm_type is 'batch_norm'"),
        (override_config("encoder", n_layers=3), "no tensor encoder.layers.2"),
        (override_config("preprocessor", normalize="per_feature"), "normalize is 'per_feature'"),
        (lambda config, _: config["preprocessor"].pop("window_size"), "window_size is 0.02"),
        (override_config("joint", num_extra_outputs=5), "num_extra_outputs is 5"),
        (override_config("tokenizer", model_path="/etc/hostname"), "has no member hostname"),
        (lambda _, members: members.pop("model_weights.ckpt"), "has no member model_weights.ckpt"),
    ],
)
def test_unsupported_archive_is_rejected_with_reason(tmp_path, modify, message):
    with pytest.raises(CheckpointError, match=message):
        ModelHarness(write_modified_archive(tmp_path / "custom.nemo", modify), Device())


@pytest.mark.parametrize(
    ("section", "setting", "value"),
    [
        ("encoder", "self_attention_model", "rel_pos_local_attn"),
        ("encoder", "att_context_size", [128, 128]),
        ("encoder", "att_context_style", "chunked_limited_with_rc"),
        ("encoder", "causal_downsampling", True),
        ("encoder", "conv_context_size", "causal"),
        ("encoder", "conv_context_size", [6, 2]),
        ("encoder", "conv_norm_type", "layer_norm"),
        ("encoder", "subsampling_factor", 4),
        ("preprocessor", "normalize", "all_features"),
        ("joint", "num_extra_outputs", 2),
        ("model_defaults", "initialize_prompt_feature", True),
        ("tokenizer", "type", "agg"),
    ],
)
def test_unsupported_full_context_setting_is_named(tmp_path, section, setting, value):
    modify = override_config(section, **{setting: value})
    path = write_modified_archive(tmp_path / "custom.nemo", modify, source_path=NEMO_TDT_CTC)
    with pytest.raises(CheckpointError, match=re.escape(f"its {section}.{setting} is {value!r}")):
        ModelHarness(path, Device())


@pytest.mark.parametrize("byte_count", [0, 100, 300_000])
def test_truncated_archive_is_rejected(tmp_path, byte_count):
    path = tmp_path / "custom.nemo"
    path.write_bytes(NEMO_HYBRID.read_bytes()[:byte_count])
    with pytest.raises(CheckpointError, match=r"custom is not a valid \.nemo file"):
        ModelHarness(path, Device())


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("member_name", "serialize"),
    [("model_weights.ckpt", pickle.dumps), ("model_config.yaml", yaml.dump)],
)
def test_code_in_archive_is_not_executed(tmp_path, member_name, serialize):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    modify = override_members({member_name: serialize(Payload())})
    path = write_modified_archive(tmp_path / "custom.nemo", modify)
    with pytest.raises(CheckpointError):
        ModelHarness(path, Device())
    assert list(tmp_path.iterdir()) == [path]


def test_compressed_archive_loads_without_extracting_files(tmp_path):
    modify = override_members({str(tmp_path / "extracted"): b"!"})
    path = write_modified_archive(tmp_path / "custom.nemo", modify, "w:gz")
    assert ModelHarness(path, Device()).model.info.name == "custom"
    assert list(tmp_path.iterdir()) == [path]


def test_hub_archive_is_downloaded_only_if_repo_has_no_safetensors(tmp_path, monkeypatch):
    repo_files = {"model.nemo", "config.json"}
    archive_path = tmp_path / "model.nemo"

    def download_fake_snapshot(source, allow_patterns, **_):
        for name in filter_repo_objects(repo_files, allow_patterns=allow_patterns):
            shutil.copy(NEMO_HYBRID, tmp_path / name)
        return tmp_path

    monkeypatch.setattr("models.loading.checkpoint.snapshot_download", download_fake_snapshot)
    assert Checkpoint.find("owner/custom") == Checkpoint("owner/custom", tmp_path, archive_path)
    archive_path.unlink()
    repo_files.add("model.safetensors")
    assert Checkpoint.find("owner/custom").nemo_path is None
    assert not archive_path.exists()
