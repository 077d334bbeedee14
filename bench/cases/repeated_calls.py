"""What a repeated call on three sentences costs, in bare passes. Each first checks its model."""

import torch

import torchhooks as th
from measure import compare

SENTENCES = ["The cat sat on the mat.", "Rome is the capital of", "It rained, so we all stayed in."]
LAYER = "transformer.h.3"

gpt2 = th.load_model("distilbert/distilgpt2")
minilm = th.load_model("sentence-transformers/all-MiniLM-L6-v2")


def bare_pass(model: torch.nn.Module) -> object:
    given = dict(th.model_input(model, SENTENCES))
    return torch.no_grad()(lambda: model(**given))


compare(
    "distilgpt2",
    {
        "bare forward pass": bare_pass(gpt2),
        "`run_model()`": lambda: th.run_model(gpt2, SENTENCES),
        "`extract_activations()`": lambda: th.extract_activations(gpt2, SENTENCES, LAYER),
        "`attention_maps()`": lambda: th.attention_maps(gpt2, SENTENCES),
        "`surprisal()`": lambda: th.surprisal(gpt2, SENTENCES),
        "`logit_lens()`": lambda: th.logit_lens(gpt2, SENTENCES),
        "`logit_attribution()`": lambda: th.logit_attribution(gpt2, SENTENCES, " Italy"),
        "`layer_gradients()`": lambda: th.layer_gradients(gpt2, SENTENCES, LAYER),
        "`attribution()`, gradient times input": lambda: th.attribution(
            gpt2, SENTENCES, method="gradient_x_input"
        ),
        "`patch_sweep()` of one layer": lambda: th.patch_sweep(
            gpt2, SENTENCES, " Italy", LAYER, ablate="zero"
        ),
        "`generate_text()` of two tokens": lambda: th.generate_text(gpt2, SENTENCES, 2),
    },
)
compare(
    "MiniLM",
    {
        "bare forward pass": bare_pass(minilm),
        "`run_model()`": lambda: th.run_model(minilm, SENTENCES),
        "`extract_activations()`": lambda: th.extract_activations(
            minilm, SENTENCES, "encoder", "token_mean"
        ),
    },
    rounds=41,
)
