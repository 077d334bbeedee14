"""Where fastai is right, changing the import changes nothing."""

import copy

import pytest
import torch
import torchvision
from fastai.callback import hook as theirs
from fastai.torch_core import TensorImage
from fastai.vision.models import unet
from torch import nn

import torchhooks as th
from toys import in_place_model, same


@pytest.fixture
def model():
    layers = (nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 6, 3, stride=2))
    return nn.Sequential(*layers).eval()


def test_sizes_and_counts(model):
    for name in ("model_sizes", "num_features_model", "has_params", "total_params"):
        assert getattr(th, name)(model) == getattr(theirs, name)(model)
    assert th.dummy_eval(model, (9, 11)).shape == theirs.dummy_eval(model, (9, 11)).shape


@pytest.mark.parametrize("grad", [False, True])
def test_stored_values(model, grad):
    with th.hook_outputs(model, grad=grad) as ours, theirs.hook_outputs(model, grad=grad) as peer:
        model(torch.randn(2, 3, 8, 8)).square().sum().backward()
    torch.testing.assert_close(list(ours.stored), list(peer.stored))
    assert len(ours) == len(peer)


def test_tensor_subclasses_keep_their_type_values_and_gradients():
    model = in_place_model()
    with th.hook_output(model[0]) as value, th.hook_output(model[0], grad=True) as gradient:
        output = model(TensorImage([[3.0]]))
        output.sum().backward()
    assert type(output) is type(value.stored) is TensorImage
    same(value.stored, [[3, -6]])
    same(gradient.stored[0], [[1, 0]])


def test_dynamic_unet_trains_saves_and_reloads(monkeypatch, tmp_path):
    def build():
        torch.manual_seed(1)
        encoder = nn.Sequential(*list(torchvision.models.resnet18().children())[:6])
        built = unet.DynamicUnet(encoder, 2, (32, 32))
        torch.manual_seed(2)  # fastai's sizing draws random numbers, and ours does not
        return built

    peer = build()
    for name in ("hook_outputs", "model_sizes", "dummy_eval"):
        monkeypatch.setattr(unet, name, getattr(th, name))
    ours = build()
    ours.load_state_dict(peer.state_dict())
    x, y = torch.randn(2, 3, 32, 32), torch.randint(2, (2, 32, 32))
    histories = []
    for net in (peer, ours):
        optimizer, losses = torch.optim.SGD(net.train().parameters(), 1e-3), []
        with th.Hooks(net, lambda m, i, o: None, is_forward=False, layers="**"):
            for _ in range(3):
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(net(x), y)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        histories.append(losses)
    assert histories[1] == pytest.approx(histories[0], rel=1e-4)
    assert histories[1][-1] < histories[1][0]

    torch.save(ours.eval(), tmp_path / "unet.pt")
    fresh = torch.randn(1, 3, 32, 32)
    for twin in (torch.load(tmp_path / "unet.pt", weights_only=False), copy.deepcopy(ours)):
        assert twin.sfs[0].stored is None
        torch.testing.assert_close(twin(fresh), ours(fresh))
    assert th.layer_info(ours, fresh)[0].output_shape == (1, 2, 32, 32)
