"""Edges, circuits and paths, against forward passes that are written out by hand."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchhooks as th
from by_edges import HEADS, OTHERS, TARGET, TEXTS, by_edges
from tiny import tiny

each_model = pytest.mark.parametrize(
    "name", ["gpt2", "llama", "llama eager", "qwen3", "gpt_neox", "vit"]
)


def close(found, expected):
    """Llama's norms and rotary angles work in single precision."""
    found, expected = (torch.as_tensor(v, dtype=torch.float64) for v in (found, expected))
    assert_close(found, expected, atol=2e-5, rtol=1e-4)


def arguments(hand):
    return hand.model, hand.x, hand.source, TARGET


def parts(model, x, part):
    return [line.layer for line in th.transformer_parts(model, x) if line.part == part]


def effects_by_hand(hand, own, source, steps):
    """Each edge gets a dial, which turns it from its value toward the source's."""
    dials = {}

    def carried(sender, receiver, value):
        dial = dials.setdefault(
            (sender, receiver), torch.zeros((), dtype=torch.float64, requires_grad=True)
        )
        return value + dial * (source[sender] - own[sender])

    for step in range(1, steps + 1):
        (hand.run(source["input"].lerp(own["input"], step / steps), carried)[0] / steps).backward()
    return {edge: dial.grad for edge, dial in dials.items()}


@each_model
def test_every_edges_effect_is_its_gradient(name):
    hand, steps = by_edges(name), 1 if name == "gpt2" else 2
    rows = [effects_by_hand(hand, *row, steps) for row in hand.each_row()]
    found = th.edge_attribution(*arguments(hand), steps, batch_size=2)
    assert sorted((line["from"], line["to"]) for line in found) == sorted(rows[0])
    expected = torch.tensor([[row[line["from"], line["to"]] for line in found] for row in rows])
    close([line["effect"] for line in found], expected.mean(0))
    close([line["se"] for line in found], expected.std(0) / 3**0.5)
    assert (expected.mean(0).abs().diff() < 1e-4).all()


def circuit_by_hand(hand, kept):
    def score(own, source):
        return hand.run(
            own["input"], lambda *edge: edge[2] if edge[:2] in kept else source[edge[0]]
        )[0]

    return torch.stack([score(*row) for row in hand.each_row()])


@each_model
def test_circuits_run_with_their_strongest_edges(name):
    hand = by_edges(name)
    edges = th.edge_attribution(*arguments(hand))
    counts = [0, 25, 70, len(edges)]
    found = th.circuit_score(*arguments(hand), edges[::-1], counts)
    ranked = [(line["from"], line["to"]) for line in edges]
    source, *_, own = expected = [circuit_by_hand(hand, set(ranked[:n])) for n in counts]
    close([line.score for line in found], [scores.mean() for scores in expected])
    plain = (th.score_rows(hand.model, x, TARGET).mean() for x in (hand.source, hand.x))
    close([found[0].score, found[-1].score], list(plain))
    close([found[0].kept, found[-1].kept], [0, 1])
    residuals = expected[2] - source - found[2].kept * (own - source)
    close(found[2].kept_se, residuals.std() / 3**0.5 / (own - source).mean().abs())


@settings(max_examples=6)
@given(st.randoms(use_true_random=True), st.sampled_from([0.3, 0.9]))
def test_any_set_of_edges_is_a_circuit(random, share):
    hand, kept = by_edges("qwen3"), set()

    def choose(sender, receiver, value):
        kept.update([(sender, receiver)] if random.random() < share else [])
        return value

    hand.run(hand.embedded(hand.rows[0][0]), choose)
    table = {"from": [edge[0] for edge in kept], "to": [edge[1] for edge in kept]}
    close(th.circuit_score(*arguments(hand), table)[0].score, circuit_by_hand(hand, kept).mean())


def path_by_hand(hand, senders, receivers, tokens=slice(None)):
    def score(own, source):
        def carried(sender, receiver, value):
            shift = torch.zeros_like(value)
            if sender in senders and receiver in receivers:
                shift[tokens] = (source[sender] - own[sender])[tokens]
            return value + shift

        return hand.run(own["input"], carried)[0]

    return torch.stack([score(*row) for row in hand.each_row()])


@each_model
def test_paths_reach_only_their_receivers(name):
    hand = by_edges(name)
    heads, mlps, inputs = (parts(hand.model, hand.x, p) for p in ("heads", "mlp", "block_input"))

    def swept(layers, to, **options):
        found = th.patch_sweep(hand.model, hand.x, TARGET, layers, hand.source, to=to, **options)
        return [line["score"] for line in found]

    for to in (["output"], ["L0MLP", "L1H2.k", "L1H1.v", "L1MLP", "output"]):
        labels = [f"L{block}H{head}" for block in range(2) for head in range(HEADS)]
        close(swept(heads, to, by="head"), [path_by_hand(hand, [s], to).mean() for s in labels])
    queries = [f"L1H{head}.q" for head in range(HEADS)]
    expected = path_by_hand(hand, ["L0MLP"], queries, -1)
    close(
        swept(mlps[0], heads[1].replace("heads", "query"), at={"end": -1}, per_row=True), expected
    )
    to = ["L0H1.q", "L0H1.k", "L0H1.v", "L1MLP"]
    close(swept(inputs[0], ["L0H1", mlps[1]]), [path_by_hand(hand, ["input"], to).mean()])


def test_any_part_can_start_a_path():
    hand = by_edges("gpt2")
    first = [f"L0H{head}" for head in range(HEADS)]
    for layer, senders in {
        "transformer.wte": ["input"],
        "transformer.h.0.ln_1": first,
        "transformer.h.0.attn": first,
        "transformer.h.0.mlp.act": ["L0MLP"],
        "transformer.h.0": ["input", *first, "L0MLP"],
    }.items():
        (found,) = th.patch_sweep(hand.model, TEXTS, TARGET, layer, OTHERS, to="L1H3.v")
        close(found["score"], path_by_hand(hand, senders, ["L1H3.v"]).mean())
    last = {"layers": "transformer.h.1.mlp", "ablate": "mean", "by": "feature"}
    direct, whole = (
        th.patch_sweep(hand.model, TEXTS, TARGET, **last, to=to) for to in ("output", None)
    )
    close(*([line["score"] for line in found] for found in (direct, whole)))
    for layer, cause in (("transformer.ln_f", "after every"), ("transformer.h.0:add#1", "no one")):
        with pytest.raises(th.LayerError, match=cause):
            th.patch_sweep(hand.model, TEXTS, TARGET, layer, OTHERS, to="output")


def test_the_identities_hold_for_answers_under_edits():
    model, x, source, _ = arguments(by_edges("llama"))
    target = th.versus(th.target_log_prob("w20 w21"), th.target_log_prob("w22"))
    with (
        th.hook_steer(model, "model.layers.0", torch.linspace(-1, 1, 32), positions=1),
        th.hook_ablate(model, "model.layers.1.self_attn:heads", 2),
    ):
        edges = th.edge_attribution(model, x, source, target)
        found = th.circuit_score(model, x, source, target, edges, [len(edges), 0])
        expected = [th.score_rows(model, texts, target).mean() for texts in (x, source)]
    close([line.score for line in found], expected)
    assert not any(line["effect"] for line in edges if "L1H2" in line["from"] + line["to"])


class AttentionOnly(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x, need_weights=False)[0]


class Pooled(nn.Module):
    def __init__(self, blocks, skips=False):
        super().__init__()
        self.embed, self.blocks, self.skips = nn.Linear(3, 8), nn.ModuleList(blocks), skips

    def forward(self, x):
        x = start = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return (x + start if self.skips else x).mean(1)


@pytest.mark.parametrize("has_mlp", [False, True])
def test_torchs_own_layers_have_circuits(has_mlp):
    def block():
        options = {"batch_first": True, "norm_first": True}
        return nn.TransformerEncoderLayer(8, 2, 16, **options) if has_mlp else AttentionOnly()

    model, (x, source) = Pooled([block(), block()]).double(), torch.randn(2, 4, 5, 3).double()
    edges = th.edge_attribution(model, x, source, 1, steps=1)
    assert len(edges) == (46 if has_mlp else 29)
    close(
        th.circuit_score(model, x, source, 1, edges)[0].score, th.run_model(model, x)[:, 1].mean()
    )


def test_models_that_are_no_sums_are_refused_with_the_reason():
    for model, cause in (
        (tiny("bert", "AutoModelForMaskedLM"), "not the sum of what was added.*BERT"),
        (tiny("gemma2", "AutoModelForCausalLM"), "not the sum of its heads' parts"),
        (tiny("bart", "AutoModelForSeq2SeqLM"), "not one to a block"),
    ):
        with pytest.raises(th.ModelError, match=cause):
            th.edge_attribution(model, TEXTS, OTHERS, TARGET, positions=0)
    x = torch.randn(2, 5, 3)
    with pytest.raises(th.ModelError, match="also reads values"):
        th.edge_attribution(Pooled([AttentionOnly()], skips=True), x, -x, 1)
    model = by_edges("gpt2").model
    with (
        th.hook_ablate(model, "transformer.h.0", 3, "feature"),
        pytest.raises(th.ModelError, match="there are edits of"),
    ):
        th.patch_sweep(model, TEXTS, TARGET, "transformer.h.0.mlp", OTHERS, to="output")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_hides_no_edit_and_no_norm(dtype):
    model = tiny("llama", "AutoModelForCausalLM", hidden_size=512).to(dtype)
    edges = th.edge_attribution(model, TEXTS, OTHERS, TARGET)
    ablation = th.hook_ablate(model, "model.layers.0", direction=torch.randn(512))
    with ablation, pytest.raises(th.ModelError, match="not the sum of what was added"):
        th.circuit_score(model, TEXTS, OTHERS, TARGET, edges)
    start = " ".join(f"w{number}" for number in range(30))
    model = tiny("olmo2", "AutoModelForCausalLM", initializer_range=0.2).to(dtype)
    with pytest.raises(th.ModelError, match="not the sum of its heads"):
        th.edge_attribution(model, f"{start} w38", f"{start} w39", TARGET)


class Gated(AttentionOnly):
    def forward(self, x):
        return x + self.attention(x, x, x, need_weights=False)[0] * x.sigmoid()


def test_what_reaches_a_block_beside_the_stream_is_refused():
    x = torch.randn(2, 5, 3)
    with pytest.raises(th.ModelError, match="also for a gate"):
        th.patch_sweep(Pooled([Gated(), Gated()]), x, 1, "blocks.0", -x, to="L1H0")
    model, ids = by_edges("llama").model, torch.tensor([[1, 5, 6, 7], [1, 9, 10, 11]])
    with pytest.raises(th.LayerError, match="argument `position_embeddings`"):
        th.patch_sweep(model, TEXTS, TARGET, "model.rotary_emb", ablate="zero", to="L1H0")
    places = torch.arange(4).repeat(2, 1)
    x, source = ({"input_ids": ids + n, "position_ids": places * n} for n in (1, 3))
    edges = {"from": ["input"], "to": ["output"]}
    # transformers 4 makes a mask from these positions.
    with pytest.raises(th.InputError, match=r"argument `(position_|attention_mask)"):
        th.circuit_score(model, x, source, TARGET, edges)
    with torch.inference_mode():
        assert th.circuit_score(model, TEXTS, OTHERS, TARGET, edges)[0].n == 1


def test_a_share_that_every_row_recovers_has_no_error():
    layers = "transformer.h.*"
    first, last = th.patch_sweep(
        by_edges("gpt2").model, TEXTS, TARGET, layers, OTHERS, at={"end": -1}
    )
    assert last["recovered_se"] < 1e-4 < min(last["change_se"], first["recovered_se"])


def test_wrong_edges_and_lengths_are_named():
    given = arguments(by_edges("gpt_neox"))
    for senders, receivers, cause in (
        (["L0H0"], ["L0MLP"], "no edge from 'L0H0' to 'L0MLP'"),
        (["L2H0"], ["output"], "'L2H0' is no sender.*'L1H3'"),
        (["input"] * 2, ["L0H0", "L0H0.k"], "twice"),
    ):
        with pytest.raises(th.ArgumentError, match=cause):
            th.circuit_score(*given, {"from": senders, "to": receivers})
    with pytest.raises(th.ArgumentError, match="needs an `effect`"):
        th.circuit_score(*given, [{"from": "input", "to": "output"}], 1)
    with pytest.raises(th.InputError, match=r"row 2 \(4 and 3\)"):
        th.edge_attribution(given[0], TEXTS, [*OTHERS[:2], "w1"], TARGET)
    with pytest.raises(th.ArgumentError, match="gradient there is zero"):
        th.edge_attribution(*given[:3], th.target_kl())


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_sweeps_have_rows_roles_and_errors(method):
    model = by_edges("llama").model
    layer, at = "model.layers.0.self_attn:heads", {"changed": [2, [1, 3], 1], "end": -1}
    options = {"by": "head", "at": at, "method": method, "batch_size": 2}
    means, rows = (
        th.patch_sweep(model, TEXTS, TARGET, layer, OTHERS, per_row=flag, **options)
        for flag in (False, True)
    )
    assert [(line["at"], line["label"]) for line in means][3:5] == [
        ("changed", "L0H3"),
        ("end", "L0H0"),
    ]
    for column, error in (("score", "se"), ("change", "change_se")):
        by_row = torch.tensor([line[column] for line in rows], dtype=torch.float64).view(3, -1)
        close([line[column] for line in means], by_row.mean(0))
        close([line[error] for line in means], by_row.std(0) / 3**0.5)
    alone = th.patch_sweep(
        model, TEXTS[2], TARGET, layer, OTHERS[2], ["head", "token"], method=method
    )
    close([line["recovered"] for line in rows[16:20]], [line["recovered"] for line in alone[1::4]])
    with pytest.raises(th.ArgumentError, match="one for each of the 3, not 2"):
        th.patch_sweep(model, TEXTS, TARGET, layer, OTHERS, at={"span": [1, 2]})


def test_directions_are_projected_out_or_set_to_their_mean():
    model, x, reference = nn.Sequential(nn.Conv2d(2, 4, 1)), *torch.randn(2, 3, 2, 3, 3)
    a, b = torch.randn(2, 4)
    spanning = torch.stack([a, b], 1)
    projection, plain = spanning @ spanning.pinverse(), model(x).movedim(1, -1)
    for mean, options in (
        (0, {}),
        (model(reference).mean((0, 2, 3)), {"value": "mean", "reference": reference}),
    ):
        with th.hook_ablate(model, "0", direction=torch.stack([a, 1e-3 * b, -a - b], 1), **options):
            close(
                th.run_model(model, x).movedim(1, -1),
                (plain - (plain - mean) @ projection).detach(),
            )
    with (
        th.hook_ablate(model, "0", direction=spanning.T),
        pytest.raises(th.ShapeError, match="in columns"),
    ):
        model(x)
    with pytest.raises(th.ArgumentError, match="None may be zero"):
        th.hook_ablate(model, "0", direction=0 * a)


def test_a_head_gets_its_mean_vector_as_in_a_sweep():
    model, layer = by_edges("llama").model, "model.layers.0.self_attn:heads"
    means = th.extract_activations(model, TEXTS, layer)[layer].nanmean((0, 2))
    expected = th.patch_sweep(model, TEXTS, TARGET, layer, by="head", ablate="mean", per_row=True)
    for options in (
        {"value": "mean", "reference": TEXTS},
        {"value": means[2]},
        {"value": means[2:3]},
    ):
        with th.hook_ablate(model, layer, 2, **options):
            close(
                th.score_rows(model, TEXTS[1:], TARGET), [line["score"] for line in expected[6::4]]
            )
    with th.hook_ablate(model, layer, [3, 0], value=means[[3, 0]]):
        close(th.extract_activations(model, "w1", layer)[layer][0, [0, 3], 1], means[[0, 3]])
