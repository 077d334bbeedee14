"""What all public functions have in common."""

import copy
import inspect
import pickle
import typing

import pandas as pd
import pytest
import torch
from torch import nn

import torchhooks as th

X, Y = torch.ones(4, 3), torch.tensor([0, 1, 0, 1])
OTHER_NAMES = {"m", "ms", "module", "modules", "learn", "obj", "models"}
MORE_ARGUMENTS = {
    "Hook": {"hook_func": print},
    "Hooks": {"hook_func": print},
    "named_parameters": {"name": "weight"},
    "switch_device": {"target": "cpu"},
    "register_hook": {"event": "forward", "fn": print},
}


def parameters(name):
    return list(inspect.signature(getattr(th, name)).parameters)


FUNCTIONS = [n for n in th.__all__ if n[0].islower()] + ["Hook", "Hooks", "Snapshot"]
ALIASED = [
    n
    for n in FUNCTIONS
    if set(parameters(n)[:1]) & set(OTHER_NAMES) or n.endswith(("_hook", "_hooks"))
]


def cnn():
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.ReLU())


@pytest.mark.parametrize("name", ALIASED)
def test_a_model_can_be_passed_as_model(name):
    function, more = getattr(th, name), MORE_ARGUMENTS.get(name, {})
    more = {"input_size": (3, 5, 5)} if "input_size" in parameters(name) else more
    by_place, by_name = function(cnn(), **more), function(model=cnn(), **more)
    assert type(by_name) is type(by_place)
    if isinstance(by_place, int | tuple | torch.device):
        assert by_name == by_place


def test_two_models_are_refused_unless_one_is_an_input():
    with pytest.raises(th.ArgumentError, match="another name for `m`"):
        th.count_params(cnn(), model=cnn())

    class Odd(nn.Linear):
        def forward(self, model):
            return super().forward(model)

    assert th.count_macs(Odd(3, 2), model=X) == 24


@pytest.mark.parametrize("function", [th.hook_output, th.hook_outputs])
@pytest.mark.parametrize("layers", ["0", ["0", "1"]])
def test_a_layer_name_in_the_place_of_detach_says_what_to_write(function, layers):
    model = cnn()
    with pytest.raises(th.ArgumentError, match=r"write hook_outputs\(model, layers="):
        function(model, layers)
    assert th.list_hooks(model) == []


def test_a_layer_name_in_the_place_of_any_flag_changes_nothing():
    model = cnn()
    for call in (th.freeze, th.unfreeze, lambda *args: th.Hooks(args[0], print, args[1])):
        with pytest.raises(th.ArgumentError, match=r"\(model, layers='1'\)"):
            call(model, "1")
    assert th.count_params(model, trainable_only=True) == 56 and th.list_hooks(model) == []


def test_whatever_runs_in_batches_has_progress():
    only_first_batch = {"find_ops", "model_graph"}
    batched = {n for n in FUNCTIONS if "batch_size" in parameters(n)} - only_first_batch
    assert {n for n in batched if "progress" not in parameters(n)} == set()


@pytest.mark.parametrize(
    "call",
    [
        lambda **how: th.run_model(nn.Linear(3, 2), X, **how),
        lambda **how: th.layer_gradients(nn.Sequential(nn.Linear(3, 2)), X, "0", **how),
        lambda **how: th.per_sample_grads(nn.Linear(3, 2), X, Y, "cross_entropy", **how),
        lambda **how: th.per_sample_norms(nn.Linear(3, 2), X, Y, "cross_entropy", **how),
        lambda **how: th.grad_cam(cnn(), torch.ones(4, 3, 5, 5), "0", torch.sum, 1, **how),
    ],
)
def test_progress_is_shown_only_when_asked_for(call, capsys):
    call()
    assert capsys.readouterr().err == ""
    call(progress=True)
    assert "0/4" in capsys.readouterr().err


def test_direct_parts_that_would_not_fit_are_refused(gpt2):
    with pytest.raises(th.SizeError, match="fewer rows"):
        th.logit_attribution(gpt2, ["One, two,"] * 100, " three", max_bytes=1e5)


def test_every_type_that_is_returned_is_exported():
    def classes(annotation):
        origin = typing.get_origin(annotation) or annotation
        yield from [origin] if inspect.isclass(origin) else []
        for argument in typing.get_args(annotation):
            yield from classes(argument)

    functions = [getattr(th, name) for name in FUNCTIONS if name[0].islower()]
    returned = {kind for f in functions for kind in classes(f.__annotations__["return"])}
    ours = {kind for kind in returned if kind.__module__.startswith("torchhooks.")}
    assert th.Table in ours
    assert {kind for kind in ours if getattr(th, kind.__name__, None) is not kind} == set()


def test_tables_are_lists_that_convert_to_pandas(gpt2):
    words = th.surprisal(gpt2, ["One two", "Three"], row_names=["a", "b"])
    assert isinstance(words, list) and words[:1] == [words[0]] and len(words + words) == 6
    frame = words.to_pandas()
    assert list(frame.columns) == list(th.Surprisal._fields)
    assert frame["name"].tolist() == ["a", "a", "b"]
    assert frame["surprisal"].tolist() == [word.surprisal for word in words]
    texts = th.generate_text(gpt2, ["One, two,"], 1, row_names=["a"])
    assert texts.to_pandas().loc["a", "text"] == texts[0]
    assert pd.DataFrame([words, words]).shape == (2, 3)  # as for any two lists
    cells = th.patch_sweep(
        cnn(), torch.ones(1, 3, 3, 3), torch.sum, "0", by="channel", ablate="zero"
    )
    assert cells.to_pandas()["channel"].tolist() == [0, 1]
    layers = th.layer_info(cnn(), input_size=(3, 5, 5)).to_pandas()
    assert layers["params"].sum() == 56


def test_an_empty_table_keeps_its_columns():
    assert list(th.list_hooks(cnn()).to_pandas().columns) == list(th.HookInfo._fields)


def test_tables_and_activations_keep_their_labels_in_copies_and_pickles(gpt2):
    words, maps = th.surprisal(gpt2, "One two"), th.attention_maps(gpt2, "One two")
    for again in (copy.copy, copy.deepcopy, lambda result: pickle.loads(pickle.dumps(result))):
        assert (again(words), again(words).scoring) == (words, "causal")
        assert (again(maps).sides, th.axes(again(maps))) == (maps.sides, th.axes(maps))
