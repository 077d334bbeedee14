"""Tiny transformers written out by hand, with an input of its own for every receiver."""

from functools import cache
from typing import Any, NamedTuple

import torch
import transformers as hf

from tiny import ids_of, tiny

HEADS, SIZE = 4, 8
TEXTS = ["w1 w2 w3", "w4 w5 w6 w7 w8", "w9 w1"]
OTHERS = ["w1 w12 w3", "w14 w5 w16 w7 w8", "w19 w1"]
TARGET = 7


class Layer(NamedTuple):
    qkv: Any  # from the stream to [part, token, head, feature]
    out: Any  # the weights [head and feature, stream]
    bias: Any
    mlp: Any


def rotated(x, share=1.0):
    size = int(SIZE * share)
    angles = torch.arange(len(x))[:, None] * 10_000 ** (-torch.arange(0, size, 2).double() / size)
    turned = torch.complex(*x[..., :size].chunk(2, -1)) * torch.exp(1j * angles)[:, None]
    return torch.cat([turned.real, turned.imag, x[..., size:]], -1)


def by_head(x):
    x = x.view(len(x), -1, SIZE)
    return x.repeat_interleave(HEADS // x.shape[1], 1)


def gpt2(block):
    def qkv(x):
        return map(by_head, block.attn.c_attn(block.ln_1(x)).chunk(3, -1))

    out = block.attn.c_proj
    return Layer(qkv, out.weight, out.bias, lambda x: block.mlp(block.ln_2(x)))


def llama(block):
    own = block.self_attn

    def qkv(x):
        q, k, v = (
            by_head(f(block.input_layernorm(x))) for f in (own.q_proj, own.k_proj, own.v_proj)
        )
        if hasattr(own, "q_norm"):
            q, k = own.q_norm(q), own.k_norm(k)
        return rotated(q), rotated(k), v

    return Layer(
        qkv, own.o_proj.weight.T, 0, lambda x: block.mlp(block.post_attention_layernorm(x))
    )


def neox(block):
    own = block.attention

    def qkv(x):
        q, k, v = own.query_key_value(block.input_layernorm(x)).view(len(x), HEADS, 3, -1).unbind(2)
        return rotated(q, 0.25), rotated(k, 0.25), v

    mlp = torch.nn.Sequential(block.post_attention_layernorm, block.mlp)
    return Layer(qkv, own.dense.weight.T, own.dense.bias, mlp)


def vit(block):
    """Its layers have other names in each version of transformers, but one order."""
    q, k, v, out, up, down = (m for m in block.modules() if isinstance(m, torch.nn.Linear))

    def qkv(x):
        return (by_head(f(block.layernorm_before(x))) for f in (q, k, v))

    def mlp(x):
        return down(torch.nn.functional.gelu(up(block.layernorm_after(x))))

    return Layer(qkv, out.weight.T, out.bias, mlp)


class ByEdges:
    """`x` and `source` are for torchhooks, and `rows` has each row's pair as the model takes it."""

    def __init__(self, name, **options):
        self.name, heads = name, "n_head" if name == "gpt2" else "num_attention_heads"
        options |= {heads: HEADS, "initializer_range": 0.2}
        if name == "vit":
            torch.manual_seed(0)
            sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
            config = hf.ViTConfig(image_size=8, patch_size=4, num_labels=9, **sizes, **options)
            self.model = hf.ViTForImageClassification(config).eval()
            self.x, self.source = torch.randn(2, 3, 3, 8, 8).double()
            self.rows = list(zip(self.x[:, None], self.source[:, None], strict=True))
        else:
            options |= {"head_dim": SIZE} if name in ("llama", "qwen3") else {}
            self.model, self.x, self.source = (
                tiny(name, "AutoModelForCausalLM", **options),
                TEXTS,
                OTHERS,
            )
            self.rows = [tuple(map(ids_of, pair)) for pair in zip(TEXTS, OTHERS, strict=True)]
        for parameter in self.model.double().requires_grad_(False).parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # biases and norms start out trivial
        self.base = base = self.model.base_model
        self.blocks = next(m for m in base.modules() if isinstance(m, torch.nn.ModuleList))
        make = {"gpt2": gpt2, "gpt_neox": neox, "vit": vit}.get(name, llama)
        self.layers = list(map(make, self.blocks))

    def embedded(self, row):
        if self.name == "vit":
            return self.base.embeddings(row)[0]
        tokens = self.base.get_input_embeddings()(row)[0]
        return tokens + self.base.wpe.weight[: len(tokens)] if self.name == "gpt2" else tokens

    def _score(self, stream):
        if self.name == "vit":
            return self.model.classifier(self.base.layernorm(stream))[0, TARGET]
        name = {"gpt2": "ln_f", "gpt_neox": "final_layer_norm"}.get(self.name, "norm")
        return self.model.get_output_embeddings()(getattr(self.base, name)(stream))[-1, TARGET]

    def run(self, start, carried=lambda sender, receiver, value: value):
        """Return the score and each sender's output. `carried` decides what each edge carries."""
        sent, biases = {"input": start}, 0

        def read(receiver, senders, constant):
            return constant + sum(carried(sender, receiver, sent[sender]) for sender in senders)

        for number, layer in enumerate(self.layers):
            before = list(sent), biases
            for head in range(HEADS):
                node = f"L{number}H{head}"
                q, k, v = (
                    list(layer.qkv(read(f"{node}.{part}", *before)))[place][:, head]
                    for place, part in enumerate("qkv")
                )
                hidden = torch.full((len(q),) * 2, 0 if self.name == "vit" else -torch.inf).triu(1)
                mixed = (q @ k.T / SIZE**0.5 + hidden).softmax(1) @ v
                sent[node] = mixed @ layer.out[head * SIZE :][:SIZE]
            biases = biases + layer.bias
            reads = before if self.name == "gpt_neox" else (list(sent), biases)
            sent[f"L{number}MLP"] = layer.mlp(read(f"L{number}MLP", *reads))
        return self._score(read("output", sent, biases)), sent

    def each_row(self):
        """Yield what the senders give on each row of `x`, and on its source."""
        for pair in self.rows:
            yield [self.run(self.embedded(row))[1] for row in pair]


@cache
def by_edges(name):
    name, _, attention = name.partition(" ")
    return ByEdges(name, **{"attn_implementation": attention} if attention else {})
