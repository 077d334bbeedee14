import pytest
import torch
from fastai.callback import hook as theirs
from fastai.callback import schedule  # noqa: F401 (adds lr_find)
from fastai.callback.core import Callback

import torchhooks as th
from toys import hook_count, tiny_learner


class Noting(th.HookCallback):
    def before_fit(self):
        super().before_fit()
        self.seen = []

    def hook(self, module, given, output, layer):
        self.seen.append((layer, self.training, self.train_iter))


def test_every_fires_on_exactly_every_nth_training_batch():
    learn, callback = tiny_learner(), Noting(["0"], every=4)
    for _ in range(2):
        learn.fit(2, cbs=callback)
        assert callback.seen == [("0", True, step) for step in (0, 4, 8, 12, 16)]
    assert hook_count(learn.model) == 0


@pytest.mark.parametrize(
    ("options", "layers", "calls"),
    [({}, "02", 12), ({"include_paramless": True}, "012", 12), ({"is_forward": False}, "02", 10)],
)
def test_default_layers_and_direction(options, layers, calls):
    callback = Noting(**options)
    tiny_learner().fit(1, cbs=callback)
    assert sorted(layer for layer, *_ in callback.seen) == sorted(layers * calls)


def test_remove_end_and_detach():
    learn = tiny_learner()
    callback = th.HookCallback([learn.model[2]], remove_end=False, detach=False)
    learn.fit(1, cbs=callback), learn.fit(1, cbs=callback)
    output = learn.model(torch.ones(1, 3))
    assert callback.hooks.stored["2"].requires_grad
    assert torch.equal(callback.hooks.stored[0], output)
    assert len(th.list_hooks(learn)) == 1


@pytest.mark.parametrize("failure", [ValueError("planted"), KeyboardInterrupt()])
@pytest.mark.parametrize("event", ["before_fit", "after_pred", "after_epoch"])
def test_a_failed_fit_leaves_no_hook(event, failure):
    def fail(self):
        raise failure

    learn = tiny_learner()
    learn.add_cbs([Noting(), th.ActivationStats()])
    with pytest.raises(type(failure)):
        learn.fit(1, cbs=type("Failing", (Callback,), {event: fail, "order": 99})())
    assert hook_count(learn.model) == 0


def test_export_lr_find_and_predictions_still_work(tmp_path):
    learn, stats = tiny_learner(path=tmp_path), th.ActivationStats(remove_end=False)
    learn.add_cbs([th.HookCallback(remove_end=False), stats])
    learn.lr_find(num_it=20, show_plot=False, suggest_funcs=None)
    learn.fit(1)
    learn.get_preds()
    assert len(stats.stats) == 10
    learn.dls.new_empty = lambda: None
    learn.logger = print
    learn.export()
    twin = torch.load(tmp_path / "export.pkl", weights_only=False)
    assert hook_count(twin.model) == 0
    assert twin.hook.hooks is None


def test_activation_stats_reports_fastais_numbers():
    ours, peer = th.ActivationStats(with_hist=True), theirs.ActivationStats(with_hist=True)
    learn = tiny_learner()
    learn.model[1].inplace = False
    learn.fit(2, cbs=[ours, peer])
    for layer in range(2):
        found, expected = (torch.tensor([*map(list, cb.layer_stats(layer))]) for cb in (ours, peer))
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(ours.hist(layer), peer.hist(layer))
    assert found.shape == (3, 20)


def test_only_a_learner_with_such_a_callback_is_changed():
    learn = tiny_learner()
    attributes = set(vars(learn))
    learn.fit(1)
    plain = set(vars(learn))
    learn.fit(1, cbs=th.HookCallback())
    assert attributes <= set(vars(learn)) == plain
    assert not hasattr(type(learn)._with_events, "__wrapped__")
