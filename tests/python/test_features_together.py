"""Small cases at which two features meet: edits, windows, padding, sweeps and the lens."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GenerationConfig

import torchhooks as th
from tiny import WORDS, ids_of, tiny
from toys import Net, linear, on_output, same

TEXTS = ["w1 w2", "w3 w4 w5 w6 w7"]
NAMES = ["When Mary and John went to the store, John gave a drink to"]
NAMES.append("Then Mary and John met, and John said to")
LAST, CLOSE = "transformer.h.1", {"atol": 1e-4, "rtol": 1e-4}


def causal(**options):
    return tiny("gpt2", "AutoModelForCausalLM", initializer_range=0.2, **options)


def bits(model, texts, **options):
    return torch.tensor([word.surprisal for word in th.surprisal(model, texts, **options)])


def test_a_function_target_reads_each_rows_own_last_token(gpt2):
    def difference(output):
        return output.logits[:, -1, 5335] - output.logits[:, -1, 1757]

    assert th.patch_sweep(gpt2, NAMES, difference, LAST, ablate="zero").score == pytest.approx(
        0.528, abs=1e-3
    )
    expected = th.layer_gradients(gpt2, NAMES, LAST, th.versus(" Mary", " John"))[LAST]
    for target in (difference, lambda output: difference(output).sum()):
        same(th.layer_gradients(gpt2, NAMES, LAST, target)[LAST], expected, **CLOSE)


def test_a_function_with_data_for_each_row_keeps_its_rows():
    model, answers, ends = causal(), torch.tensor([7, 9]), torch.tensor([3, 6])
    expected = th.layer_gradients(model, TEXTS, LAST, answers)[LAST]
    score = th.patch_sweep(model, TEXTS, answers, LAST, ablate="zero").score
    for column in (-1, ends):

        def target(output, column=column):
            return output.logits[torch.arange(2), column, answers]

        same(th.layer_gradients(model, TEXTS, LAST, target)[LAST], expected)
        found = th.patch_sweep(model, TEXTS, target, LAST, ablate="zero", batch_size=2)
        assert found.score == pytest.approx(score)


def test_a_sum_with_weights_for_each_row():
    model, weights = causal(), torch.randn(2, 64)
    found = th.layer_gradients(model, TEXTS, LAST, lambda out: (out.logits[:, -1] * weights).sum())
    for row, text in enumerate(TEXTS):
        alone = th.layer_gradients(
            model, text, LAST, lambda out, n=row: out.logits[:, -1] @ weights[n]
        )
        same(found[LAST][row, : alone[LAST].shape[1]], alone[LAST][0], **CLOSE)


@pytest.mark.parametrize("as_plain_hook", [False, True])
def test_a_function_that_treats_each_token_by_itself_is_called_once(as_plain_hook):
    model, shapes, projection = causal(), [], nn.Linear(32, 32)

    def change(value):
        shapes.append(value)
        value[..., :2] = 0
        return projection(value).relu() / value.norm(dim=-1, keepdim=True) + torch.ones(32)

    if as_plain_hook:
        model.get_submodule(LAST).register_forward_hook(on_output(change))
    else:
        th.hook_edit(model, LAST, change)
    th.run_model(model, TEXTS)
    assert [value.shape for value in shapes] == [(2, 7, 32)]


@pytest.mark.parametrize(
    "function",
    [
        lambda value: value.cumsum(1),
        lambda value: value / value.shape[1],
        lambda value: value - value[:, -1:],
        lambda value: value.mT.softmax(-1).mT,
        lambda value: value + torch.tensor(value.detach().numpy().mean(1, keepdims=True)),
        lambda value: torch.cat([value[:, :-1], value[:, -1:].detach()], 1),
    ],
)
def test_any_way_of_mixing_tokens_is_noticed(function):
    model = causal()
    with th.hook_edit(model, "transformer.h.0", function):
        together, alone = (
            th.layer_gradients(model, texts, "transformer.wte", 7)["transformer.wte"][0, :4]
            for texts in ([TEXTS[0], TEXTS[0] + " w3"], [TEXTS[0], TEXTS[0]])
        )
    same(together, alone, **CLOSE)


def test_a_function_that_mixes_tokens_and_has_a_state_is_warned_of():
    model, scales = causal(), iter(range(1, 9))
    edit = th.hook_edit(model, LAST, lambda value: value.cumsum(1) * next(scales))
    with pytest.warns(th.TorchhooksWarning, match="another result each time"), edit:
        found = th.extract_activations(model, TEXTS, LAST)[LAST]
    same(found, th.extract_activations(model, TEXTS, LAST)[LAST].cumsum(1), equal_nan=True, **CLOSE)


def test_a_masked_mean_as_target_needs_no_warning():
    model, mask = causal(), torch.tensor([[1.0] * 4 + [0] * 3, [1.0] * 7])
    found = th.layer_gradients(
        model, TEXTS, "lm_head", lambda out: (out.logits[..., 7] * mask).sum(1)
    )
    same(found["lm_head"][..., 7], mask)


def test_a_token_that_no_text_has_is_refused():
    model = causal()
    with (
        pytest.raises(th.ShapeError, match="out of range"),
        th.hook_ablate(model, LAST, 50, "token"),
    ):
        bits(model, TEXTS)


def test_a_function_that_needs_the_padding_and_reads_it_is_warned_of():
    model = causal()
    with pytest.warns(th.TorchhooksWarning, match="reads the padding"):
        th.layer_gradients(model, TEXTS, LAST, lambda output: output.logits[:, 6, 7])
    shift = torch.randn(2, 7, 32)
    with th.hook_edit(model, LAST, lambda value: value + shift):
        found = th.extract_activations(model, TEXTS, LAST)[LAST]
    same(found, th.extract_activations(model, TEXTS, LAST)[LAST] + shift, equal_nan=True)


def test_a_plain_hook_that_mixes_tokens_and_one_that_only_looks():
    model, seen = causal(), []
    model.transformer.h[0].register_forward_hook(on_output(lambda out: out - out.mean(1, True)))
    model.transformer.h[1].register_forward_hook(on_output(lambda out: seen.append(out.shape)))
    hooks = dict(model.transformer.h[0]._forward_hooks)
    found = th.run_model(model, TEXTS).logits
    assert seen == [(2, 7, 32)] and model.transformer.h[0]._forward_hooks == hooks
    for row, text in zip(found, TEXTS, strict=True):
        expected = model(ids_of(text)).logits[0]
        same(row[: len(expected)], expected, **CLOSE)


def test_a_plain_hook_that_mixes_tokens_inside_a_checkpoint():
    model = causal()
    block = model.transformer.h[0]
    block.mlp.c_fc.register_forward_hook(lambda m, args, out: out * out.mean(1, True))
    expected = th.layer_gradients(model, TEXTS, "transformer.wte", 7)
    block.mlp = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=block.mlp)
    torch.testing.assert_close(th.layer_gradients(model, TEXTS, "transformer.wte", 7), expected)


def test_a_plain_hook_on_the_head_gets_every_token():
    model = causal()
    model.lm_head.register_forward_hook(lambda m, args, out: out - out.mean(1, True))
    expected = model(ids_of(TEXTS[0])).logits[0, -1].softmax(0)[7]
    assert th.logit_lens(model, TEXTS, 7)[1].probability == pytest.approx(expected.item(), rel=1e-4)


def test_an_ablated_pattern_gives_padding_no_weight():
    model = causal()
    with th.hook_ablate(model, "transformer.h.0.attn:pattern", value=0.1):
        same(
            th.run_model(model, TEXTS).logits[:1, :4], th.run_model(model, TEXTS[0]).logits, **CLOSE
        )


@pytest.mark.parametrize("options", [{}, {"context": 5}])
def test_positions_count_through_a_text_that_is_run_in_windows(options):
    model, text = causal(n_positions=32), " ".join(WORDS * 2)
    plain = bits(model, text, **options)
    for edit, token in (
        (th.hook_steer(model, LAST, torch.randn(32), positions=19), 19),
        (th.hook_steer(model, LAST, torch.randn(32), positions=-2), 79),
        (th.hook_ablate(model, LAST, units=50, dim="token"), 50),
    ):
        th.pause_hooks(model), edit.resume()
        with edit:
            changed = (bits(model, text, **options) - plain).abs() > 1e-4
        assert changed.nonzero().tolist() == [[token]]


def test_rows_are_the_users_also_beside_an_empty_text():
    model, texts = causal(), ["", "w1", "w2", "w3"]
    plain = bits(model, texts)
    with th.hook_ablate(model, LAST, units=1, dim=0):
        assert ((bits(model, texts) - plain).abs() > 1e-4).tolist() == [True, False, False]


@pytest.mark.parametrize("value", ["mean", [1, 2, 3, 4]])
def test_a_value_for_each_token_by_default_is_warned_of(value):
    model = causal()
    ablation = th.hook_ablate(model, "transformer.h.0.mlp", value=value)
    with pytest.warns(th.TorchhooksWarning, match="each token gets one number"), ablation:
        found = th.extract_activations(model, "w1 w2", "transformer.h.0.mlp")["transformer.h.0.mlp"]
    same(found, found[:, :, :1].expand_as(found))


def test_only_the_last_token_matters_at_the_head():
    found = th.patch_sweep(causal(), "w1 w2", 7, "lm_head", by="token", ablate="zero")
    assert [cell["score"] for cell in found] == pytest.approx([found.score] * 3 + [0])


def test_the_columns_of_a_source_are_matched_by_name():
    model = nn.Sequential(linear([[1, 10, 100]]))
    x, source = (
        pd.DataFrame({"a": [0], "b": [0], "c": [0]}),
        pd.DataFrame({"c": [3], "a": 1, "b": 2}),
    )
    assert th.patch_sweep(model, x, 0, "0", source).source_score == 321
    with pytest.raises(th.InputError, match="no column 'b'"):
        th.patch_sweep(model, x, 0, "0", source.rename(columns={"b": "d"}))


def test_scores_that_are_no_numbers_have_no_rank():
    model = causal()
    model.transformer.ln_f.weight.data[0] = torch.nan
    assert {line.rank for line in th.logit_lens(model, "w1", 7)} == {None}
    assert {(line.rank, line.token) for line in th.logit_lens(model, "w1")} == {(None, None)}


@pytest.mark.parametrize(
    "analysis",
    [
        lambda model, x: th.grad_cam(model, x, "0"),
        lambda model, x: th.attribution(model, x, steps=16, baseline=x.flip(0)),
        lambda model, x: th.layer_gradients(model, x, "0", [0, 1])["0"],
        lambda model, x: th.per_sample_norms(model, x, torch.tensor([0, 1]), "cross_entropy"),
        lambda model, x: th.patch_sweep(model, x, 0, "0", -x, method="gradient")[0]["score"],
    ],
)
def test_gradients_inside_inference_mode(analysis):
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten(), nn.Linear(8, 2))
    x = torch.randn(2, 1, 3, 3)
    with torch.inference_mode():
        found = analysis(model, x.clone())
    torch.testing.assert_close(found, analysis(model, x))


def test_booleans_and_numpy_names(tmp_path):
    flags, names = torch.rand(9, 4) > 0.5, np.array(list("abcdefghi"))
    same(torch.as_tensor(th.compare_layers({"a": flags}, {"a": flags.float()})), [[1.0]])
    model = causal()
    assert th.surprisal(model, TEXTS, row_names=names[:2])[-1].name == "b"
    assert th.generate_text(model, TEXTS, 1, row_names=names[:2]).row_names == ["a", "b"]
    th.write_activations({"a": flags.float()}, tmp_path / "store", row_names=names)
    assert th.read_activations(tmp_path / "store").row_names == list(names)


def test_a_forward_that_ends_in_squeeze():
    model, x = Net(lambda m, x: m.f(x).squeeze(), f=linear([[2, 3]])), torch.randn(33, 2)
    expected, weights = model(x), torch.tensor([2.0, 3]).expand(33, 2)
    same(th.run_model(model, x, 32), expected)
    same(th.extract_activations(model, x, "(model)")["(model)"], expected)
    same(th.layer_gradients(model, x, "f:input", batch_size=32)["f:input"], weights)
    same(th.attribution(model, x, method="gradient", batch_size=32), weights)
    same(th.attribution(model, x, method="occlusion", baseline=0, batch_size=5), weights * x)
    found = th.patch_sweep(model, x, 0, "f", ablate="zero")
    assert found.score == pytest.approx(expected.mean().item())
    assert th.run_model(model, x[:1]).shape == ()


def test_a_squeeze_within_the_model():
    parts = {"pool": Net(lambda m, x: x.mean((2, 3), True).squeeze()), "f": nn.Linear(3, 2)}
    model, x = Net(lambda m, x: m.f(m.pool(x)), **parts), torch.randn(3, 3, 4, 4)
    with th.hook_ablate(model, "pool", units=1):
        found = th.extract_activations(model, x, ["pool", "f"], batch_size=2)
        same(found["f"], model(x))
    same(found["pool"], x.mean((2, 3)) * torch.tensor([1, 0, 1]))


def test_a_hook_from_register_hook_is_removed_with_the_models_others():
    model = nn.Linear(1, 1)
    hook = th.register_hook(model, "forward", lambda *call: None)
    th.remove_hooks(model)
    assert hook.removed


SENTENCES = ["The old man the boats", "Time flies"]
STARTED = [f"<|endoftext|>{text}" for text in SENTENCES]


@pytest.mark.parametrize("space", ["before", "after"])
@pytest.mark.parametrize("positions", [None, 2, -2, [1, -1]])
def test_surprisal_is_unchanged_by_a_patch_of_its_own_texts(narrow_gpt2, positions, space):
    source = th.extract_activations(narrow_gpt2, STARTED, LAST)
    with th.hook_patch(narrow_gpt2, LAST, source, positions=positions):
        patched = bits(narrow_gpt2, SENTENCES, space=space)
    same(patched, bits(narrow_gpt2, SENTENCES, space=space), atol=1e-3, rtol=0)


def test_a_patch_in_surprisal_counts_back_from_the_end_of_each_text(gpt2):
    source = th.extract_activations(gpt2, "<|endoftext|>A big dog barks very loudly", LAST)
    ids = th.model_input(gpt2, STARTED[0])["input_ids"]

    def by_hand(module, args, output):
        (output[0] if isinstance(output, tuple) else output)[:, -2] = source[LAST][:, -2]

    with gpt2.get_submodule(LAST).register_forward_hook(by_hand), torch.no_grad():
        logs = gpt2(ids).logits[0, :-1].log_softmax(-1)
    with th.hook_patch(gpt2, LAST, source, positions=-2):
        patched = bits(gpt2, SENTENCES[0], base=np.e)
    same(patched, -logs[range(5), ids[0, 1:]], atol=1e-3, rtol=0)


def test_a_patch_in_surprisal_must_begin_as_the_scored_texts_do(narrow_gpt2):
    plain, started = (th.extract_activations(narrow_gpt2, x, LAST) for x in (SENTENCES, STARTED))
    with th.hook_patch(narrow_gpt2, LAST, plain):
        with pytest.raises(th.ArgumentError, match="made without the start token"):
            th.surprisal(narrow_gpt2, SENTENCES)
        patched = th.surprisal(narrow_gpt2, SENTENCES, start_token=False)
    expected = th.surprisal(narrow_gpt2, SENTENCES, start_token=False)
    assert patched[3].surprisal == pytest.approx(expected[3].surprisal, abs=1e-3)
    with (
        th.hook_patch(narrow_gpt2, LAST, started),
        pytest.raises(th.ArgumentError, match="made with the"),
    ):
        th.surprisal(narrow_gpt2, SENTENCES, start_token=False)
    with (
        th.hook_patch(narrow_gpt2, LAST, plain[LAST]),
        pytest.warns(match="does not say which tokens"),
    ):
        th.surprisal(narrow_gpt2, SENTENCES)


def test_a_patch_that_was_hooked_in_surprisal_fits_it():
    model = causal()
    with th.hook_outputs(model, layers=LAST) as hooks:
        expected = bits(model, TEXTS)
    for positions in (None, -2):
        with th.hook_patch(model, LAST, hooks, positions=positions):
            same(bits(model, TEXTS), expected, **CLOSE)


@pytest.mark.parametrize("options", [{}, {"context": 2}, {"space": "after"}])
def test_negative_positions_in_surprisal_count_from_the_texts_last_token(narrow_gpt2, options):
    def ablated(positions):
        with th.hook_ablate(narrow_gpt2, LAST, positions=positions):
            return bits(narrow_gpt2, SENTENCES[0], **options)

    same(ablated(-2), ablated(4))
    assert not torch.equal(ablated(-2), ablated(3))


def test_an_edit_of_tokens_that_are_never_run_says_so(narrow_gpt2):
    with th.hook_ablate(narrow_gpt2, LAST, positions=-1), pytest.warns(match="changed nothing"):
        th.surprisal(narrow_gpt2, SENTENCES)
    with th.hook_ablate(narrow_gpt2, LAST, positions=99), pytest.warns(match="changed nothing"):
        th.generate_text(narrow_gpt2, SENTENCES, 2)
    with th.hook_ablate(narrow_gpt2, LAST, 99, "token"):
        with pytest.warns(match="changed nothing"):
            th.generate_text(narrow_gpt2, SENTENCES, 2)
        with pytest.raises(th.ShapeError, match="out of range"):
            th.surprisal(narrow_gpt2, SENTENCES)


def test_hooks_follow_a_generation_with_a_static_cache(narrow_gpt2):
    def run(**options):
        with (
            th.hook_ablate(narrow_gpt2, LAST, positions=-1),
            th.Recorder(narrow_gpt2, LAST) as recorder,
        ):
            return th.generate_text(
                narrow_gpt2, ["Hello", SENTENCES[0]], 4, **options
            ), recorder.data

    (texts, values), (static_texts, static_values) = run(), run(cache_implementation="static")
    assert static_texts == texts
    same(static_values[LAST].nan_to_num(), values[LAST].nan_to_num(), atol=1e-2, rtol=1e-3)


def test_decoder_texts_of_unequal_length_go_on_as_they_do_alone():
    model = tiny("t5", "AutoModelForSeq2SeqLM", initializer_factor=5.0)
    x = th.as_texts(TEXTS, decoder=["w8 w9 w10 w11", "w12"])
    texts = th.generate_text(model, x, 3, min_new_tokens=3)
    assert texts == th.generate_text(model, x, 3, batch_size=1, min_new_tokens=3)
    assert all(len(text.split()) <= 3 for text in texts)


def test_scores_that_are_nan_give_no_facts_and_no_silent_text():
    model = causal()
    model.transformer.h[0].mlp.c_fc.weight.data.fill_(torch.nan)
    assert [fact.value for fact in th.model_facts(model)[:4]] == [None] * 4
    with pytest.warns(match="scores are NaN"):
        th.generate_text(model, TEXTS[0], 2)


def test_options_that_generation_would_ignore_or_misread(gpt2):
    with pytest.warns(match="`max_length` is ignored"):
        th.generate_text(gpt2, "One, two,", 1, max_length=6)
    assert th.generate_text(gpt2, "One, two,", 1, sequence_bias=[[262.0, 99.0]]) == [" the"]


def test_an_empty_way_to_ablate_is_not_taken_for_zero():
    with pytest.raises(th.ArgumentError, match="`ablate` must be one of"):
        th.patch_sweep(causal(), TEXTS, 1, LAST, ablate="")


@pytest.mark.parametrize("positions", [None, -2, -3])
def test_a_patch_in_surprisal_leaves_out_the_tokenizers_end_token(positions):
    model = causal()
    with th.hook_patch(
        model, LAST, th.extract_activations(model, TEXTS, LAST), positions=positions
    ):
        patched = bits(model, TEXTS)
    same(patched, bits(model, TEXTS), **CLOSE)


def test_an_end_token_may_come_in_a_generation_config(gpt2):
    config = GenerationConfig(eos_token_id=11, pad_token_id=0)
    ended = th.generate_text(gpt2, "One, two, three, four", 4, generation_config=config)
    assert ended == th.generate_text(gpt2, "One, two, three, four", 4, eos_token_id=11) == [""]


def test_a_gradient_that_is_summed_over_rows_says_so():
    model, texts = causal(), ["w1 w2", "w3 w4"]
    with pytest.warns(th.TorchhooksWarning, match="summed over each batch"):
        summed = th.layer_gradients(model, texts, "transformer.wpe", 7)["transformer.wpe"]
    alone = th.layer_gradients(model, texts, "transformer.wpe", 7, 1)["transformer.wpe"]
    same(summed[0], alone.sum(0), **CLOSE)
