import struct
import zlib

import numpy as np
import pytest
import tifffile
import timm
import torch
import torchvision
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import transforms

import torchhooks as th
from tiny import ids_of, tiny, tokenizer_folder
from toys import same

IMAGENET = {"mean": (0.485, 0.456, 0.406), "sd": (0.229, 0.224, 0.225)}
GREY = np.random.default_rng(0).integers(1, 255, (6, 10), dtype=np.uint8)
MIRRORED = [GREY[:, ::-1], GREY[::-1, ::-1], GREY[::-1]]
SIDEWAYS = [GREY.T, np.rot90(GREY), GREY[::-1, ::-1].T, np.rot90(GREY, -1)]


def given_to(model, x):
    return next(iter(th.model_input(model, x).values()))


def levels(x):
    """What a model that says nothing gets, in 8 bits."""
    return (given_to(nn.Identity(), th.as_images(x))[0] * 255).round().permute(1, 2, 0).numpy()


def assert_shows(x, grey):
    np.testing.assert_array_equal(levels(x), np.dstack([grey] * 3))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("deep", [False, True])
@pytest.mark.parametrize(("orientation", "stored"), list(enumerate(MIRRORED + SIDEWAYS, 2)))
def test_grey_pictures_are_turned_upright(tmp_path, orientation, stored, deep, compression):
    values, exif = stored.astype(np.uint16) * 257 if deep else stored, Image.Exif()
    tag = (274, "H", 1, orientation, False)
    tifffile.imwrite(tmp_path / "a.tif", values, compression=compression, extratags=[tag])
    assert_shows(tmp_path / "a.tif", GREY)
    exif[274] = orientation
    Image.fromarray(values).save(tmp_path / "a.png", exif=exif)
    assert_shows(tmp_path / "a.png", GREY)


def twelve_bit_tiff(values):
    bits = np.unpackbits(values.astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    data, (height, width) = np.packbits(bits).tobytes(), values.shape
    tags = {256: width, 257: height, 258: 12, 259: 1, 262: 1, 273: 8, 278: height, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def test_deep_tiffs_are_read_as_a_viewer_shows_them_or_refused(tmp_path):
    file = tmp_path / "deep.tif"
    file.write_bytes(twelve_bit_tiff(np.rint(GREY / 255 * 4095)))
    assert_shows(file, GREY)
    for values in (GREY, GREY.astype(np.uint16) * 257, GREY / np.float32(255)):
        tifffile.imwrite(file, values, photometric="miniswhite")
        assert_shows(file, 255 - GREY)
    for kind, named in ((np.uint32, "32-bit"), (np.int32, "32-bit"), (np.int16, "signed 16-bit")):
        tifffile.imwrite(file, GREY.astype(kind))
        with pytest.raises(th.InputError, match=rf"deep\.tif.*{named}"):
            levels(file)
    tifffile.imwrite(file, GREY.astype(np.float32))
    with pytest.raises(th.InputError, match="outside 0 to 1"):
        levels(file)


def deep_png(values, transparent):
    def chunk(kind, data):
        return struct.pack(f">I{len(data) + 4}sI", len(data), kind + data, zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2 * (values.ndim == 3), 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    clear = np.array(transparent, ">u2").tobytes()
    chunks = {b"IHDR": header, b"tRNS": clear, b"IDAT": zlib.compress(rows), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunk(*each) for each in chunks.items())


@pytest.mark.parametrize("channels", [1, 3])
def test_the_transparent_value_of_a_deep_png_is_white(tmp_path, channels):
    grey = np.array([[0, 2570, 2571, 10, 65535]])
    values = np.dstack([grey] * 3) if channels == 3 else grey
    (tmp_path / "a.png").write_bytes(deep_png(values, [2570] * channels))
    assert_shows(tmp_path / "a.png", [[0, 255, 10, 0, 255]])


def test_a_mistyped_exif_tag_does_no_harm(tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHI4s", 282, 2, 4, b"abc")
    exif = b"Exif\0\0" + struct.pack("<2sHIH", b"II", 42, 8, 2) + entries + bytes(4)
    Image.fromarray(np.rot90(GREY)).save(tmp_path / "a.png", exif=exif)
    assert_shows(tmp_path / "a.png", GREY)


def test_pixels_in_any_usual_form_equal_their_file(resnet, photos):
    pixels = np.asarray(Image.open(photos[0]))
    expected = given_to(resnet, photos[0])
    opaque = np.dstack([pixels / 255, np.ones(pixels.shape[:2])])
    forms = (
        pixels,
        pixels / 255,
        pixels.astype(float),
        pixels[None],
        [opaque],
        torch.tensor(pixels),
    )
    for form in (*forms, Image.open(photos[0])):
        same(given_to(resnet, th.as_images(form)), expected)
    assert_shows(GREY / 255, GREY)
    assert given_to(nn.Conv2d(1, 1, 1), th.as_images(np.stack([GREY] * 7))).shape == (7, 1, 6, 10)
    assert given_to(nn.Linear(60, 1), th.as_images(pixels, size=(6, 10))).shape == (1, 1, 6, 10)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (np.zeros((2, 3, 8, 8)), "channels come first"),
        (np.zeros((3, 8, 8)), "three grey pictures"),
        (np.linspace(-1, 1, 16).reshape(4, 4), "from -1 to 1"),
        (np.full((4, 4), 1.02), "from 0 to 1, or whole"),
        (np.full((4, 4), np.nan), "nan"),
        ([], "no rows"),
    ],
)
def test_unclear_pixels_are_refused(pixels, message):
    with pytest.raises(th.InputError, match=message):
        th.as_images(pixels)


@pytest.mark.parametrize("bad", [{"size": 0}, {"size": (1, 2, 3)}, {"crop": 2}, {"mean": 124}])
def test_bad_settings_are_named(bad):
    with pytest.raises(th.ArgumentError, match=next(iter(bad))):
        th.as_images(GREY, **bad)


def test_a_folder_is_read_in_a_stable_order_and_names_its_rows(resnet, tmp_path):
    names = ["B.png", "a/10.PNG", "a/9.jpg", "a/é.tiff", "a b/1.png", "c.bmp"]
    for number, name in enumerate([*reversed(names), ".hidden/x.png", "a/._9.jpg"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(GREY // (number + 1)).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("no picture")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    one_by_one = torch.cat([th.run_model(resnet, tmp_path / name) for name in names])
    for x in (tmp_path, th.as_images(str(tmp_path))):
        found = th.extract_activations(resnet, x, "fc")
        assert found.row_names == names
        same(found["fc"], one_by_one, atol=1e-4, rtol=1e-4)
    files = [str(tmp_path / "c.bmp"), str(tmp_path / "a b")]
    assert th.as_images(files).names == [files[0], f"{files[1]}/1.png"]
    assert th.extract_activations(resnet, files[:1], "fc").row_names is None
    (tmp_path / "empty").mkdir()
    with pytest.raises(th.InputError, match="holds no image files"):
        th.as_images(tmp_path / "empty")


def test_a_torchvision_model_gets_its_weights_own_preprocessing(photos):
    model = torchvision.models.resnet18().eval()
    preset = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.transforms()
    expected = torch.stack([preset(Image.open(path)) for path in photos])
    x = th.as_images(photos, size=224, crop=0.875, **IMAGENET)
    same(given_to(model, x), expected)
    same(th.run_model(model, x), model(expected), atol=1e-4, rtol=1e-4)
    assert th.grad_cam(model, x, "layer4").image.max() == 1
    with pytest.raises(th.InputError, match="as_images"):
        th.run_model(model, photos)
    with pytest.warns(th.TorchhooksWarning, match="how to normalise"):
        th.run_model(model, th.as_images(photos, size=32))


@given(st.integers(4, 60), st.integers(4, 60), st.integers(2, 40), st.sampled_from([1, 0.875, 0.5]))
def test_cropping_equals_torchvision(width, height, size, share):
    image = Image.fromarray(GREY).convert("RGB").resize((width, height))
    steps = transforms.Resize(int(size / share)), transforms.CenterCrop(size), transforms.ToTensor()
    found = given_to(nn.Identity(), th.as_images(image, size, share))
    same(found[0], transforms.Compose(steps)(image))


@pytest.fixture(scope="module")
def dinov2():
    return th.load_model("facebook/dinov2-small")


def test_settings_replace_only_what_they_name(resnet, dinov2, photos):
    cat, bicubic = Image.open(photos[0]), Image.Resampling.BICUBIC
    normalise = transforms.Normalize(*IMAGENET.values())
    whole = transforms.ToTensor()(cat.resize((224, 224), bicubic))
    for model in (resnet, dinov2):
        own = given_to(model, photos[0])
        same(given_to(model, th.as_images(photos[0], crop=True)), own)
        same(given_to(model, th.as_images(photos[0], crop=False))[0], normalise(whole))
        same(normalise(given_to(model, th.as_images(photos[0], mean=0, sd=1))), own)
    config = timm.data.resolve_model_data_config(resnet) | {"input_size": (3, 96, 96)}
    same(given_to(resnet, th.as_images(cat, 96))[0], timm.data.create_transform(**config)(cat))
    smaller = transforms.CenterCrop(112)(transforms.Resize(128, bicubic)(cat))
    same(given_to(dinov2, th.as_images(cat, 112))[0], normalise(transforms.ToTensor()(smaller)))


def test_the_crop_is_measured_and_told(resnet, dinov2, photos):
    for model, kept in ((resnet, 224 / 235), (dinov2, 0.875)):
        shown = th.model_input(model, photos[0])
        margins = np.array([1 - kept * 300 / 451, 1 - kept]) / 2
        np.testing.assert_allclose(shown.previews[0]["box"], [*margins, *1 - margins], atol=0.004)
        assert "from 300x451 to 224x224" in repr(shown) and "0.485, 0.456, 0.406" in repr(shown)
    assert "Keep all" in repr(th.model_input(resnet, th.as_images(photos[0], crop=False)))


def test_a_vision_transformer_takes_another_size(tmp_path):
    tiny("vit").save_pretrained(tmp_path), hf.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    found = th.extract_activations(th.load_model(tmp_path), th.as_images(GREY, 64), "layernorm")
    assert found["layernorm"].shape == (1, 17, 32)


def test_pictures_of_unequal_size_get_their_own_values(photos):
    model = nn.Sequential(nn.Conv2d(3, 2, 3, 9), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    paths, y = photos * 3, [0, 1] * 6
    pictures = [transforms.ToTensor()(Image.open(path))[None] for path in paths]
    expected, x = torch.cat([model(picture) for picture in pictures]), th.as_images(paths)
    same(th.extract_activations(model, x, "0", "spatial_mean", batch_size=5)["0"], expected)
    with th.hook_outputs(model, layers="0") as hooks:
        same(th.run_model(model, x), expected)
        assert hooks.stored["0"][0].isnan().any()
    with th.hook_patch(model, "0", th.extract_activations(model, x, "0")):
        same(th.run_model(model, x, 5), expected)
    with pytest.warns(th.TorchhooksWarning, match="like the first"):
        assert th.count_macs(model, th.as_images(photos)) == th.count_macs(model, pictures[0])
    loss = th.run_batches(th.Runner(model, "cross_entropy"), x, y)[0]["loss"]
    assert loss == pytest.approx(nn.functional.cross_entropy(expected, torch.tensor(y)).item())
    alone = th.per_sample_norms(model, pictures[1], y[1:2], "cross_entropy")
    same(th.per_sample_norms(model, x, y, "cross_entropy")[1], alone[0])
    same(given_to(model, x)[0, :, :300, :451], pictures[0][0])


def test_a_detector_gives_a_result_for_each_picture():
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None,
        min_size=64,
        max_size=128,
        num_classes=3,
        box_score_thresh=0,
        rpn_post_nms_top_n_test=8,
    ).eval()
    pixels = [torch.randint(256, (*size, 3)) for size in ((64, 64), (48, 80), (64, 64))]
    pictures = [picture.permute(2, 0, 1) / 255 for picture in pixels]
    with torch.no_grad():
        alone = [model([picture])[0] for picture in pictures]
        maps = [model.backbone.body["0"](model.transform([p])[0].tensors) for p in pictures]
    for x in (pictures, [pictures], {"images": pictures}, th.as_images(pixels)):
        for batch_size in (None, 1):
            found = th.run_model(model, x, batch_size)
            torch.testing.assert_close(found, alone, atol=1e-3, rtol=1e-3)
        found = th.extract_activations(model, x, "backbone.body.0", "spatial_mean")
        same(found["backbone.body.0"], torch.cat([each.mean((2, 3)) for each in maps]))


def test_detr_equals_its_processor_on_each_picture(photos):
    model = th.load_model("facebook/detr-resnet-50")
    processor = hf.AutoImageProcessor.from_pretrained(model.name_or_path)
    small = [Image.open(photos[0]).resize(size) for size in ((400, 20), (10, 300))]
    with torch.no_grad():
        alone = [model(**processor(image, return_tensors="pt")).logits for image in small]
    same(th.run_model(model, th.as_images(small)).logits, torch.cat(alone), atol=1e-4, rtol=1e-4)
    assert given_to(model, th.as_images(photos[0], size=100)).shape == (1, 3, 100, 150)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    tiny("clip").save_pretrained(folder)
    hf.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer_folder().name).save_pretrained(folder)
    return th.load_model(folder)


def test_two_towers_take_a_named_list(clip, photos):
    texts = ["w1", "w2 w3 w4", "w5 w6", "w7"]
    processor = hf.AutoImageProcessor.from_pretrained(clip.name_or_path)
    pixels = processor([Image.open(path) for path in photos], return_tensors="pt").pixel_values
    with torch.no_grad():
        alone = [clip(ids_of(text), pixels) for text in texts]
    scores = torch.cat([output.logits_per_text for output in alone])
    x = {"images": th.as_images(photos), "text": th.as_texts(texts)}
    same(th.run_model(clip, x).logits_per_text, scores, atol=1e-4, rtol=1e-4)
    few = x | {"images": th.as_images(photos[:1])}
    same(th.run_model(clip, few).logits_per_text, scores[:, :1], atol=1e-4, rtol=1e-4)

    found = th.extract_activations(clip, x, ["text_projection", "visual_projection"], batch_size=3)
    unit = {name: nn.functional.normalize(values) for name, values in found.items()}
    same(unit["text_projection"], torch.cat([output.text_embeds for output in alone]))
    same(unit["visual_projection"], alone[0].image_embeds)
    assert found.row_names == photos and th.token_table(found)[1].token == "w1"
    same(
        clip.visual_projection(th.run_model(clip.vision_model, photos)[1]),
        found["visual_projection"],
    )

    with pytest.raises(th.CaptureError, match="compares the rows"):
        th.run_model(clip, x, batch_size=2)
    with pytest.raises(th.InputError, match="same number of rows"):
        th.run_model(clip, few, batch_size=2)


class Twins(nn.Module):
    def forward(self, left, right, age, scale=1):
        return scale * (left.mean((1, 2, 3)) - right.mean((1, 2, 3)) + age)


def test_a_home_made_model_takes_members_by_name_or_place():
    light, dark = (th.as_images(np.full((2, 4, 4, 3), level)) for level in (1.0, 0.2))
    age, expected = np.array([1.0, 2.0]), torch.tensor([3.6, 5.6])
    same(th.run_model(Twins(), {"age": age, "right": dark, "left": light, "scale": 2}, 1), expected)
    same(th.run_model(Twins(), [light, dark, age, 2]), expected)
    with pytest.raises(th.InputError, match="no argument 'lfet'"):
        th.run_model(Twins(), {"lfet": light})
