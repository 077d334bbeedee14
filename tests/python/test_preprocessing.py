"""What a model's files say of its input is followed, wherever the files lie."""

import json

import numpy as np
import pytest
import transformers as hf

import torchhooks as th
from tiny import tiny, tokenizer_folder
from toys import same


def sentence_model(folder, **settings):
    tiny("bert").save_pretrained(folder)
    hf.AutoTokenizer.from_pretrained(tokenizer_folder().name).save_pretrained(folder)
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    return folder


def test_a_sentence_model_may_ask_for_lower_case(tmp_path):
    model = th.load_model(sentence_model(tmp_path, do_lower_case=True))
    for x in ("W1 w2", th.as_texts("W1 w2")):
        same(th.model_input(model, x)["input_ids"], th.model_input(model, "w1 w2")["input_ids"])
    assert th.model_input(tiny("bert"), "W1")["input_ids"].tolist() != (
        th.model_input(model, "W1")["input_ids"].tolist()
    )


def test_a_sounds_padded_frame_is_masked(tmp_path):
    model = tiny("wav2vec2-bert", output_hidden_size=32)
    model.save_pretrained(tmp_path)
    (extractor := hf.SeamlessM4TFeatureExtractor()).save_pretrained(tmp_path)
    sounds = [np.random.default_rng(0).uniform(-1, 1, n).astype("f4") for n in (16_160, 16_320)]
    x, layer = th.as_sounds(sounds, 16_000), "encoder.layers.1"
    found = th.extract_activations(th.load_model(tmp_path), x, layer, "token_mean")[layer]
    for row, (sound, padded_frames) in enumerate(zip(sounds, (1, 0), strict=True)):
        inputs = extractor(sound, sampling_rate=16_000, return_tensors="pt")
        real = inputs["attention_mask"][0].bool()
        assert (~real).sum() == padded_frames
        same(found[row], model(**inputs).last_hidden_state[0, real].mean(0))


@pytest.mark.parametrize(
    "processor",
    [
        lambda: hf.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        lambda: hf.EfficientNetImageProcessor(size=32),
        lambda: hf.EfficientNetImageProcessor(size=32, rescale_offset=True, rescale_factor=2 / 255),
    ],
)
def test_the_picture_under_a_class_map_has_its_own_colours(tmp_path, processor):
    tiny("vit", "AutoModelForImageClassification").save_pretrained(tmp_path)
    processor().save_pretrained(tmp_path)
    model, colour = th.load_model(tmp_path), np.array([200, 100, 30])
    x = th.as_images(np.tile(colour, (40, 40, 1)))
    same(th.grad_cam(model, x).image[0, :, 16, 16], colour / 255, atol=0.01, rtol=0)
    assert "channels further" in th.model_input(model, x).steps[-1]
