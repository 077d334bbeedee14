"""Real architectures with random weights, small where their configuration allows."""

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

from toys import Net

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL_TEXT = {**SMALL, "intermediate_size": 48, "vocab_size": 99}


def images(side=64):
    return {"x": torch.randn(2, 3, side, side)}


def tokens(**more):
    mask = torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    return {"input_ids": torch.randint(3, 99, (2, 7)), "attention_mask": mask, **more}


def pairs():
    return tokens(decoder_input_ids=torch.randint(3, 99, (2, 5)))


def from_torchvision(name):
    return lambda: (torchvision.models.get_model(name), images())


def from_timm(name, **options):
    return lambda: (timm.create_model(name, **options), images())


def from_transformers(name, inputs=tokens, **options):
    return lambda: (hf.AutoModel.from_config(hf.AutoConfig.for_model(name, **options)), inputs())


def recurrent(cell):
    def run(m, x):
        return m.head(m.rnn(m.embed(x))[0])

    parts = {"embed": nn.Embedding(99, 6), "head": nn.Linear(16, 2)}
    rnn = cell(6, 8, 2, batch_first=True, bidirectional=True)
    return Net(run, rnn=rnn, **parts), {"x": tokens()["input_ids"]}


ZOO = {
    **{
        name: from_torchvision(name)
        for name in (
            "resnet18",
            "densenet121",
            "mobilenet_v3_small",
            "squeezenet1_1",
            "shufflenet_v2_x0_5",
            "efficientnet_b0",
            "regnet_y_400mf",
        )
    },
    "resnet10t": from_timm("resnet10t"),
    "convnext": from_timm("convnext_atto"),
    "vit": from_timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": from_timm("swin_tiny_patch4_window7_224", img_size=64, embed_dim=24, depths=(2, 2)),
    "mobilevit": from_timm("mobilevit_xxs"),
    "bert": from_transformers("bert", **SMALL_TEXT),
    "roberta": from_transformers("roberta", **SMALL_TEXT),
    "albert": from_transformers("albert", **SMALL_TEXT),
    "gpt2": from_transformers("gpt2", **SMALL, vocab_size=99),
    "llama": from_transformers("llama", **SMALL_TEXT, num_key_value_heads=1),
    "t5": from_transformers("t5", pairs, d_model=32, d_ff=48, num_layers=2, vocab_size=99),
    "bart": from_transformers(
        "bart", pairs, d_model=32, encoder_layers=1, decoder_layers=1, vocab_size=99
    ),
    "dinov2": from_transformers(
        "dinov2", lambda: {"pixel_values": images(56)["x"]}, **SMALL, image_size=56
    ),
    "lstm": lambda: recurrent(nn.LSTM),
    "gru": lambda: recurrent(nn.GRU),
}
