"""Masks, leaks, tokens that a model adds, and batches that run in parts."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pad_sequence

import torchhooks as th
from tiny import ids_of, tiny, tiny_config
from toys import Net, fingerprint, on_output, same

TEXTS = ["w1", "w2 w3 w4 w5 w6 w7 w8", "w9 w10 w11", "w12"]
CLOSE = {"atol": 1e-5, "rtol": 1e-4, "equal_nan": True}
CLASSIFIER = "AutoModelForSequenceClassification"


def padded(rows):
    return pad_sequence(list(rows), batch_first=True, padding_value=torch.nan)


def one_by_one(model, pick=lambda output: output[0]):
    with torch.no_grad():
        return [pick(model(input_ids=ids_of(text)))[0] for text in TEXTS]


def tokenized(texts=TEXTS):
    ids = pad_sequence([ids_of(text)[0] for text in texts], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def test_a_model_that_padding_cannot_reach_runs_padded():
    model = tiny("bert")
    same(th.run_model(model, TEXTS)[0], model(**tokenized())[0], **CLOSE)


def test_hooks_hold_all_rows_of_a_batch_that_ran_in_parts():
    model, seen = tiny("fnet"), []
    before, expected = fingerprint(model), padded(one_by_one(model))
    with (
        th.hook_outputs(model, layers="encoder") as hooks,
        th.Hooks(model, lambda m, i, o: seen.append((i[0].shape, o[0])), layers="encoder"),
        th.hook_stats(model, "encoder", training_only=False) as stats,
    ):
        same(th.run_model(model, TEXTS)[0], expected, **CLOSE)
    same(hooks.stored["encoder"][0], expected, **CLOSE)
    assert [shape for shape, _ in seen] == [(4, 9, 32)]
    same(seen[0][1], expected, **CLOSE)
    real = expected[~expected.isnan()]
    ((step, mean, sd),) = [(row.step, row.mean, row.sd) for row in stats.rows()]
    assert (step, mean, sd) == pytest.approx((0, real.mean().item(), real.std().item()), abs=1e-5)
    assert fingerprint(model) == before


def test_hooks_keep_a_layers_own_arrangement_across_parts():
    model, layer = tiny("xlnet", CLASSIFIER), "transformer.layer.1.ff"
    with th.hook_outputs(model, layers=layer) as hooks:
        th.run_model(model, TEXTS)
    expected = padded(one_by_one(model.transformer)).transpose(0, 1)
    same(hooks.stored[layer], expected, **CLOSE)
    assert th.axes(hooks) == {layer: ("token", "row", "feature")}


def test_a_model_that_takes_no_mask_is_never_padded():
    class Maskless(hf.BertModel):
        def forward(self, input_ids):
            return super().forward(input_ids)

    model = Maskless(tiny_config("bert")).eval()
    same(th.run_model(model, TEXTS)[0], padded(one_by_one(model)), **CLOSE)


def test_a_classifier_that_refuses_batches_runs_row_by_row():
    model = tiny("gpt2", CLASSIFIER, pad_token_id=None)
    same(th.run_model(model, TEXTS).logits, torch.stack(one_by_one(model)), **CLOSE)


def test_training_in_parts_follows_the_mean_loss_of_the_rows_alone():
    options = {"dropout": 0.0, "summary_last_dropout": 0.0}
    model, twin = (tiny("xlnet", CLASSIFIER, **options) for _ in range(2))
    y = torch.tensor([0, 1, 1, 0])
    logits = torch.cat([twin(input_ids=ids_of(text)).logits for text in TEXTS])
    nn.functional.cross_entropy(logits, y).backward()
    torch.optim.SGD(twin.parameters(), 1).step()
    th.run_batches(
        th.Runner(model, "cross_entropy", torch.optim.SGD(model.parameters(), 1)), TEXTS, y
    )
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-4)


def test_padding_that_the_user_made_is_kept_and_its_leak_named():
    model = tiny("convbert")
    with pytest.warns(th.TorchhooksWarning, match="lets padding change"):
        same(th.run_model(model, tokenized())[0], model(**tokenized())[0], **CLOSE)
    th.extract_activations(model, tokenized(), "embeddings")  # which it does not reach


def test_a_model_that_is_random_in_eval_mode():
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 8, "image_size": 64}
    with pytest.warns(th.TorchhooksWarning, match="random even in eval mode"):
        th.run_model(hf.ViTMAEModel(hf.ViTMAEConfig(**sizes)), torch.randn(2, 3, 64, 64))
    th.run_model(Net(lambda m, x: x + 0 * torch.rand(())), torch.ones(2, 2))


@pytest.mark.parametrize("way", ["texts", "ids", "own call"])
def test_longformers_additive_mask_and_its_own_padding(way):
    model, layer = tiny("longformer"), "encoder.layer.1.output"
    expected = one_by_one(model)
    with th.Recorder(model, layer) as whole, th.Recorder(model, layer, pool="token_mean") as mean:
        if way == "own call":
            model(**tokenized())
        else:
            th.run_model(model, TEXTS if way == "texts" else tokenized())
    same(whole.data[layer], padded(expected), **CLOSE)
    same(mean.data[layer], torch.stack([tokens.mean(0) for tokens in expected]), **CLOSE)


def test_longformer_without_a_mask_gives_the_real_tokens():
    model, ids = tiny("longformer"), torch.arange(5, 17)[None]
    same(th.extract_activations(model, ids, "encoder.layer.1")["encoder.layer.1"], model(ids)[0])


def test_a_decoder_has_its_own_padding():
    model, given = tiny("t5"), tokenized(TEXTS[:2])
    decoder = {"decoder_input_ids": given["input_ids"].flip(0)}
    decoder["decoder_attention_mask"] = given["attention_mask"].flip(0)
    keys = "decoder.block.0.layer.1.EncDecAttention.k"
    found = th.extract_activations(model, given | decoder, ["encoder", "decoder", keys])
    lengths = {name: (~value[..., 0].isnan()).sum(1).tolist() for name, value in found.items()}
    assert lengths == {"encoder": [3, 9], keys: [3, 9], "decoder": [9, 3]}


def test_a_decoders_input_is_supplied_only_if_the_model_builds_none():
    for name, positions in (("bart", 9), ("t5", 1)):
        model = tiny(name)
        found = th.extract_activations(model, TEXTS, ["encoder", "decoder"])
        assert (found["decoder"].shape[1], list(found.own_tokens)) == (positions, ["decoder"])
        table = th.layer_info(model.to("meta"), input_ids=ids_of(TEXTS[1]))
        assert table[0].output_shape == (1, positions, 32)


class Prompted(nn.Module):
    """Causal, with learned vectors before and after the tokens. No layer is given the mask."""

    def __init__(self, before, after):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 4), nn.Tanh(), nn.Linear(4, 50)
        self.ends = nn.ParameterList([torch.randn(1, n, 4) for n in (before, after)])

    def forward(self, input_ids, attention_mask=None):
        tokens = self.embed(input_ids)
        tokens = tokens if attention_mask is None else tokens * attention_mask[..., None]
        front, back = (end.expand(len(tokens), -1, -1) for end in self.ends)
        return self.head(self.mix(torch.cat([front, tokens, back], 1).cumsum(1)))


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (1, 3)])
def test_tokens_that_the_model_adds_do_not_shift_the_mask(before, after):
    model = Prompted(before, after)
    expected = one_by_one(model, lambda output: output)
    same(th.extract_activations(model, tokenized(), "head")["head"], padded(expected), **CLOSE)
    with th.Recorder(model, "head", pool="token_mean") as recorder:
        model(**tokenized())
    same(recorder.data["head"], torch.stack([row.mean(0) for row in expected]), **CLOSE)

    lengths = tokenized()["attention_mask"].sum(1).tolist()
    gradient = th.layer_gradients(model, tokenized(), "head", 7)["head"]
    assert gradient.nonzero().tolist() == [[r, before + n - 1, 7] for r, n in enumerate(lengths)]
    with th.hook_ablate(model, "head", positions=0):
        zeroed = (th.run_model(model, tokenized()) == 0).all(2)
    assert zeroed.nonzero().tolist() == [[row, before] for row in range(4)]


def test_a_mask_that_the_model_makes_itself_and_a_second_tower():
    bert = tiny("bert")
    pair = Net(lambda m, a, b: [m.bert(ids, attention_mask=ids != 0) for ids in (a, b)], bert=bert)
    ids, means = tokenized()["input_ids"], torch.stack([t.mean(0) for t in one_by_one(bert)])
    found = th.extract_activations(pair, [ids, ids.flip(0)], "bert.encoder", "token_mean")
    same(found["bert.encoder#1"], means, **CLOSE)
    same(found["bert.encoder#2"], means.flip(0), **CLOSE)


class Tagger(nn.Module):
    def __init__(self, packs):
        super().__init__()
        self.embed, self.head, self.packs = nn.Embedding(50, 4), nn.Linear(5, 3), packs
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, input_ids, attention_mask=None):
        tokens = self.embed(input_ids)
        if attention_mask is None or not self.packs:
            return self.head(self.lstm(tokens)[0])
        packed = rnn.pack_padded_sequence(tokens, attention_mask.sum(1), True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.lstm(packed)[0], True, 0, tokens.shape[1])[0])


def test_a_model_that_packs_its_rows():
    model = Tagger(packs=True)
    expected = padded(one_by_one(model, lambda output: output))
    same(th.extract_activations(model, tokenized(), "head")["head"], expected, **CLOSE)
    same(th.run_model(model, tokenized(), 3), model(**tokenized()), **CLOSE)
    gradient = th.layer_gradients(model, tokenized(), "lstm", 1, positions=-1)["lstm"]
    same(gradient[range(4), [2, 8, 4, 2]], model.head.weight[[1] * 4])


def test_a_leak_into_the_element_that_is_asked_for():
    model = Tagger(packs=False)
    th.extract_activations(model, tokenized(), "lstm")
    with pytest.warns(th.TorchhooksWarning, match="lets padding change"):
        th.extract_activations(model, tokenized(), "lstm", element=(1, 0))


@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_encoder_with_a_mask_made_inside_the_model(batch_first):
    def run(m, ids):
        tokens = m.embed(ids if batch_first else ids.T)
        return m.encoder(tokens, src_key_padding_mask=ids == 0)

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    model = Net(run, embed=nn.Embedding(50, 8), encoder=nn.TransformerEncoder(layer, 2)).eval()
    last = "encoder.layers.1"
    with th.hook_ablate(model, "encoder.layers.0", positions=-1):
        found = th.extract_activations(model, tokenized()["input_ids"], last, "token_mean")
    for row, text in zip(found[last], TEXTS, strict=True):
        first, second = model.encoder.layers
        hidden = first(model.embed(ids_of(text))[0]).index_fill(0, torch.tensor(-1), 0)
        same(row, second(hidden).mean(0), **CLOSE)


def test_a_target_that_sums_the_padding_and_hooks_that_hold_the_last_batch():
    model = tiny("bert")
    with pytest.warns(th.TorchhooksWarning, match="includes the padding"):
        th.layer_gradients(model, TEXTS, "embeddings", lambda output: output[0])
    with th.hook_outputs(model), pytest.warns(th.TorchhooksWarning, match="only the last"):
        th.extract_activations(model, TEXTS, "embeddings", batch_size=3)


def test_a_classifier_that_reads_the_end_token_is_tabulated_without_an_input():
    assert th.layer_info(tiny("bart", CLASSIFIER))[0].output_shape == (1, 3)


def test_rows_and_tokens_in_one_axis_are_unfolded():
    model, expected = tiny("mixtral"), []
    (router,) = th.find_layers(model, "layers.1.*.gate")
    with model.get_submodule(router).register_forward_hook(on_output(expected.append)):
        for text in TEXTS:
            model(ids_of(text))
    with th.Recorder(model, router) as recorder:
        model(**tokenized())
    same(recorder.data[router], padded(expected), **CLOSE)


def test_a_pooling_function_never_sees_the_padding_of_texts():
    model = tiny("bert")
    with th.hook_outputs(model, layers="pooler"):  # so the rows share a padded batch
        found = th.extract_activations(model, TEXTS, "encoder", lambda rows: rows.std(1))
    same(found["encoder"], torch.stack([tokens.std(0) for tokens in one_by_one(model)]), **CLOSE)


@pytest.mark.parametrize("name", ["bert", "fnet"])
@pytest.mark.parametrize("run", ["run_model", "extract_activations"])
def test_mean_ablation_is_over_the_real_tokens_of_the_whole_batch(name, run):
    model = tiny(name)
    first, second = model.embeddings, model.encoder.layer[0]

    def values_of(layer):
        kept = []
        with layer.register_forward_hook(lambda m, i, o: kept.append(o[0].reshape(-1, 32))):
            outputs = one_by_one(model)
        return torch.cat(kept).mean(0), outputs

    def setting(unit, mean):
        def hook(module, given, output):
            (output[0] if isinstance(output, tuple) else output)[..., unit] = mean[unit]

        return hook

    with first.register_forward_hook(setting(3, values_of(first)[0])):
        mean = values_of(second)[0]
        with second.register_forward_hook(setting(5, mean)):
            expected = values_of(second)[1]
    with (
        th.hook_ablate(model, "embeddings", 3, -1, "mean"),
        th.hook_ablate(model, "encoder.layer.0", 5, "feature", "mean"),
    ):
        found = getattr(th, run)(model, TEXTS, *["encoder"] * (run != "run_model"))
    for row, own in zip(next(iter(found.values())), expected, strict=True):
        same(row[: len(own)], own, **CLOSE)


@pytest.fixture(scope="module")
def masked():
    return tiny("bert", "AutoModelForMaskedLM")


def scored(model, texts, **options):
    gradient = th.layer_gradients(model, texts, "(model)", 9, **options)["(model)"]
    return gradient.nonzero()[:, :2].tolist()


def test_a_masked_model_is_scored_at_its_mask(masked):
    assert scored(masked, ["w1 [MASK] w2", "[MASK]"]) == [[0, 2], [1, 1]]
    assert scored(masked, tokenized(["w1 [MASK] w2", "[MASK]"])) == [[0, 2], [1, 1]]
    assert scored(masked, ["w1 w2", "w3"], positions=[[0, -2], [1]]) == [[0, 0], [0, 2], [1, 1]]


def test_an_unclear_position_is_the_last_with_a_warning(masked):
    for text, last in (("w1", 2), ("[MASK] [MASK]", 3)):
        with pytest.warns(th.TorchhooksWarning, match="no mask, or several"):
            assert scored(masked, [text, "[MASK] w1 w2"]) == [[0, last], [1, 1]]
    tagger = tiny("gpt2", "AutoModelForTokenClassification", num_labels=10)
    with pytest.warns(th.TorchhooksWarning, match="`positions`"):
        assert scored(tagger, ["w1", "w1 w2"]) == [[0, 2], [1, 3]]
    assert scored(tiny("gpt2", "AutoModelForCausalLM"), ["w1", "w1 w2"]) == [[0, 2], [1, 3]]
    with pytest.raises(th.ShapeError, match="Row 0 has no position 3"):
        scored(masked, ["w1", "w1 w2"], positions=3)
