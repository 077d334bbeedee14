"""`layer_info` beside torchinfo."""

from functools import partial

import torchinfo
import torchvision

import torchhooks as th
from measure import compare

for name, macs in (("vit_b_16", 17_563_828_224), ("resnet50", 4_089_184_256)):
    model = torchvision.models.get_model(name)
    assert th.count_macs(model, input_size=(3, 224, 224)) == macs
    compare(
        f"Layer table of {name}",
        {
            "torchinfo": partial(torchinfo.summary, model, (1, 3, 224, 224), verbose=0),
            "torchhooks": partial(th.layer_info, model, input_size=(3, 224, 224)),
        },
    )
