"""The models of the battery, and every public function that runs one, in a common form.

An analysis gives a list with the numbers of each row, or one tensor if it has no rows.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from torch import nn

import torchhooks as th
from conditions import width_of
from tiny import IS_TRANSFORMERS_4, tiny
from toys import exact_dictionary

TEXTS = ["w1 w2", "w3 w4 w5 w6 w7 w8 w9", "w11 w12 w13 w14"]
ANSWER = 7  # a token
ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}


class Subject(NamedTuple):
    """A model, its input, and one of a larger size. `layer` comes before `last`."""

    make: Callable[[], nn.Module]
    x: Any
    larger: Any
    layer: str
    last: str
    reconfigure: Callable[[nn.Module], None]
    target: int = 1
    has_tokens: bool = False


def _numbers(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


class Stack(nn.Sequential):
    """It runs its first `depth` layers and its last."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.depth = len(layers) - 1

    def forward(self, x):
        for layer in [*self][: self.depth]:
            x = layer(x)
        return self[-1](x)


class Squeezing(Stack):
    def forward(self, x):
        return super().forward(x).squeeze()


class Remembering(Stack):
    """Each call starts from where the last one ended, as a stateful recurrent network does."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.carried = 0.0

    def forward(self, x):
        output = super().forward(x + self.carried)
        self.carried = x.detach().sum().tanh()
        return output


def _cnn():
    torch.manual_seed(0)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    first = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh()
    return Stack(*first, nn.Conv2d(4, 4, 3), nn.Tanh(), head)


def _mlp(kind=Stack, outputs=3):
    torch.manual_seed(0)
    first = nn.Linear(4, 6), nn.Dropout(), nn.Tanh()
    return kind(*first, nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, outputs))


def _rescaling():
    """Its rotary frequencies change with each text of more than four tokens, and stay changed."""
    options = {"initializer_range": 0.2, "rope_parameters": ROPE}
    model = tiny("llama", "AutoModelForCausalLM", **options)
    model.model.rotary_emb = tiny("llama", max_position_embeddings=4, **options).rotary_emb
    return model


def _of_arrays(make, x, larger, target=1):
    return Subject(make, x, larger, "0", "3", lambda model: setattr(model, "depth", 4), target)


def _of_texts(name, head, block, settings, **options):
    def reconfigure(model):
        for setting, value in settings.items():
            setattr(model.config, setting, value)

    larger = [f"{text} w20 w21 w22" for text in TEXTS]
    layers = f"{block}.0", f"{block}.1"
    return Subject(
        lambda: tiny(name, head, **options), TEXTS, larger, *layers, reconfigure, ANSWER, True
    )


SUBJECTS = {
    "cnn": _of_arrays(_cnn, _numbers(3, 2, 6, 6), _numbers(3, 2, 7, 9)),
    "mlp": _of_arrays(_mlp, _numbers(3, 4), _numbers(5, 4)),
    "squeezing": _of_arrays(lambda: _mlp(Squeezing, 1), _numbers(3, 4), _numbers(5, 4), 0),
    "remembering": _of_arrays(lambda: _mlp(Remembering), _numbers(3, 4), _numbers(5, 4)),
    "causal": _of_texts(
        "llama",
        "AutoModelForCausalLM",
        "model.layers",
        {"is_causal": False},
        initializer_range=0.2,
    ),
    "masked": _of_texts(
        "bert",
        "AutoModelForMaskedLM",
        "bert.encoder.layer",
        {"is_decoder": True},
        initializer_range=0.2,
    ),
    "encoder-decoder": _of_texts(
        "bart",
        "AutoModelForSeq2SeqLM",
        "model.encoder.layers",
        {"decoder_start_token_id": 5},
        init_std=0.2,
        decoder_layers=1,
    ),
}
SUBJECTS["rescaling"] = SUBJECTS["causal"]._replace(make=_rescaling)
ARRAYS = ("cnn", "mlp", "squeezing", "remembering")
LANGUAGE = ("causal", "masked")
TRANSFORMERS = (*LANGUAGE, "encoder-decoder")
EVERY = (*ARRAYS, *TRANSFORMERS)


def scores_in(output):
    return getattr(output, "logits", output)


def _function_target(subject):
    """As users write one, with no thought of padding."""
    if subject.has_tokens:
        return lambda output: output.logits[:, -1, ANSWER] - output.logits[:, :, 3].mean(1)
    return (lambda output: 2 * output) if subject.target == 0 else lambda output: output[:, 1] ** 2


def _without_padding(values):
    return [row[~row.isnan()] for row in torch.atleast_1d(values)]


def _by_row(lines, *fields):
    rows = {}
    for line in lines:
        rows.setdefault(line.row, []).extend(float(getattr(line, name)) for name in fields)
    return [torch.tensor(rows[row]) for row in sorted(rows)]


def _first_tokens(values, subject):
    """At padding, an output or a gradient has what the model computed."""
    return list(values[:, :4] if subject.has_tokens else values)


def _outputs(subject, model, x, size):
    scores = scores_in(th.run_model(model, x, size))
    return _first_tokens(scores.reshape(len(x), *scores.shape[1:]), subject)


def _extracted(subject, model, x, size):
    found = th.extract_activations(model, x, subject.last, batch_size=size)
    return _without_padding(found[subject.last])


def _features(subject, model, x, size):
    address = f"{subject.last}:features"
    with th.hook_dictionary(model, subject.last, exact_dictionary(width_of(subject))):
        return _without_padding(th.extract_activations(model, x, address, None, size)[address])


def _extracted_outputs(subject, model, x, size):
    return _without_padding(th.extract_activations(model, x, "(model)", batch_size=size)["(model)"])


def _recorded(subject, model, x, size):
    with th.Recorder(model, subject.last) as recorder:
        th.run_model(model, x, size)
    return _without_padding(recorder.data[subject.last])


def _gradients(target):
    def analysis(subject, model, x, size):
        positions = 1 if subject.has_tokens and target is None else None
        wanted = subject.target if target is None else target(subject)
        found = th.layer_gradients(model, x, subject.layer, wanted, size, positions=positions)
        return _first_tokens(found[subject.layer], subject)

    return analysis


def _default_gradients(subject, model, x, size):
    texts = [f"[MASK] {text}" for text in x]
    found = th.layer_gradients(model, texts, subject.layer, subject.target, size)
    return _first_tokens(found[subject.layer], subject)


def _attribution(method, at_layer=False):
    def analysis(subject, model, x, size):
        layer, positions = subject.last if at_layer else None, 1 if subject.has_tokens else None
        options = {"baseline": None if subject.has_tokens else 0, "positions": positions}
        found = th.attribution(model, x, subject.target, method, layer, batch_size=size, **options)
        return _without_padding(found)

    return analysis


@torch.random.fork_rng()  # as these two draw a seed
def _shapley(subject, model, x, size):
    options = {"by": "word", "positions": 1} if subject.has_tokens else {"by": "channel"}
    found = th.attribution(model, x, subject.target, "shapley", batch_size=8 * size, **options)
    return _without_padding(found)


@torch.random.fork_rng()
def _deletion(subject, model, x, size):
    options = {"target": subject.target, "positions": 1 if subject.has_tokens else None}
    maps = {"ours": th.attribution(model, x, method="gradient_x_input", **options)}
    found = th.check_attribution(model, x, maps, steps=2, batch_size=size, **options)
    return _by_row([line for line in found if line.map == "ours"], "score")


def _answers(subject):
    return th.versus(th.target_log_prob("w20 w21 w22"), th.target_log_prob("w23"))


def _unless_masked(analysis):
    """A model that was made to see its later tokens must refuse an answer of several."""

    def run(subject, model, x, size):
        if getattr(model.config, "is_causal", True) or IS_TRANSFORMERS_4:  # which ignores that
            return analysis(subject, model, x, size)
        with pytest.raises(th.ArgumentError, match="must be one token"):
            analysis(subject, model, x, size)
        return []

    return run


def _scores(target):
    def analysis(subject, model, x, size):
        positions = 1 if subject.has_tokens and target is not _answers else None
        return list(th.score_rows(model, x, target(subject), positions, size))

    return analysis


def _features_by_word(subject, model, x, size):
    words = [text.split() for text in x]
    found = th.extract_activations(model, th.as_words(words), subject.last, "word_mean", size)
    return list(found[subject.last].split([len(of_text) for of_text in words]))


def _decoder_surprisal(subject, model, x, size):
    return _surprisal()(subject, model, th.as_texts(x, decoder=[text[3:] for text in x]), size)


def _sweep(method, target=None):
    def analysis(subject, model, x, size):
        wanted = subject.target if target is None else target(subject)
        options = {"positions": 1} if subject.has_tokens and target is None else {}
        options |= {"ablate": "zero", "method": method, "batch_size": size}
        options |= {"by": "channel" if getattr(x, "ndim", 0) == 4 else None}
        found = th.patch_sweep(model, x, wanted, [subject.layer, subject.last], **options)
        return torch.tensor([found.score, *(cell["score"] for cell in found)])

    return analysis


def _others(x):
    return [text.replace("w1", "w2").replace("w4", "w5") for text in x]


def _paths(subject, model, x, size):
    options = {"by": "head", "to": ["L1H0.k", "L1MLP"], "at": {"end": -1}, "per_row": True}
    layer = "model.layers.0.self_attn:heads"
    found = th.patch_sweep(model, x, ANSWER, layer, _others(x), batch_size=size, **options)
    return [
        torch.tensor([cell["score"] for cell in found if cell["row"] == n]) for n in range(len(x))
    ]


def _edges(subject, model, x, size):
    edges = th.edge_attribution(model, x, _others(x), ANSWER, batch_size=size)
    return torch.tensor(
        [edge["effect"] for edge in sorted(edges, key=lambda e: (e["from"], e["to"]))]
    )


def _circuit(subject, model, x, size):
    edges = {
        "from": ["input", "L0H1", "L0MLP", "L1H0"],
        "to": ["L0H1", "L0MLP", "L1H0.v", "output"],
    }
    found = th.circuit_score(model, x, _others(x), ANSWER, edges, batch_size=size)
    return torch.tensor([found[0].score, found.score, found.source_score])


def _loss(output, target):
    return scores_in(output).square().mean()


def _per_sample(function):
    def analysis(subject, model, x, size):
        found = function(model, x, torch.zeros(len(x)), _loss, subject.layer, size)
        return list(next(iter(found.values())) if isinstance(found, dict) else found)

    return analysis


def _evaluated(subject, model, x, size):
    runner = th.Runner(model, lambda output, _: scores_in(output).flatten()[0])
    return torch.tensor(th.run_batches(runner, x, torch.zeros(len(x)), size)[0]["loss"])


def _generated(subject, model, x, size):
    with th.Recorder(model, "lm_head") as recorder:
        th.generate_text(model, x, 2, batch_size=size, min_new_tokens=2)
    return _without_padding(recorder.data["lm_head"])


def _surprisal(**options):
    def analysis(subject, model, x, size):
        return _by_row(th.surprisal(model, x, batch_size=size, **options), "surprisal", "entropy")

    return analysis


def _lens(subject, model, x, size):
    found = th.logit_lens(model, x, ANSWER, positions=None, batch_size=size)
    return _by_row(found, "probability", "position")


def _direct_parts(subject, model, x, size):
    return _by_row(th.logit_attribution(model, x, ANSWER, -1, size), "contribution")


def _attention(subject, model, x, size):
    maps = th.attention_maps(model, x, subject.last, size)
    return _without_padding(next(iter(maps.values())))


def _class_maps(subject, model, x, size):
    return list(th.grad_cam(model, x, subject.last, subject.target, size))


def _described(function):
    """For what describes the model. Equal descriptions give equal numbers."""
    return lambda subject, model, x, size: torch.tensor([*repr(function(model, x)).encode()])


class Analysis(NamedTuple):
    export: str
    run: Callable[..., Any]
    subjects: tuple[str, ...]
    rows: str | None = "each"  # or "mean" if it gives the mean over the rows, or None
    within: str = ""  # the part of a block that may be edited


ANALYSES = {
    "outputs": Analysis("run_model", _outputs, (*EVERY, "rescaling")),
    "extraction": Analysis("extract_activations", _extracted, (*EVERY, "rescaling")),
    "a dictionary's features": Analysis("hook_dictionary", _features, ("cnn", "causal")),
    "extracted outputs": Analysis("extract_activations", _extracted_outputs, ("squeezing",)),
    "recording": Analysis("Recorder", _recorded, ("cnn", "squeezing", "causal")),
    "gradients": Analysis("layer_gradients", _gradients(None), (*EVERY, "rescaling")),
    "gradients at the default token": Analysis("layer_gradients", _default_gradients, ("masked",)),
    "gradients of a function": Analysis("layer_gradients", _gradients(_function_target), EVERY),
    "gradients of answers": Analysis(
        "layer_gradients", _unless_masked(_gradients(_answers)), ("causal",)
    ),
    "scores": Analysis("score_rows", _scores(lambda subject: subject.target), EVERY),
    "divergence": Analysis("score_rows", _scores(lambda _: th.target_kl()), ("mlp", "masked")),
    "answers": Analysis(
        "score_rows", _unless_masked(_scores(_answers)), ("causal", "encoder-decoder")
    ),
    "features by word": Analysis("extract_activations", _features_by_word, LANGUAGE),
    "a decoder's surprisal": Analysis("surprisal", _decoder_surprisal, ("encoder-decoder",)),
    "class maps": Analysis("grad_cam", _class_maps, ("cnn",)),
    "gradient times input": Analysis("attribution", _attribution("gradient_x_input"), EVERY),
    "integrated gradients": Analysis("attribution", _attribution("integrated_gradients"), ("mlp",)),
    "occlusion": Analysis("attribution", _attribution("occlusion"), ("squeezing", "causal")),
    "Shapley values": Analysis("attribution", _shapley, ("cnn", "causal")),
    "deletion": Analysis("check_attribution", _deletion, ("cnn", "causal")),
    "a unit's score": Analysis(
        "score_rows", _scores(lambda subject: th.target_unit(subject.last, 2)), ("cnn", "causal")
    ),
    "a layer's attribution": Analysis("attribution", _attribution("gradient", True), ("cnn",)),
    "per-sample gradients": Analysis("per_sample_grads", _per_sample(th.per_sample_grads), EVERY),
    "per-sample norms": Analysis("per_sample_norms", _per_sample(th.per_sample_norms), ("mlp",)),
    "attention": Analysis("attention_maps", _attention, TRANSFORMERS),
    "surprisal": Analysis("surprisal", _surprisal(), LANGUAGE),
    "surprisal in windows": Analysis("surprisal", _surprisal(context=3), LANGUAGE),
    "lens": Analysis("logit_lens", _lens, (*TRANSFORMERS, "rescaling")),
    "direct parts": Analysis("logit_attribution", _direct_parts, ("causal",), within=".mlp"),
    "generation": Analysis("generate_text", _generated, ("causal", "encoder-decoder")),
    "sweep": Analysis("patch_sweep", _sweep("exact"), EVERY, "mean"),
    "sweep by gradient": Analysis("patch_sweep", _sweep("gradient"), ("cnn", "causal"), "mean"),
    "sweep of a function": Analysis(
        "patch_sweep", _sweep("exact", _function_target), ("squeezing", "causal"), "mean"
    ),
    "paths": Analysis("patch_sweep", _paths, ("causal",), within=".mlp"),
    "edges": Analysis("edge_attribution", _edges, ("causal",), "mean", ".mlp"),
    "circuit": Analysis("circuit_score", _circuit, ("causal",), "mean", ".mlp"),
    "evaluation": Analysis("run_batches", _evaluated, ("cnn", "remembering", "rescaling"), None),
}
_DESCRIPTIONS = {
    "layer_info": (lambda model, x: list(th.layer_info(model, x)), ("cnn", "rescaling")),
    "count_macs": (th.count_macs, ("mlp",)),
    "count_activations": (th.count_activations, ("cnn",)),
    "model_sizes": (lambda model, x: th.model_sizes(model), ("cnn",)),
    "num_features_model": (lambda model, x: th.num_features_model(model), ("cnn",)),
    "dummy_eval": (lambda model, x: scores_in(th.dummy_eval(model)).shape, ("remembering",)),
    "find_ops": (th.find_ops, ("cnn",)),
    "model_graph": (lambda model, x: th.model_graph(model, x).nodes, ("remembering",)),
    "transformer_parts": (th.transformer_parts, ("causal",)),
    "model_input": (lambda model, x: list(th.model_input(model, x)), ("encoder-decoder",)),
    "model_facts": (
        lambda model, x: [fact[:2] for fact in th.model_facts(model, x)],
        ("cnn", *TRANSFORMERS),
    ),
}
ANALYSES |= {
    name: Analysis(name, _described(function), subjects, None)
    for name, (function, subjects) in _DESCRIPTIONS.items()
}

CLOSE = {"atol": 2e-5, "rtol": 2e-4}
PAIRS = [(name, subject) for name, analysis in ANALYSES.items() for subject in analysis.subjects]


def look_up(analysis, subject):
    analysis, subject = ANALYSES[analysis], SUBJECTS[subject]
    within = {name: getattr(subject, name) + analysis.within for name in ("layer", "last")}
    return analysis, subject._replace(**within)


def outcome(analysis, subject, model, x):
    """The numbers, and what was said about them."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", th.TorchhooksWarning)
        found = analysis.run(subject, model, x, 8)
    ours = (each.message for each in caught if each.category is th.TorchhooksWarning)
    return found, sorted(warning.kind for warning in ours)
