"""Compares the graph replay of every bucket of every stage with an eager run on real inputs."""

import numpy as np
import torch

from cuda_cache.arena import ROWS
from cuda_cache.stage import Stage


def _list_pool_tensors(memory):
    return [(pool, name) for pool in memory.pools for name in pool.specs]


def _snapshot_pools(memory):
    return [pool[name].clone() for pool, name in _list_pool_tensors(memory)]


def _run_from_snapshot(memory, stage, snapshot, arrays):
    """Return the stage's output, followed by the pool tensors that it left."""
    for (pool, name), tensor in zip(_list_pool_tensors(memory), snapshot):
        pool[name].copy_(tensor)
    torch.cuda.synchronize()  # a stage on a side stream would not wait for those copies
    output = torch.from_numpy(stage(*arrays).wait().copy())
    return [output, *_snapshot_pools(memory)]


def _record_largest_calls(memory, monkeypatch, run_workload):
    """Map each stage to the pool snapshot and the inputs of its call with the most rows."""
    calls, call_stage = {}, Stage.__call__

    def record_call(stage, *arrays):
        copies = [np.concatenate(array, None).reshape(len(arrays[-1]), -1) for array in arrays]
        if stage not in calls or len(copies[0]) >= len(calls[stage][1][0]):
            calls[stage] = _snapshot_pools(memory), copies
        return call_stage(stage, *arrays)

    with monkeypatch.context() as patch:
        patch.setattr(Stage, "__call__", record_call)
        run_workload()
    return calls


def assert_replays_match_eager(memory, monkeypatch, run_workload):
    """Check every bucket on the inputs of `run_workload`, which must use every stage."""
    calls = _record_largest_calls(memory, monkeypatch, run_workload)
    assert {stage.name for stage in calls} == {stage.name for stage in memory.stages}
    for stage, (snapshot, arrays) in calls.items():
        for bucket in stage.buckets:
            # Repeated rows write the same values to the same slots, so they can fill the bucket.
            inputs = [np.resize(array, (bucket, *array.shape[1:])) for array in arrays]
            replay_count = stage.group.replay_count
            replayed = _run_from_snapshot(memory, stage, snapshot, inputs)
            assert stage.group.replay_count == replay_count + 1
            with monkeypatch.context() as patch:
                patch.setattr(memory.graphs, "get_graph", lambda group, bucket: None)
                eager = _run_from_snapshot(memory, stage, snapshot, inputs)
            assert stage.group.replay_count == replay_count + 1
            _assert_results_equal(memory, replayed, eager, f"{stage.name}, bucket {bucket}")


def _assert_results_equal(memory, replayed, eager, label):
    torch.testing.assert_close(replayed[0], eager[0], msg=lambda text: f"{label}: {text}")
    for (pool, name), actual, expected in zip(_list_pool_tensors(memory), replayed[1:], eager[1:]):
        shape = pool.specs[name].shape
        if ROWS in shape:  # padding rows race to write the scratch rows, which are never read
            usable_rows = (shape.index(ROWS), pool.scratch_rows, pool.capacity)
            is_equal = torch.equal(actual.narrow(*usable_rows), expected.narrow(*usable_rows))
            assert is_equal, f"{label}: {pool.name} {name}"
