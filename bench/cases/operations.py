"""Capturing operations of ResNet-18."""

from functools import partial
from typing import Any

import torch
import torchvision

import torchhooks as th
from measure import compare, compare_apart

torch.set_grad_enabled(False)
model, x = torchvision.models.resnet18().eval(), torch.randn(16, 3, 224, 224)
SUMS = "layer*.*:add"


def passes(layers: Any = None) -> Any:
    hooks = layers and th.hook_outputs(model, layers=layers)
    return lambda: (model(x), hooks)


def captured(layers: Any) -> Any:
    with th.hook_outputs(model, layers=layers) as hooks:
        model(x)
    return th.activations(hooks)


if __name__ == "__main__":
    block, given = model.layer1[0], model.maxpool(model.bn1(model.conv1(x)).relu())
    expected = block.bn2(block.conv2(block.bn1(block.conv1(given)).relu())) + given
    torch.testing.assert_close(captured(SUMS)["layer1.0:add"], expected)
    compare_apart(
        "Residual sums", {"bare forward pass": passes, "torchhooks": partial(passes, SUMS)}
    )

    def addresses() -> list[str]:
        return [op.layer for op in th.find_ops(model, x[:1])]

    known = addresses()
    torch.testing.assert_close(captured(known)["layer1.0:add"], expected)
    from torchlens import trace  # last, as it patches torch

    jobs = {
        "TorchLens": lambda: trace(model, x),
        "torchhooks": lambda: captured(known),
        "torchhooks, finding them too": lambda: captured(addresses()),
    }
    compare(f"Hook, capture and read all {len(known)} operations", jobs, 9)
