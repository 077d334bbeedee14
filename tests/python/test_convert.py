import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchhooks as th
from torchhooks.bridge.arrays import fill

VALUES = torch.tensor([[0.0, 1.5], [-2.0, 0.0]])


@pytest.mark.parametrize(
    "tensor",
    [
        VALUES.bfloat16(),
        VALUES.to(torch.float8_e4m3fn),
        VALUES.to_sparse(),
        VALUES.to_sparse_csr(),
        torch.quantize_per_tensor(VALUES, 0.5, 0, torch.qint8),
        VALUES.cfloat().conj(),
        VALUES.clone().requires_grad_() * 1,
    ],
)
def test_every_kind_of_tensor_becomes_an_array(tensor):
    assert th.to_array(tensor).tolist() == VALUES.tolist()


def test_a_meta_tensor_has_no_values():
    with pytest.raises(th.TorchhooksError, match="no values"):
        th.to_array(torch.empty(2, device="meta"))


@pytest.mark.parametrize(("value", "dtype"), [(2.5, "long"), (300, "uint8"), (np.nan, "int32")])
def test_lossy_integer_conversions_are_refused(value, dtype):
    with pytest.raises(th.TorchhooksError):
        th.to_tensor(np.array([value]), dtype)


@given(st.lists(st.sampled_from([1, 2, 3, 7, 33, 130]), min_size=1, max_size=4))
def test_column_major_memory_round_trips(shape):
    shape[0] = shape[0] if np.prod(shape) < 3e6 else 1
    array = np.asfortranarray(np.arange(np.prod(shape), dtype=float).reshape(shape))
    tensor = th.to_tensor(array)
    assert tensor.is_contiguous()
    assert torch.equal(tensor.flatten(), torch.arange(array.size).float())
    back = np.zeros(shape, order="F")
    fill(back, tensor)
    tensor.zero_()
    assert np.array_equal(back, array)
    assert array.flat[-1] == array.size - 1


@pytest.mark.parametrize("given", ["float64", "float32", "int32", "int64", "bool"])
@pytest.mark.parametrize("wanted", ["float64", "float32", "int64"])
def test_tiles_are_rounded_once_at_most(given, wanted):
    array = np.random.default_rng(0).integers(2**30, size=(70, 60, 70)).astype(given, order="F")
    assert np.array_equal(th.to_tensor(array, wanted), array.astype(wanted))
