import collections
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from asyncload import pad_collate


def test_arrays_are_padded_as_torch_pads_them():
    arrays = [np.full((n, 2), n, np.float32) for n in (3, 1, 0)]
    batch, lengths = pad_collate(arrays, value=-1)
    expected = pad_sequence([torch.from_numpy(a) for a in arrays], True, -1)
    assert batch.dtype == torch.float32
    assert torch.equal(batch, expected)
    assert lengths.tolist() == [3, 1, 0]


def test_lengths_are_nested_like_the_batch():
    Pair = collections.namedtuple("Pair", "wave label")
    samples = [{"pair": Pair(torch.ones(n), n), "more": ([7] * (n - 1), "name")} for n in (1, 3)]
    batch, lengths = pad_collate(samples)
    assert batch["pair"].wave.tolist() == [[1, 0, 0], [1, 1, 1]]
    assert batch["pair"].label.tolist() == [1, 3]
    assert batch["more"][0].tolist() == [[0, 0], [7, 7]]
    assert batch["more"][0].dtype == torch.int64
    assert list(batch["more"][1]) == ["name", "name"]
    assert (lengths["pair"].wave.tolist(), lengths["pair"].label) == ([1, 3], None)
    assert (lengths["more"][0].tolist(), lengths["more"][1]) == ([0, 2], None)


def test_every_dimension_is_padded_and_one_is_measured():
    frozen = np.frombuffer(bytes([1] * 6), np.uint8).reshape(2, 3)
    batch, lengths = pad_collate([frozen, np.ones((1, 4), np.uint8)[:, ::-1]], dim=-1)
    assert batch.tolist() == [[[1, 1, 1, 0]] * 2, [[1, 1, 1, 1], [0, 0, 0, 0]]]
    assert lengths.tolist() == [3, 4]


def test_arrays_that_happen_to_match_still_get_lengths():
    assert pad_collate([np.ones(2), np.ones(2)])[1].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("samples", "value", "text"),
    [
        ([{"a": np.ones(2)}, {"a": np.ones((2, 2))}], 0, r"sample\['a'\].*dimensions"),
        ([{"a": 1}, {"b": 1}], 0, "keys"),
        ([["a"], ["a", "b"]], 0, "1 parts"),
        ([np.ones(1, np.uint8), np.ones(2, np.uint8)], -100, "does not fit"),
        ([np.ones(1, np.uint64), np.ones(2, np.int64)], 0, "uint64 beside signed"),
        ([], 0, "at least one"),
    ],
)
def test_what_cannot_be_padded_is_named(samples, value, text):
    with pytest.raises(ValueError, match=text):
        pad_collate(samples, value=value)


def test_a_worker_pads_numpy_samples_without_torch():
    code = """
import functools, sys, numpy as np
from asyncload._workers.collate import without_torch, pad_collate
collate = without_torch(functools.partial(pad_collate, value=9))
batch, lengths = collate([{"a": np.ones(n, np.uint8), "b": n} for n in (1, 2)])
print(batch["a"].rows.tolist(), lengths["a"].rows.tolist(), "torch" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "[[1, 9], [1, 1]] [1, 2] False\n"


def test_lengths_along_an_axis_that_is_not_ragged_are_refused():
    sounds = [np.zeros((1, 16000)), np.zeros((1, 8000))]
    with pytest.raises(ValueError, match=r"differ along axis 1.*dim=1\)"):
        pad_collate(sounds)
    assert pad_collate(sounds, dim=-1)[1].tolist() == [16000, 8000]
    assert pad_collate(sounds, dim=0)[1].tolist() == [1, 1]
    assert pad_collate([np.zeros((2, 3)), np.zeros((4, 5))])[1].tolist() == [2, 4]


def test_an_axis_for_each_key():
    samples = [{"wave": np.zeros((2, 9 * n)), "mel": np.zeros((n, 80))} for n in (1, 2)]
    for dim, key in (None, "wave"), (0, "wave"), (-1, "mel"), ({"mel": 0}, "wave"):
        with pytest.raises(ValueError, match=f"dim={{'{key}': "):
            pad_collate(samples, dim=dim)
    _, lengths = pad_collate(samples, dim={"wave": -1})
    assert (lengths["wave"].tolist(), lengths["mel"].tolist()) == ([9, 18], [1, 2])
    assert pad_collate(samples, dim={"wave": 0})[1]["wave"].tolist() == [2, 2]


@pytest.mark.parametrize("make", [np.array, torch.tensor, list])
def test_an_empty_array_does_not_turn_a_batch_of_ids_into_floats(make):
    batch, _ = pad_collate([make(ids) for ids in ([], [5, 6])])
    assert batch.dtype == torch.int64 and batch.tolist() == [[0, 0], [5, 6]]


def test_a_batch_of_empty_arrays_keeps_their_type():
    assert pad_collate([np.empty(0, np.int16)] * 2)[0].dtype == torch.int16


def test_a_value_for_each_key():
    Pair = collections.namedtuple("Pair", "ids labels")
    samples = [{"ids": [1] * n, "labels": [2] * n, "in": Pair([3] * n, [4] * n)} for n in (1, 2)]
    batch, _ = pad_collate(samples, value={"labels": -100, "in": 9})
    firsts = [part[0].tolist() for part in (batch["ids"], batch["labels"], *batch["in"])]
    assert firsts == [[1, 0], [2, -100], [3, 9], [4, -100]]
    batch, _ = pad_collate([([1] * n, [2] * n) for n in (1, 2)], value={1: -1})
    assert [part[0].tolist() for part in batch] == [[1, 0], [2, -1]]
    for option in "value", "dim":
        with pytest.raises(ValueError, match=f"{option}= for 'label', which the samples lack"):
            pad_collate(samples, **{option: {"label": -1}})
    with pytest.raises(TypeError, match="a number for each key"):
        pad_collate(samples, value={"in": {"ids": 1}})
