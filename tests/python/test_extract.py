import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import torchhooks as th
from toys import Net, hook_count, in_place_model, linear, rows, same, tiny_learner


@given(st.integers(1, 80), st.integers(1, 40), st.sampled_from(["output", "input"]))
def test_the_result_does_not_depend_on_the_batch_size(size, batch_size, what):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.ReLU(True), nn.Dropout())
    x = np.asfortranarray(np.random.default_rng(0).normal(size=(size, 2, 4, 3)))
    found = th.extract_activations(model, x, ["1", "2"], batch_size=batch_size, what=what)
    ends = (2, 3) if what == "output" else (1, 2)
    for name, end in zip("12", ends, strict=True):
        same(found[name], model.eval()[:end](torch.tensor(x).float()))


class Stream(IterableDataset):
    def __init__(self, x):
        self.rows = iter(x)  # good for one pass only

    def __iter__(self):
        return self.rows


def test_loaders_give_every_item_in_order():
    learn = tiny_learner()
    x = torch.stack([pair[0] for pair in learn.dls.train.dataset])
    loaders = [
        learn.dls.train.new(shuffle=True, drop_last=True, bs=7),
        DataLoader(TensorDataset(x, x), 7, shuffle=True, drop_last=True),
        DataLoader([{"input": row, "label": 0} for row in x], 7),
        DataLoader(Stream(x), 7),
    ]
    for loader in loaders:
        same(th.extract_activations(learn, loader, "0", batch_size=9)["0"], learn.model[0](x))


def test_a_data_frame_keeps_its_row_names():
    frame = pd.DataFrame({"x": [1, 2]}, index=["a", "b"])
    assert th.extract_activations(in_place_model(), frame).row_names == ["a", "b"]


def counting(run, **parts):
    ends = []
    return Net(lambda m, x: (run(m, x), ends.append(len(x)))[0], **parts), ends


def test_passes_stop_after_the_last_wanted_call():
    model, ends = counting(lambda m, x: m.f(m.g(m.f(x))), f=linear([[2]]), g=linear([[5]]))
    x = rows(*range(20))
    found = th.extract_activations(model, x, "f", batch_size=4)
    same(found["f#1"], x * 2)
    same(found["f#2"], x * 20)
    assert ends == [2]  # the dry run alone
    th.extract_activations(model, x, "f", batch_size=10, stop_early=False)
    assert ends == [2, 10, 10]


@pytest.mark.parametrize(
    "again", [lambda x: x.max() > 15, lambda x: len(x[x > 15]), lambda x: max(x.tolist())[0] > 15]
)
def test_a_call_that_only_later_rows_make_is_not_lost(again):
    model, x = (
        Net(lambda m, x: m.f(m.f(x)) if again(x) else m.f(x), f=linear([[2]])),
        rows(*range(20)),
    )
    with pytest.warns(th.TorchhooksWarning, match="Only some batches called 'f#2'"):
        found = th.extract_activations(model, x, batch_size=4)
    same(found["f#2"][16:], x[16:] * 4)
    assert found["f#2"][:16].isnan().all()


def test_a_loop_over_a_longer_sequence_is_not_cut_short():
    model = Net(lambda m, x: [m.f(step) for step in x.unbind(1)], f=nn.Identity())
    loader = DataLoader([torch.ones(1 if row < 8 else 2, 1) for row in range(12)])
    with pytest.warns(th.TorchhooksWarning):
        assert list(th.extract_activations(model, loader, batch_size=4)) == ["f#1", "f#2"]


def test_a_model_cannot_swallow_the_early_stop():
    def run(m, x):
        try:
            return m.f(x)
        except Exception:
            return m.f(-x)

    same(th.extract_activations(Net(run, f=linear([[2]])), rows(*[1] * 9))["f"], rows(*[2] * 9))


def test_channels_last_steps_aside_for_a_model_that_views():
    def run(m, x):
        return m.head(m.conv(x).view(len(x), -1))

    model, x = Net(run, conv=nn.Conv2d(3, 2, 2), head=nn.Linear(8, 2)), torch.randn(70, 3, 3, 3)
    same(th.extract_activations(model, x.numpy(), "head")["head"], model(x))


def insists_on_contiguous(m, maps):
    assert maps.is_contiguous()
    return m.head(maps.flatten(1))


def reads_memory_on_the_side(m, maps):
    m.head(maps.as_strided((len(maps), 8), (8, 1)))
    return maps


@pytest.mark.parametrize(
    "finish",
    [
        lambda m, maps: m.head(maps.view(-1, 8) if maps.max() > 50 else maps.flatten(1)),
        insists_on_contiguous,
        reads_memory_on_the_side,
    ],
)
def test_channels_last_steps_aside_for_a_model_that_it_does_not_suit(finish):
    model = Net(lambda m, x: finish(m, m.conv(x)), conv=nn.Conv2d(3, 2, 2), head=nn.Linear(8, 2))
    x = torch.randn(70, 3, 3, 3)
    x[-1] *= 1000
    found = th.extract_activations(model, x.numpy(), "head")["head"]
    same(found, model.head(model.conv(x).flatten(1)), atol=1e-4, rtol=1e-4)


def test_channels_last_is_used_but_a_pooling_function_does_not_see_it():
    layouts = []
    model = Net(
        lambda m, x: (layouts.append(x.is_contiguous()), m.conv(x))[1], conv=nn.Conv2d(3, 2, 2)
    )
    x = torch.randn(64, 3, 3, 3)
    found = th.extract_activations(model, x.numpy(), pool=lambda maps: maps.view(len(maps), -1))
    assert layouts[-2:] == [False, False]
    same(found["conv"], model.conv(x).flatten(1))


def test_a_result_that_is_too_large_is_refused_after_the_first_batch():
    model = nn.Sequential(nn.Linear(1, 1000))
    with th.Recorder(model) as seen, pytest.raises(MemoryError, match=r"400 kB.*`pool`.*`path`"):
        th.extract_activations(
            model, torch.ones(100, 1), batch_size=10, max_bytes=1e5, stop_early=False
        )
    assert seen.samples == {"0": 10}


def test_an_interrupt_leaves_no_hook():
    def stop(batch):
        raise KeyboardInterrupt

    model = in_place_model()
    with pytest.raises(KeyboardInterrupt):
        th.extract_activations(model, rows(1, 2), pool=stop)
    assert (hook_count(model), model.training, torch.is_grad_enabled()) == (0, True, True)


def test_progress_is_shown_only_on_request(capsys):
    th.extract_activations(in_place_model(), rows(1, 2))
    assert capsys.readouterr() == ("", "")
    th.extract_activations(in_place_model(), rows(1, 2), progress=True)
    assert "0/2 [00:00<" in capsys.readouterr().err
