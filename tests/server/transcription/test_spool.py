import contextlib
import errno
import tempfile
from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from server.transcription.spool import SPOOL_BLOCK_BYTES, Spool, SpoolQuota

RECORD = bytes(SPOOL_BLOCK_BYTES - 4)  # one block, with its length prefix


def fill_spool(spool):
    while not spool.is_full:
        spool.append_record(RECORD)
    return spool.record_count


@given(st.lists(st.none() | st.integers(0, 2 * SPOOL_BLOCK_BYTES), max_size=40))
def test_records_keep_their_order_and_file_stays_within_limit(operations):
    """An integer appends a record of that length, and None pops one."""
    quota, expected, max_bytes = SpoolQuota(lambda: 1), deque(), 4 * SPOOL_BLOCK_BYTES
    with contextlib.closing(Spool(quota, max_bytes)) as spool:
        for index, length in enumerate(operations + [None] * len(operations)):
            if length is not None:
                expected.append(bytes([index]) * length)
                spool.append_record(expected[-1])
            elif expected:
                assert spool.pop_record() == expected.popleft()
            assert quota.used_bytes <= max_bytes
        assert (spool.record_count, spool.is_full, quota.used_bytes) == (0, False, 0)


def test_spool_that_stays_full_reuses_its_blocks():
    quota = SpoolQuota(lambda: 1)
    with contextlib.closing(Spool(quota, max_bytes=4 * SPOOL_BLOCK_BYTES)) as spool:
        for _ in range(50):
            assert fill_spool(spool) == 5
            spool.pop_record()
        assert quota.used_bytes == 4 * SPOOL_BLOCK_BYTES


def test_spools_share_their_frontends_part_of_server_limit():
    quota = SpoolQuota(lambda: 2, max_bytes=6 * SPOOL_BLOCK_BYTES)
    first, second = Spool(quota), Spool(quota)
    assert (fill_spool(first), fill_spool(second)) == (4, 1)
    first.close()
    second.pop_record()
    assert fill_spool(second) == 4
    second.close()
    assert quota.used_bytes == 0


@pytest.mark.parametrize("fault", ["missing directory", "full disk"])
def test_unwritable_spool_is_full_and_loses_nothing(fault, monkeypatch, tmp_path, caplog):
    def raise_no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full disk":
        monkeypatch.setattr("os.pwrite", raise_no_space)
    else:
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    quota = SpoolQuota(lambda: 1)
    spool = Spool(quota)
    for _ in range(3):
        assert (fill_spool(spool), quota.used_bytes) == (1, 0)
        assert spool.pop_record() == RECORD
    assert len(caplog.records) == 1
