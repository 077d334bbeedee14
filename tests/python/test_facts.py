"""What is found about a model, how long it is remembered, and what the user can state."""

import copy
import logging
import threading
import warnings

import pytest
import torch
from torch import nn

import torchhooks as th
from battery import ROPE
from tiny import IS_TRANSFORMERS_4, ids_of, tiny
from torchhooks.inspection import axis_tracer
from toys import Net, linear, same

TEXTS = ["w1 w2", "w3 w4 w5 w6"]


def llama(**options):
    return tiny("llama", "AutoModelForCausalLM", **options)


def bert():
    return tiny("bert", "AutoModelForMaskedLM")


def facts(model, x=None):
    return {fact.fact: fact.value for fact in th.model_facts(model, x)}


def bits(model):
    return [word.surprisal for word in th.surprisal(model, TEXTS)]


def test_dynamic_rope_is_left_as_it_was():
    model = llama(rope_parameters=ROPE, max_position_embeddings=32, initializer_range=0.2)
    ids = torch.randint(5, 45, (1, 80))
    expected = copy.deepcopy(model)(ids).logits
    for found in (th.run_model(model, ids), th.run_model(model, ids), model(ids)):
        same(found.logits, expected)


def test_what_a_pass_only_leaves_behind_stays_and_what_it_reads_is_restored():
    def run(m, x):
        m.total, m.calls = m.total + 1, m.calls + 1
        return m.f(x) + m.total

    model, x = Net(run, f=linear([[2]]), total=0, calls=0, latest=None), torch.ones(3, 1)
    same(th.run_model(model, x, batch_size=1), [[3.0]] * 3)
    assert (model.total, model.calls) == (0, 3)
    model.run = lambda m, x: m.f(setattr(m, "latest", x) or x)
    th.run_model(model, x)
    assert model.latest.equal(x)


def test_a_layer_that_a_pass_makes_stays():
    def run(m, x):
        m.f = m.f or nn.Linear(x.shape[1], 2)
        return m.f(x)

    model, x = Net(run, f=None), torch.ones(4, 3)
    same(th.run_model(model, x, batch_size=2), model.f(x))


def building(m, x):
    if not m.is_built:
        m.weight, m.is_built = nn.Parameter(torch.randn(1)), True
    return x * m.weight


def growing(m, x):
    if not m.is_built:
        m.body.append(nn.Linear(1, 1))
        m.is_built = True
    return m.body(x)


def centring(m, x):
    if not m.is_built:
        m.shift.data, m.is_built = -x.mean(0), True
    return x + m.shift


def moving(m, x):
    if m.place is None:
        m.table, m.place = torch.ones(1), x.device
    return x + m.table


def recurrent(m, x):
    m.place = x + m.place if torch.is_tensor(m.place) else x
    return m.place


def caching(m, x):
    if m.about["size"] < 3:
        m.table, m.about["size"] = torch.ones(3), 3
    return x + m.table[2]


def counting_in_place(m, x):
    m.table.data += 1
    return x + m.table


@pytest.mark.parametrize(
    "run", [building, growing, centring, moving, recurrent, caching, counting_in_place]
)
def test_batches_of_a_model_that_changes_itself_agree_with_its_next_call(run):
    parts = {"body": nn.Sequential(), "shift": nn.Parameter(torch.zeros(1)), "about": {"size": 1}}
    model, x = Net(run, is_built=False, place=None, **parts), torch.arange(6.0)[:, None]
    model.register_buffer("table", torch.zeros(1), persistent=False)
    same(th.run_model(model, x, batch_size=2), model(x))


def test_a_counter_costs_no_dry_runs_and_a_new_mask_is_noticed():
    def run(m, ids):
        m.calls, states = m.calls + 1, m.embed(ids)
        runs.append(m is model)
        return nn.functional.scaled_dot_product_attention(states, states, states, m.mask)

    model, runs, x = Net(run, embed=nn.Embedding(9, 9), calls=0), [], torch.randint(3, 9, (2, 4))
    model.register_buffer("mask", torch.ones(4, 4).tril().bool())
    for _ in range(3):
        runs.clear()
        th.layer_gradients(model, x, "embed")
    assert runs == [True]
    model.mask.fill_(True)
    assert facts(model, x)["causal"] is False


def test_a_sweep_and_attributions_heed_that_rows_are_mixed():
    model = Net(lambda m, x: m.f(x) * x.sum(), f=nn.Linear(3, 3))
    th.set_model_facts(model, {"mixes_rows": True})
    x = torch.randn(4, 3)
    for analysis in (
        lambda size: th.patch_sweep(model, x, 0, "f", by="feature", ablate="zero", batch_size=size),
        lambda size: th.attribution(model, x, 0, baseline=0, batch_size=size).tolist(),
    ):
        assert analysis(32) == analysis(1)


def test_big_bird_keeps_its_sparse_attention_after_a_short_text():
    model = tiny("big_bird")
    layer = model.encoder.layer[0].attention.self
    th.run_model(model, TEXTS)
    assert model.attention_type == "block_sparse"
    assert model.encoder.layer[0].attention.self is layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_masked_model_in_half_precision_is_masked(dtype):
    model = bert().to(dtype)
    assert th.surprisal(model, TEXTS).scoring == "masked"
    assert th.surprisal(llama().to(dtype), TEXTS).scoring == "causal"
    assert bits(model.float()) == bits(copy.deepcopy(model))


def test_experts_do_not_make_a_causal_model_masked():
    assert facts(tiny("mixtral", "AutoModelForCausalLM"))["causal"] is True


def test_a_new_configuration_is_noticed():
    model = llama(num_hidden_layers=3)
    assert th.surprisal(model, TEXTS).scoring == "causal"
    assert len(th.logit_lens(model, "w1")) == 3
    model.config.is_causal, model.config.num_hidden_layers = False, 2
    assert th.surprisal(model, TEXTS).scoring == ("causal" if IS_TRANSFORMERS_4 else "masked")
    assert th.logit_lens(model, "w1") == th.logit_lens(copy.deepcopy(model), "w1")
    model.config.max_position_embeddings = 4
    with pytest.warns(th.TorchhooksWarning, match="truncated"):
        th.run_model(model, TEXTS)


def test_as_many_patches_on_another_grid():
    def run(m, x):
        return m.mix(m.embed(x).flatten(2).mT)

    model = Net(run, embed=nn.Conv2d(3, 5, 2, 2), mix=nn.Linear(5, 5))
    with th.Recorder(model, "mix") as recorder:
        for grid in ([4, 9], [3, 12], [4, 9]):
            x = torch.randn(2, 3, 2 * grid[0], 2 * grid[1])
            assert th.extract_activations(model, x, "mix").patch_grids == {"mix": [*grid, 0]}
            recorder.reset()
            model(x)
            assert recorder.data.patch_grids == {"mix": [*grid, 0]}


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError])
@pytest.mark.parametrize("failing", range(4))
def test_one_failure_in_a_dry_run_does_not_move_the_score(error, failing, monkeypatch):
    def gradient(model):
        return th.layer_gradients(model, "w1 [MASK] w2", "cls", 7)["cls"]

    model, expected, runs = bert(), gradient(bert()), iter(range(1000))
    forward = type(model.cls).forward

    def fail_once(module, states):
        if module is not model.cls and next(runs) == failing:
            raise error("on purpose")
        return forward(module, states)

    monkeypatch.setattr(type(model.cls), "forward", fail_once)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", th.TorchhooksWarning)
        same(gradient(model), expected)
    assert not caught or any("memory" in str(warning.message) for warning in caught)
    same(gradient(model), expected)
    assert expected[0, 2, 7] == 1


def test_a_fault_in_our_tracer_is_raised_and_not_remembered(monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Tanh()), torch.ones(2, 3, 4, 4)
    for error in (NameError, RuntimeError, IndexError):

        def broken(*args, error=error):
            raise error("ours")

        with monkeypatch.context() as patch, pytest.raises(error, match=r"^ours$"):
            patch.setattr(axis_tracer.AxisTracer, "_follow", broken)
            th.extract_activations(model, x, "1")
    assert th.axes(th.extract_activations(model, x, "1"))["1"][1] == "channel"


def test_dry_runs_that_overlap_on_two_threads_restore_the_settings():
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def extract(begun, awaited):
        def run(m, x):
            if m is not model:
                begun.set(), awaited.wait(5)
            return m.f(x)

        model = Net(run, f=nn.Tanh())
        th.extract_activations(model, torch.ones(2, 3), "f")

    filters = list(warnings.filters)
    thread = threading.Thread(
        target=lambda: (first_began.wait(5), extract(second_began, first_ended))
    )
    thread.start()
    extract(first_began, second_began)
    first_ended.set(), thread.join()
    assert torch.backends.mha.get_fastpath_enabled() and not logging.root.manager.disable
    assert warnings.filters == filters


def test_a_model_that_is_unchanged_gets_no_second_dry_run(monkeypatch):
    model, copies = llama(), []
    forward = type(model.model).forward

    def noting(module, *args, **kwargs):
        copies.append(module is not model.model)
        return forward(module, *args, **kwargs)

    monkeypatch.setattr(type(model.model), "forward", noting)
    for _ in range(2):
        copies.clear()
        bits(model), th.logit_lens(model, TEXTS), th.generate_text(model, TEXTS, 2)
        th.attention_maps(model, TEXTS), th.layer_gradients(model, TEXTS, "model.layers.0")
    assert copies and not any(copies)


def test_the_facts_of_each_kind_of_model():
    usual = {"padding_leaks": False, "mixes_rows": False, "random": False}
    usual["needs_decoder_start"] = False
    assert facts(llama()) == usual | {"causal": True}
    assert facts(bert(), TEXTS) == facts(tiny("bert")) == usual | {"causal": False}
    assert facts(tiny("convbert"))["padding_leaks"] is True
    assert facts(tiny("t5", "AutoModelForSeq2SeqLM"))["needs_decoder_start"] is True
    assert facts(tiny("bart", "AutoModelForSeq2SeqLM"))["needs_decoder_start"] is False
    mixing = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, track_running_stats=False))
    assert facts(mixing) == usual | {"causal": None, "padding_leaks": None, "mixes_rows": True}
    noisy = Net(lambda m, x: x + torch.randn_like(x))
    assert facts(noisy, torch.ones(2, 3))["random"] is True
    assert set(facts(noisy).values()) == {None}


def test_a_stated_fact_wins_until_it_is_withdrawn():
    model = bert()
    masked = bits(model)
    th.set_model_facts(model, {"causal": True, "random": False})
    assert th.model_facts(model)[0] == ("causal", True, "You stated it.")
    assert th.surprisal(model, TEXTS).scoring == "causal"
    th.set_model_facts(model, {"causal": None})
    assert bits(model) == masked and th.model_facts(model)[3].evidence == "You stated it."
    th.set_model_facts(model, None)
    assert "You stated it." not in [fact.evidence for fact in th.model_facts(model)]
    for bad in ({"casual": True}, {"causal": 1}, ["causal"]):
        with pytest.raises(th.ArgumentError):
            th.set_model_facts(model, bad)


def test_each_stated_fact_changes_how_the_model_is_run():
    model, sizes = tiny("t5", "AutoModelForSeq2SeqLM"), []
    model.register_forward_hook(lambda m, args, output: sizes.append(len(output.logits)))
    th.set_model_facts(model, {"padding_leaks": True})
    th.run_model(model, [*TEXTS, "w7 w8"])
    th.set_model_facts(model, {"mixes_rows": True})
    th.run_model(model, ids_of("w1").repeat(2, 1))
    assert sizes == [1, 2, 1, 1]
    th.set_model_facts(model, {"random": True})
    with pytest.warns(th.TorchhooksWarning, match="random"):
        th.run_model(model, TEXTS)
    th.set_model_facts(model, {"needs_decoder_start": False})
    assert "decoder_input_ids" not in th.model_input(model, TEXTS)


def test_a_model_that_gives_no_numbers_is_not_taken_to_be_causal():
    model = bert()
    model.bert.embeddings.LayerNorm.weight.data[0] = torch.nan
    with pytest.raises(th.ModelError, match="causal or masked"):
        bits(model)
    with pytest.warns(th.TorchhooksWarning, match="not known whether the model is causal"):
        th.layer_gradients(model, "w1 w2", "cls")


def test_a_model_that_holds_its_own_recorder_is_not_copied_without_end():
    model = Net(lambda self, x: self.layer(x), layer=linear([[1.0, 2.0]]))
    model.recorder = th.Recorder(model, "layer")
    model(torch.ones(3, 2))
    assert model.recorder.data["layer"].tolist() == [[3.0]] * 3
