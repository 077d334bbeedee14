from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchhooks as th
from tiny import ids_of, tiny
from toys import Net, hook_count, in_place_model, linear, rows, same


def test_edits_apply_in_order_and_before_observers():
    layer, seen = linear([[2]]), []
    layer.register_forward_hook(lambda m, i, o: seen.append(o.item()))
    with (
        th.hook_output(layer) as hook,
        th.hook_edit(layer, None, lambda value: value + 1),
        th.hook_edit(layer, None, lambda value: value.mul_(10)) as last,
    ):
        layer(rows(3)).backward()
        same(hook.stored, [[70]])
        last.pause()
        layer(rows(3))
    layer(rows(3))
    assert seen == [70, 7, 6]
    same(layer.weight.grad, [[30]])


def test_input_edits_reach_keywords_and_spare_the_callers_tensor():
    layer, x = linear([[2]]), rows(3)
    with (
        th.hook_edit(layer, None, torch.Tensor.neg_, "input"),
        th.Recorder(layer, what="input") as seen,
    ):
        same(layer(input=x), [[-6]])
    same(seen.data["(model)"], [[-3]])
    same(x, [[3]])


def test_an_edit_is_repeated_when_a_checkpoint_recomputes():
    model = Net(
        lambda m, x: checkpoint(lambda t: m.f(t) ** 2, x, use_reentrant=False), f=linear([[2]])
    )
    with th.hook_edit(model, "f", lambda value: value + 1):
        model(rows(3)).backward()
    same(model.f.weight.grad, [[2 * 7 * 3]])


def test_an_array_is_a_constant_and_is_not_written_to():
    model, replacement = in_place_model(), np.array([[-1, 5]], dtype=np.float32)
    with th.hook_edit(model, "0", lambda value: replacement):
        with pytest.warns(th.TorchhooksWarning, match="constant"):
            output = model(rows(3))
        output.sum().backward()
    same(output, [[0, 5]])
    assert replacement.tolist() == [[-1, 5]]


@pytest.mark.parametrize(
    ("options", "expected", "gradient"),
    [
        ({}, [[0, 0], [0, 0]], [0, 0]),
        ({"units": 1, "value": 7}, [[1, 7], [3, 7]], [4, 0]),
        ({"units": [1, 0], "value": [7, 8], "dim": -1}, [[8, 7], [8, 7]], [0, 0]),
        ({"units": 0, "dim": 0}, [[0, 0], [3, -6]], [3, 3]),
        ({"units": 1, "value": "mean"}, [[1, -4], [3, -4]], [4, 4]),
    ],
)
def test_ablation(options, expected, gradient):
    layer = linear([[1], [-2]])
    with th.hook_ablate(layer, None, **options):
        output = layer(rows(1, 3))
    output.sum().backward()
    same(output, expected)
    same(layer.weight.grad.flatten(), gradient)


def test_tuples_and_model_outputs_keep_their_other_parts(minilm):
    lstm, x = nn.LSTM(1, 2), rows(1, 2)
    with th.hook_ablate(lstm, None):
        output, (state, _) = lstm(x)
    assert not output.any()
    same(state, lstm(x)[1][0])
    with th.hook_ablate(minilm, "encoder", value=1):
        assert (th.run_model(minilm, "text").last_hidden_state == 1).all()


def test_patching_each_call_of_a_reused_layer():
    model = Net(lambda m, x: m.f(x) + m.f(x * 10), f=linear([[1], [2]]))
    with th.hook_outputs(model) as hooks:
        model(rows(1))
    with th.hook_patch(model, "f", hooks, units=1):
        same(model(rows(5, 6)), [[55, 22], [66, 22]])


def test_patching_the_last_block_reproduces_the_other_prompt(gpt2):
    with th.hook_outputs(gpt2, layers="transformer.h.5") as hooks:
        expected = th.run_model(gpt2, "The capital of France is").logits
    with th.hook_patch(gpt2, "transformer.h.5", th.activations(hooks)):
        assert torch.equal(th.run_model(gpt2, "The colour of grass is").logits, expected)


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda m: th.hook_edit(m, "0", lambda value: value[:, :1]), "'0' has shape 1x1"),
        (lambda m: th.hook_edit(m, "0", lambda value: None), "'0' must return"),
        (lambda m: th.hook_ablate(m, "0", 2), "'0' has 2 units.*unit 2 is out of range"),
        (lambda m: th.hook_ablate(m, "0", 0, dim=2), "no dimension 2"),
        (lambda m: th.hook_patch(m, "0", torch.ones(1, 3)), "'0' has shape 1x3"),
        (lambda m: th.hook_patch(m, "0", {"1": torch.ones(1, 2)}), "has no '0'"),
    ],
)
def test_replacements_that_do_not_fit(attach, message):
    model = in_place_model()
    with pytest.raises(th.TorchhooksError, match=message), attach(model):
        model(rows(3))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("end", ["remove", "pause"])
def test_a_checkpoint_recomputes_with_the_edits_that_the_pass_had(reentrant, end):
    def run(m, x):
        return checkpoint(lambda t: m.second(m.first(t)), x, use_reentrant=reentrant)

    model = Net(run, first=linear([[2]]), second=linear([[5]]))
    edit = th.hook_edit(model, "first", lambda value: value * 10)
    output = model(rows(3).requires_grad_())
    getattr(edit, end)()
    late = th.hook_ablate(model, "first", value=99)
    output.backward()
    assert (model.first.weight.grad.item(), model.second.weight.grad.item()) == (150, 60)
    edit.remove(), late.remove(quietly=True)
    assert hook_count(model) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_call_keeps_its_number(reentrant):
    def run(m, x):
        step = partial(checkpoint, lambda t: m.f(t).square(), use_reentrant=reentrant)
        return step(checkpoint(step, x, use_reentrant=reentrant))

    model, weight = Net(run, f=linear([[2]])), torch.tensor(2.0, requires_grad=True)
    with th.hook_edit(model, "f#2", lambda value: value + 1):
        output = model(rows(1).requires_grad_())
    output.backward()
    same(model.f.weight.grad[0, 0], torch.autograd.grad((weight**3 + 1) ** 2, weight)[0])


def test_an_edit_that_never_fired():
    model = Net(lambda m, x: m.f(x), f=linear([[2]]), unused=linear([[2]]))
    for layer in ("unused", "f#2"):
        for run in (model, partial(th.run_model, model)):
            with pytest.warns(th.TorchhooksWarning) as caught, th.hook_ablate(model, layer):
                run(rows(1))
            assert [f"'{layer}' changed nothing" in str(each.message) for each in caught] == [True]
    with th.hook_ablate(in_place := in_place_model(), "1"):  # beyond where passes may stop
        th.extract_activations(in_place, rows(*range(20)), "0", batch_size=4)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_patches_and_units_meet_rows_by_their_place_in_the_input(batch_size):
    layer, x = linear([[1], [1]]), rows(1, 2, 3, 4, 5)
    with th.hook_patch(layer, None, x.expand(5, 2) * 10, units=1):
        same(th.run_model(layer, x, batch_size), torch.cat([x, x * 10], 1))
    with th.hook_ablate(layer, None, [1, 4], "row"):
        same(th.run_model(layer, x, batch_size)[:, 0], [1, 0, 3, 4, 0])


def test_a_patch_with_a_batchs_rows_serves_each_batch():
    layer = linear([[1]])
    with th.hook_patch(layer, None, rows(7, 8)):
        same(th.run_model(layer, rows(1, 2, 3, 4), 2), rows(7, 8, 7, 8))
        with pytest.raises(th.ShapeError, match="a row for each row"):
            th.run_model(layer, rows(1, 2, 3))


TEXTS = ["The cat", "A much longer sentence than that", "Three more words"]


def test_patching_texts_with_their_own_values_changes_nothing(gpt2):
    early, late = "transformer.h.1", "transformer.h.4"
    own = th.extract_activations(gpt2, TEXTS, [early, late])
    with th.hook_outputs(gpt2, layers=early) as hooks:
        th.run_model(gpt2, TEXTS)
    for values in (own, own[early], hooks, hooks.stored[0]):
        with th.hook_patch(gpt2, early, values):
            found = th.extract_activations(gpt2, TEXTS, late, batch_size=2)
        same(found[late], own[late], atol=1e-3, rtol=1e-4, equal_nan=True)


def test_positions_count_within_each_text_and_within_its_patch(gpt2):
    last, others = "transformer.ln_f", TEXTS[::-1]
    source = th.extract_activations(gpt2, others, last, "last_token")[last]
    with th.hook_outputs(gpt2, layers=last) as hooks:
        th.run_model(gpt2, others)
    for values in (th.extract_activations(gpt2, others, last), hooks):
        with th.hook_patch(gpt2, last, values, positions=-1):
            found = th.extract_activations(gpt2, TEXTS, last, "last_token", 2)
        same(found[last], source, atol=1e-3, rtol=1e-4)
    with (
        th.hook_patch(gpt2, last, th.extract_activations(gpt2, others, last)),
        pytest.raises(th.ShapeError, match=r"Row 0 has 2 tokens.*patch has 3"),
    ):
        th.run_model(gpt2, TEXTS)


def test_what_hooks_hold_at_padding_is_never_patched_into_a_token(gpt2):
    layer = "transformer.ln_f"
    with th.hook_outputs(gpt2, layers=layer) as hooks:
        expected = th.run_model(gpt2, TEXTS).logits
    for values in (hooks, hooks[0]):
        with th.hook_patch(gpt2, layer, values):
            assert torch.equal(th.run_model(gpt2, TEXTS).logits, expected)
            with pytest.raises(th.ShapeError, match=r"Row 0 has 3 tokens.*patch has 2"):
                th.run_model(gpt2, TEXTS[::-1])


@pytest.mark.parametrize(
    ("name", "layer", "positions"), [("t5", "decoder", None), ("longformer", "encoder.layer.1", -1)]
)
def test_hooks_patch_tokens_that_are_not_the_texts_own(name, layer, positions):
    model, texts = tiny(name), ["w1", "w2 w3 w4"]
    with th.hook_outputs(model, layers=layer) as hooks:
        expected = th.extract_activations(model, texts, layer, "last_token")[layer]
    with th.hook_patch(model, layer, hooks, positions=positions):
        same(th.extract_activations(model, texts[::-1], layer, "last_token")[layer], expected)


def test_a_layer_that_all_rows_share_is_edited_for_each():
    model, texts = tiny("gpt2"), ["w1", "w1 w2"]
    with th.hook_ablate(model, "wpe", positions=-1):
        found = th.extract_activations(model, texts, "drop", "last_token")["drop"]
    same(found, model.wte.weight[[2, 2]])


def test_units_along_the_tokens_take_a_patch_of_other_lengths(gpt2):
    layer = "transformer.ln_f"
    source = th.extract_activations(gpt2, TEXTS[::-1], layer)
    with th.hook_patch(gpt2, layer, source, units=1, dim=1):
        same(th.extract_activations(gpt2, TEXTS, layer)[layer][:, 1], source[layer][:, 1])


def test_positions_for_each_row_and_under_a_cache():
    model, texts = tiny("gpt2", "AutoModelForCausalLM"), ["w1", "w1 w2 w3", "w1 w2"]
    layer = "transformer.ln_f"
    with th.hook_edit(model, layer, lambda value: value * 0, positions=[[0], [1, -1], []]):
        found = th.extract_activations(model, texts, layer, batch_size=2)[layer]
    assert (found == 0).all(2).nonzero().tolist() == [[0, 0], [1, 1], [1, 4]]
    ids = ids_of("w1 w2")
    with th.hook_ablate(model, layer, positions=0), th.Recorder(model, layer) as recorder:
        model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=3, max_new_tokens=3)
    assert (recorder.data[layer] == 0).all(2).nonzero().tolist() == [[0, 0]]


def test_axis_names_and_the_default_dim():
    model, layer = tiny("bert"), "embeddings"
    with th.hook_ablate(model, layer, 1), pytest.warns(th.TorchhooksWarning, match="the tokens"):
        th.run_model(model, "w1")
    for dim in (1, "token"):
        with th.hook_ablate(model, layer, 3, dim):
            found = th.extract_activations(model, ["w1", "w1 w2"], layer)[layer]
        assert (found == 0).all(2).nonzero().tolist() == [[1, 3]]
    for options, message in (
        ({"dim": "channel", "units": 0}, "as a number"),
        ({"positions": 0}, "`units`"),
    ):
        with (
            pytest.raises(th.ShapeError, match=message),
            th.hook_ablate(model, "pooler", **options),
        ):
            th.run_model(model, "w1")
