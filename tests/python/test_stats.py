import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import torchhooks as th
from torchhooks.analyses.training import moments
from toys import Net, in_place_model, linear, rows


def stats_of(x, **options):
    layer = nn.Identity()
    with th.hook_stats(layer, **options) as stats:
        layer(x)
    return stats


def test_by_hand():
    model = nn.Sequential(linear([[1]]), nn.ReLU(inplace=True))
    with th.hook_stats(model, grad=True) as stats:
        model(rows(-2, 4)).sum().backward()
    found = [(r.mean, r.sd, r.near_zero, r.grad_norm) for r in stats.rows()]
    np.testing.assert_allclose(found, [(1, 4.2426, 0, 1), (2, 2.8284, 0.5, 2**0.5)], atol=1e-4)


@given(
    st.sampled_from([2, 1000, 600_001]),
    st.sampled_from([(0, 1), (3, 1), (1e4, 1), (0, 1e-25), (0, 1e25), (0, 0.05)]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
)
def test_moments_match_numpy(size, scale, dtype):
    x = (torch.randn(size, dtype=torch.float64) * scale[1] + scale[0]).to(dtype)
    exact = x.double().numpy()
    row = stats_of(x).rows()[0]
    assert row.mean == pytest.approx(exact.mean(), rel=1e-6, abs=1e-6 * scale[1])
    assert row.sd == pytest.approx(exact.std(ddof=1), rel=2e-5, abs=0)
    assert row.near_zero == pytest.approx((abs(exact) <= 0.05).mean(), abs=1e-5)
    assert row.nonfinite == 0


@pytest.mark.parametrize("kind", ["abs", "fastai"])
def test_the_arithmetic_for_gpus_matches_numpy_on_the_cpu(monkeypatch, kind):
    monkeypatch.setattr(moments, "_on_cpu", moments._on_device)
    x = torch.randn(1000) / 10
    row, exact = stats_of(x, near_zero=kind).rows()[0], x.double().numpy()
    share = ((abs(exact) if kind == "abs" else exact) <= 0.05).mean()
    expected = (exact.mean(), exact.std(ddof=1), share, 0)
    assert (row.mean, row.sd, row.near_zero, row.nonfinite) == pytest.approx(expected, abs=1e-6)


def test_half_precision_does_not_overflow():
    row = stats_of(torch.tensor([60000.0, 50016.0] * 100).half()).rows()[0]
    assert (row.mean, row.sd) == pytest.approx((55008, 4992 * (200 / 199) ** 0.5))


def test_non_finite_values_are_counted_and_near_zero_can_be_fastais():
    x = torch.tensor([torch.nan, -torch.inf, -3, 0.01, 2])
    ours, theirs = (stats_of(x, near_zero=kind).rows()[0] for kind in ("abs", "fastai"))
    assert (ours.nonfinite, ours.near_zero, theirs.near_zero) == (2, 0.2, 0.6)


@pytest.mark.parametrize("size", [(10, 50), (4096, 128)])
def test_histograms_match_numpy(size):
    x = torch.randn(size) * torch.logspace(-5, 5, size[1])
    stats = stats_of(x, hist=True)
    expected, _ = np.histogram(x.double(), stats.hist_edges)
    np.testing.assert_allclose(stats.rows()[0].hist, expected, atol=0.003 * x.numel())


def test_every_counts_training_steps_only():
    model = in_place_model()
    with th.hook_stats(model, "0", every=3) as stats:
        for step in range(7):
            model.train()(rows(step))
            model.eval()(rows(99))
    assert [(row.step, row.mean) for row in stats.rows()] == [(0, 0), (3, -1.5), (6, -3)]


def test_a_broken_network_is_diagnosed():
    steps = iter(range(99))
    planted = Net(lambda m, x: x * torch.nan if next(steps) >= 4 else x)
    parts = {
        "dead": nn.Sequential(linear([[-1]]), nn.ReLU()),
        "tiny": linear([[1e-6]]),
        "huge": linear([[1e6]]),
        "block": nn.Sequential(linear([[1]]), planted, linear([[1]])),
    }
    model = Net(lambda m, x: [part(x) for part in m.children()], **parts)
    with th.hook_stats(model, "**") as stats:
        for _ in range(6):
            model(rows(1, 2))
    assert {finding[:3] for finding in stats.summary()} == {
        ("block.1", "nonfinite", 4),
        ("dead", "dead", 0),
        ("dead.1", "dead", 0),
        ("tiny", "vanishing", 0),
        ("huge", "exploding", 0),
    }


def test_a_healthy_network_has_no_findings(resnet, photos):
    with th.hook_stats(resnet, training_only=False) as stats:
        th.run_model(resnet, photos)
    assert (len(stats.rows()), stats.summary()) == (10, [])


def test_a_finding_says_when_negative_values_count_as_near_zero():
    (finding,) = stats_of(rows(-1, -2), near_zero="fastai").summary()
    assert finding.detail == "100.0% of its values are near zero or negative."


def test_no_data_is_not_a_clean_bill_of_health():
    with (
        th.hook_stats(nn.Sequential(nn.ReLU())) as stats,
        pytest.warns(th.TorchhooksWarning) as said,
    ):
        assert stats.summary() == []
    assert "nothing is known" in str(said[-1].message)


@pytest.mark.parametrize(("function", "steepest"), [(torch.tanh, 1), (torch.sigmoid, 0.25)])
@pytest.mark.parametrize("as_layer", [True, False])
def test_saturation_is_found_by_the_mean_slope(function, steepest, as_layer):
    layer = nn.Tanh() if function is torch.tanh else nn.Sigmoid()
    model = nn.Sequential(nn.Sequential(layer)) if as_layer else Net(lambda m, x: function(x))
    x = torch.randn(8, 2)
    with th.hook_stats(model, "0" if as_layer else f"(model):{function.__name__}") as stats:
        model(x)
        assert stats.summary() == []
        wide = (30 * x).requires_grad_()
        for _ in range(5):
            output = model(wide)
    slope = torch.autograd.grad(output.sum(), wide)[0].mean() / steepest
    [finding] = stats.summary()
    assert (finding.problem, finding.step) == ("saturated", 1)
    assert f"{slope:.1%}" in finding.detail


def test_only_the_output_of_a_tanh_can_be_saturated():
    model = nn.Sequential(nn.Identity(), nn.Tanh())
    with th.hook_stats(model, ["0", "1:input"]) as stats:
        model(rows(1, -1))
    assert stats.summary() == []
