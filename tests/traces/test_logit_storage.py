import gc
import os
import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.traces.support import stored_bytes
from workbench.errors import WorkbenchError
from workbench.traces.storage import logit_storage


@pytest.fixture(autouse=True)
def empty_store(monkeypatch):
    monkeypatch.setattr(logit_storage, "_space", logit_storage._Space())


def values(seed, width=100):
    return np.random.default_rng(seed).normal(size=width).astype(np.float32)


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([None, 3, 100]))), st.integers(0, 900))
def test_rows_keep_their_values_while_slots_are_freed_and_reused(actions, budget):
    held = {}
    for seed, (name, width) in enumerate(actions):
        held.pop(name, None)
        if width:
            held[name] = logit_storage.keep(values(seed, width), budget), values(seed, width)
        in_memory, on_disk = stored_bytes()
        assert in_memory <= budget
        assert in_memory + on_disk == sum(kept.nbytes for _, kept in held.values())
        assert all(np.array_equal(row.read(), kept) for row, kept in held.values())


def test_a_row_is_a_read_only_copy():
    batch = np.stack([values(0), values(1)])
    row = logit_storage.keep(batch[0])
    batch[:] = 0
    assert np.array_equal(row.read(), values(0))
    assert not row.read().flags.writeable


def test_equal_rows_offered_in_turn_are_stored_once():
    first, second = logit_storage.keep(values(0)), logit_storage.keep(values(0))
    assert first is second
    assert logit_storage.keep(values(0)[:50]) is not first


def test_spilled_rows_share_one_descriptor_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    kept = [logit_storage.keep(values(seed), 0) for seed in range(500)]
    assert len(os.listdir("/dev/fd")) == before + 1
    assert not list(tmp_path.iterdir())
    del kept
    assert len(os.listdir("/dev/fd")) == before


def test_an_unwritable_disk_is_named_and_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    kept = logit_storage.keep(values(0))
    with pytest.raises(WorkbenchError, match="TMPDIR"):
        logit_storage.keep(values(1), 0)
    assert stored_bytes() == (kept.nbytes, 0)


def test_a_spilled_row_travels_to_another_process_by_value():
    assert np.array_equal(
        pickle.loads(pickle.dumps(logit_storage.keep(values(0), 0))).read(), values(0)
    )
