import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import torchhooks as th
from toys import same

SENTENCES = [
    "Short.",
    "",
    "A much longer sentence, which runs on and on so that the others need plenty of padding.",
    "Café au lait, naïve façade.",
    *(f"Sentence number {i} is {'very ' * i}plain." for i in range(7)),
]


def features(model, paths, **options):
    return th.extract_activations(model, paths, "layer2", "spatial_mean", **options)["layer2"]


def test_photos_equal_a_one_at_a_time_reference(resnet, photos):
    import timm

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(resnet))
    stem = torch.nn.Sequential(*list(resnet.children())[:6])
    expected = [stem(transform(Image.open(path))[None]).mean((2, 3)) for path in photos]
    same(features(resnet, photos * 2, batch_size=3), torch.cat(expected * 2), atol=1e-5, rtol=1e-4)


def test_images_as_people_have_them(resnet, photos, tmp_path, monkeypatch):
    colour = Image.open(photos[0]).resize((60, 40))
    grey, palette = colour.convert("L"), colour.quantize(16)
    exif = Image.Exif()
    exif[0x0112] = 6
    clear = colour.convert("RGBA")
    clear.putalpha(0)
    variants = {
        "grey.png": (grey, grey, {}),
        "palette.GIF": (palette, palette, {}),
        "opaque é.PNG": (colour.convert("RGBA"), colour, {}),
        "clear.png": (clear, Image.new("RGB", colour.size, "white"), {}),
        "print.tiff": (colour.convert("CMYK"), colour, {}),
        "deep.png": (Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey, {}),
        "turned.png": (colour.rotate(90, expand=True), colour, {"exif": exif}),
    }
    for name, (image, clean, options) in variants.items():
        image.save(tmp_path / name, **options)
        clean.convert("RGB").save(tmp_path / f"{name}.bmp")
    for home in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(home, str(tmp_path))
    expected = features(resnet, [tmp_path / f"{name}.bmp" for name in variants])
    same(features(resnet, [f"~/{name}" for name in variants]), expected)


def test_missing_and_unreadable_files_are_named(resnet, photos, tmp_path):
    with th.Recorder(resnet, "conv1") as recorder:
        with pytest.raises(th.TorchhooksError, match=r"2 of 6.*gone.jpg.*lost.jpg"):
            features(resnet, [*photos, "gone.jpg", "lost.jpg"], batch_size=1)
        assert recorder.samples == {"conv1": 0}
    (tmp_path / "cut.png").write_bytes(open(photos[0], "rb").read(999))  # noqa: SIM115
    with pytest.raises(th.TorchhooksError, match=r"cut\.png"):
        features(resnet, [photos[0], tmp_path / "cut.png"])


@pytest.fixture(scope="module")
def alone(minilm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(minilm.name_or_path)
    with torch.no_grad():
        return [minilm(**tokenizer(text, return_tensors="pt"))[0][0] for text in SENTENCES]


@pytest.mark.parametrize(
    ("pool", "reduce"),
    [
        ("token_mean", lambda tokens: tokens.mean(0)),
        ("token_max", lambda tokens: tokens.amax(0)),
        ("first_token", lambda tokens: tokens[0]),
        ("last_token", lambda tokens: tokens[-1]),
        (lambda batch: batch.std(1), lambda tokens: tokens.std(0)),
    ],
)
def test_sentences_equal_a_one_at_a_time_reference(minilm, alone, pool, reduce):
    found = th.extract_activations(minilm, SENTENCES, "encoder", pool, batch_size=4)
    same(found["encoder"], torch.stack([reduce(tokens) for tokens in alone]), atol=1e-4, rtol=1e-4)


def test_unpooled_sentences_are_padded_with_nan(minilm, alone):
    expected = torch.nn.utils.rnn.pad_sequence(alone, batch_first=True, padding_value=torch.nan)
    found = th.extract_activations(minilm, SENTENCES, "encoder")
    with th.Recorder(minilm, "encoder") as recorder:
        th.run_model(minilm, SENTENCES[:2]), th.run_model(minilm, SENTENCES[2:])
    for values in (found, recorder.data):
        same(values["encoder"], expected, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert found.tokens[0] == ["[CLS]", "short", ".", "[SEP]"]


def test_over_long_sentences_give_one_warning(minilm):
    with pytest.warns(th.TorchhooksWarning, match="2 of 3 sentences.*made for 256") as caught:
        found = th.extract_activations(minilm, ["a " * 600, "a " * 510, "a " * 511], "embeddings")
    assert len(caught) == 1
    same(found["embeddings"][0], found["embeddings"][1])


def test_no_pad_token_and_left_padding(gpt2, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.name_or_path, padding_side="left")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    model, texts = th.load_model(tmp_path), [text for text in SENTENCES if text]
    expected = torch.cat([model(**tokenizer(t, return_tensors="pt"))[0][:, -1] for t in texts])
    found = th.extract_activations(model, [*texts, ""], "ln_f", "last_token")["ln_f"]
    same(found[:-1], expected, atol=1e-5, rtol=1e-4)
    assert found[-1].isfinite().all()

    tokenizer.pad_token = tokenizer.eos_token
    own = tokenizer(texts[:2], padding=True, return_tensors="pt")
    first = th.extract_activations(model, own, "wte", "first_token")["wte"]
    same(first[0], model.wte.weight[tokenizer(texts[0])["input_ids"][0]])


def test_pools_that_would_include_padding_say_so(minilm, alone):
    with th.Recorder(minilm, "encoder", pool=lambda batch: batch.nanmean(1)) as recorder:
        th.run_model(minilm, SENTENCES[:3])
    same(recorder.data["encoder"][0], alone[0].mean(0), atol=1e-4, rtol=1e-4)
    with pytest.warns(th.TorchhooksWarning, match="looks like the tokens"):
        th.extract_activations(minilm, SENTENCES[:1], "encoder", "spatial_mean")
