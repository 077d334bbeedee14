"""The worked example of docs/architecture.md runs, and is right."""

import re

import pytest
import torch

import torchhooks as th
from tiny import ids_of, tiny
from toys import HERE, same


def test_the_example_analysis_gives_each_rows_own_gradient():
    page = (HERE.parent.parent / "docs" / "architecture.md").read_text()
    example = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], example)
    model, texts = tiny("gpt2", "AutoModelForCausalLM"), ["w1 w2", "w3 w4 w5 w6"]
    table = example["gradient_norms"](model, texts, "transformer.h.0.mlp", 7)
    with pytest.raises(th.LayerError, match="no value for each row"):
        example["gradient_norms"](model, ["w1", "w2"], "transformer.wpe", 7)

    outputs = []
    model.transformer.h[0].mlp.register_forward_hook(lambda *call: outputs.append(call[2]))
    for line, text in zip(table, texts, strict=True):
        score = model(ids_of(text)).logits[0, -1, 7]
        same(torch.tensor(line.norm), torch.autograd.grad(score, outputs[-1])[0].norm())
