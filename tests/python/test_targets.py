"""Units, boxes and regions as targets."""

import numpy as np
import pytest
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.testing import assert_close

import torchhooks as th
from battery import SUBJECTS, TEXTS
from tiny import ids_of


def test_a_unit_is_its_mean_over_a_map_even_before_a_layer_that_works_in_place():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(True), nn.Conv2d(4, 3, 3), nn.Flatten())
    x, target = torch.randn(3, 2, 6, 6, requires_grad=True), th.target_unit("0", [2, 0, 2])
    expected = model[0](x).mean((2, 3))[range(3), [2, 0, 2]]
    assert_close(th.score_rows(model, x, target), expected)
    found = th.attribution(model, x, target, "gradient")
    assert_close(found, torch.autograd.grad(expected.sum(), x)[0])
    assert found.label[0] == "unit 2 of 0"
    assert th.grad_cam(model, x, target=target).layer == "0"
    with pytest.raises(th.ShapeError, match="has 4 units"):
        th.score_rows(model, x, th.target_unit("0", 4))


def test_a_unit_of_tokens_leaves_out_padding_and_is_swept():
    model, layer = SUBJECTS["causal"].make(), "model.layers.1.mlp"
    target = th.target_unit(layer, 3)
    alone = [th.extract_activations(model, ids_of(t), layer)[layer][0, :, 3] for t in TEXTS]
    assert_close(th.score_rows(model, TEXTS, target), torch.stack([own.mean() for own in alone]))
    last = torch.stack([own[-1] for own in alone])
    assert_close(th.score_rows(model, TEXTS, target, -1), last)
    options = {"ablate": "zero", "positions": -1}
    early, late = th.patch_sweep(model, TEXTS, target, ["*.layers.0.mlp", "*.norm"], **options)
    with th.hook_ablate(model, "model.layers.0.mlp"):
        assert early["score"] == pytest.approx(
            float(th.score_rows(model, TEXTS, target, -1).mean())
        )
    assert late["change"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(th.ArgumentError, match="comes before that"):
        th.edge_attribution(model, TEXTS, TEXTS, target)


@pytest.fixture(scope="module")
def detector():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "image_size": (8, 8), "patch_size": 4}
    labels = dict(enumerate(["cat", "dog", "cup"]))
    config = hf.YolosConfig(**sizes, num_detection_tokens=6, id2label=labels, initializer_range=0.5)
    return hf.YolosForObjectDetection(config).eval()


def test_a_box_stays_the_same_while_the_input_or_the_model_is_altered(detector):
    x = torch.randn(2, 3, 8, 8)
    output = detector(x)
    confidence, classes = output.logits.softmax(2)[..., :3].max(2)
    second = confidence.argsort(1, descending=True)[:, 1]

    def logit(pictures):
        return detector(pictures).logits[[0, 1], second, classes[[0, 1], second]].detach()

    found = th.attribution(detector, x, th.target_box(2), "shapley", by="channel")
    assert_close((found.score, found.baseline_score), (logit(x), logit(0 * x)), atol=1e-4, rtol=0)
    assert_close((found.box[:, :2] + found.box[:, 2:]) / 2, output.pred_boxes[[0, 1], second, :2])
    with th.hook_ablate(detector, "vit.layernorm", range(8), "feature"):
        assert_close(th.score_rows(detector, x, th.target_box(2)), logit(x))


@pytest.mark.filterwarnings("ignore:No box found")
def test_a_detectors_class_is_read_in_the_box_that_found_it(detector):
    x = torch.randn(2, 3, 8, 8)
    logits = detector(x).logits.detach()
    at = logits.softmax(2)[..., 1].argmax(1)
    assert th.class_names(detector) == ["cat", "dog", "cup"]
    assert_close(th.score_rows(detector, x, "dog"), logits[[0, 1], at, 1])
    difference = logits[[0, 1], at, 1] - logits[[0, 1], at, 0]
    assert_close(th.score_rows(detector, x, th.versus("dog", "cat")), difference)
    assert th.grad_cam(detector, x, target="dog").label[0].startswith("dog (box of")


def test_detectors_without_fixed_queries_are_refused_by_name():
    x = torch.rand(1, 3, 32, 32)
    anchors = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None)
    with pytest.raises(th.ModelError, match="SSD proposes its boxes anew"):
        th.score_rows(anchors, x, th.target_box())
    with pytest.raises(th.ModelError, match="Conv2d gives no `logits` and `pred_boxes`"):
        th.score_rows(nn.Conv2d(3, 2, 1), x, th.target_box())


def test_a_region_is_given_at_the_size_of_the_output_the_input_or_the_photo():
    model, photo = nn.Conv2d(3, 2, 2, 2), np.random.default_rng(0).random((8, 16, 3))
    x = th.as_images(photo, size=8, crop=True)  # which keeps its columns 4 to 11
    logits = th.run_model(model, x)
    of_output, of_photo = torch.zeros(4, 4), torch.zeros(8, 16)
    of_output[:2, 1:], of_photo[:4, 6:] = 1, 1
    for mask in (of_output, of_photo[:, 4:12], of_photo):
        found = th.attribution(model, x, th.target_region(mask.bool(), 1), "gradient")
        assert_close(found.score, logits[:, 1, :2, 1:].mean((1, 2)))
        assert_close(found.region[0], of_output)
    with pytest.raises(th.ArgumentError, match="may cover only a part"):
        th.score_rows(nn.Conv2d(3, 2, 3), x, th.target_region(torch.ones(8, 8), 1))
    with pytest.raises(th.ArgumentError, match=r"must be 8x8 as the model's input is, or 8x16"):
        th.score_rows(model, x, th.target_region(torch.ones(5, 5), 1))
