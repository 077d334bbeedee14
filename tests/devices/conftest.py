"""These tests compare a device with the CPU. They need a process of their own: `make test-device`.

TORCHHOOKS_DEVICE may name a real device, such as "cuda" or "mps". By default they use a stand-in.
"""

import os

import pytest
import torch

import stand_in

REAL_DEVICE = os.environ.get("TORCHHOOKS_DEVICE")
if REAL_DEVICE:
    torch.backends.cudnn.allow_tf32 = False  # or convolutions would keep only three digits
else:
    stand_in.register()


@pytest.fixture(params=[REAL_DEVICE] if REAL_DEVICE else ["like CUDA", "like MPS"])
def device(request):
    torch.manual_seed(0)
    if request.param != "like MPS":
        yield torch.device(REAL_DEVICE or stand_in.NAME, 0)
        return
    with stand_in.without_float64() as uses:
        yield torch.device(stand_in.NAME, 0)
    assert not sorted(set(uses))
