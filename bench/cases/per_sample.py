"""Per-sample gradients and norms of 256 rows, beside Opacus and vmap."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from torch import nn

import torchhooks as th
from measure import compare

y = torch.randint(10, (256,))


def backward(model: Any, x: Any) -> None:
    model.zero_grad()
    F.cross_entropy(model(x), y, reduction="sum").backward()


def by_vmap(model: Any, x: Any) -> Any:
    def loss(parameters: Any, row: Any, label: Any) -> Any:
        return F.cross_entropy(
            torch.func.functional_call(model, parameters, row[None]), label[None]
        )

    parameters = {name: value.detach() for name, value in model.named_parameters()}
    return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, x, y)


def by_opacus(wrapped: Any, x: Any) -> list[Any]:
    backward(wrapped, x)
    return [parameter.grad_sample for parameter in wrapped.parameters()]


def norms(gradients: Any) -> Any:
    return torch.stack([gradient.flatten(1).norm(dim=1) for gradient in gradients], 1)


cnn = nn.Sequential(
    *(nn.Conv2d(1, 16, 8, 2, 3), nn.ReLU(), nn.MaxPool2d(2, 1)),
    *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
    *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
)
images = torch.randn(256, 1, 28, 28)
opacus_cnn = GradSampleModule(copy.deepcopy(cnn), loss_reduction="sum")


def our_gradients() -> Any:
    return th.per_sample_grads(cnn, images, y, "cross_entropy", batch_size=256)


torch.testing.assert_close(our_gradients(), by_vmap(cnn, images), atol=1e-4, rtol=1e-3)
compare(
    "Per-sample gradients of a small CNN",
    {
        "plain backward pass": lambda: backward(cnn, images),
        "torchhooks": our_gradients,
        "Opacus": lambda: by_opacus(opacus_cnn, images),
        "vmap": lambda: by_vmap(cnn, images),
    },
    rounds=61,
)

mlp = nn.Sequential(
    nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
)
rows, opacus_mlp = torch.randn(256, 784), GradSampleModule(copy.deepcopy(mlp), loss_reduction="sum")
ghost = GradSampleModuleFastGradientClipping(copy.deepcopy(mlp), loss_reduction="sum")


def our_norms() -> Any:
    return th.per_sample_norms(mlp, rows, y, "cross_entropy", batch_size=256)


def ghost_norms() -> Any:
    backward(ghost, rows)
    return ghost.get_norm_sample()


torch.testing.assert_close(our_norms(), norms(by_vmap(mlp, rows).values()), atol=1e-4, rtol=1e-3)
torch.testing.assert_close(our_norms().norm(dim=1), ghost_norms(), atol=1e-4, rtol=1e-3)
plain = {"plain backward pass": lambda: backward(mlp, rows)}
compare(
    "Per-sample norms of an MLP",
    {**plain, "torchhooks": our_norms, "Opacus, ghost clipping": ghost_norms},
    101,
)
compare(
    "The same by building the gradients",
    {
        **plain,
        "Opacus": lambda: norms(by_opacus(opacus_mlp, rows)),
        "vmap": lambda: norms(by_vmap(mlp, rows).values()),
    },
    rounds=5,
)
