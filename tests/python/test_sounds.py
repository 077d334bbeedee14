import numpy as np
import pytest
import soundfile
import soxr
import torch
import transformers as hf
from torch import nn

import torchhooks as th
from tiny import tiny
from toys import same

CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def chirp(seconds, rate):
    time = np.arange(int(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 300 * time % 900) * time)).astype(np.float32)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sounds")
    stereo = np.stack([chirp(0.7, 44100), chirp(0.7, 44100)[::-1]], 1)
    sounds = {"a.wav": (chirp(1.03, 16000), 16000), "b.flac": (stereo, 44100)}
    sounds |= {"c.ogg": (chirp(0.5, 8000), 8000), "d é.mp3": (chirp(1.5, 22050), 22050)}
    for name, (samples, rate) in sounds.items():
        soundfile.write(folder / name, samples, rate)
    (folder / "notes.txt").write_text("no sound")
    return [folder / name for name in sounds]


def at_16k(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, 16000) if rate != 16000 else samples[:, 0]


def library_inputs(model, samples, **options):
    extractor = hf.AutoFeatureExtractor.from_pretrained(model.name_or_path)
    return extractor(samples, sampling_rate=16000, return_tensors="pt", **options)


def test_whisper_keeps_the_frames_of_the_sound_alone(whisper, files):
    encoder, frames, first = whisper.model.encoder, [], []
    for path in files:
        given = library_inputs(whisper, at_16k(path), return_attention_mask=True)
        count = int(given.attention_mask.sum())
        with torch.no_grad():
            frames.append(encoder(given.input_features)[0][0, : (count - 1) // 2 + 1])
            first.append(encoder.conv1(given.input_features)[0, :, :count].mean(1))
    layers = ["model.encoder.conv1", "model.encoder"]
    pooled = th.extract_activations(whisper, files[0].parent, layers, "token_mean", batch_size=3)
    assert pooled.row_names == [path.name for path in files]
    same(pooled[layers[0]], torch.stack(first), **CLOSE)
    same(pooled[layers[1]], torch.stack([own.mean(0) for own in frames]), **CLOSE)

    found = th.extract_activations(whisper, files[:2], layers)
    assert sorted(th.axes(found).values()) == [
        ("row", "channel", "token"),
        ("row", "token", "feature"),
    ]
    for row, own in zip(found[layers[1]], frames, strict=False):
        same(row[: len(own)], own, **CLOSE)
        assert row[len(own) :].isnan().all()
    by_function = th.extract_activations(whisper, files[:1], layers[1], lambda t: t.std(1))
    same(by_function[layers[1]][0], frames[0].std(0), **CLOSE)
    assert th.model_input(whisper, files[:1])["decoder_input_ids"].tolist() == [[50258]]


def test_a_transcript_goes_to_the_decoder(brief_whisper, files):
    model, texts = brief_whisper, ["Hello there.", "No"]
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    found = th.extract_activations(model, [th.as_sounds(files[:2]), th.as_texts(texts)], "proj_out")
    for row, path, text in zip(found["proj_out"], files, texts, strict=False):
        labels = tokenizer(text, return_tensors="pt").input_ids[:, 1:]
        with torch.no_grad():
            expected = model(**library_inputs(model, at_16k(path)), labels=labels).logits[0]
        same(row[: len(expected)], expected, **CLOSE)
        assert row[len(expected) :].isnan().all()


def test_a_long_sound_is_cut_with_one_warning(whisper, files, tmp_path):
    soundfile.write(tmp_path / "long.wav", chirp(33, 8000), 8000)
    with pytest.warns(th.TorchhooksWarning, match="1 of 2 sounds.* 30 seconds") as caught:
        given = th.model_input(whisper, [tmp_path / "long.wav", files[0]])
    expected = library_inputs(whisper, at_16k(tmp_path / "long.wav")).input_features[0]
    same(given["input_features"][0], expected, **CLOSE)
    assert len(caught) == 1 and given["attention_mask"][0].all()


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    """Its first layer normalises over time, so any padding would change every frame."""
    folder = tmp_path_factory.mktemp("wav2vec2")
    tiny("wav2vec2", "AutoModelForCTC", conv_dim=[8] * 7).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return th.load_model(folder)


def test_wav2vec2_gives_each_sound_its_own_frames(wav2vec2, files):
    with torch.no_grad():
        alone = [wav2vec2(**library_inputs(wav2vec2, at_16k(path))).logits[0] for path in files]
    padded = nn.utils.rnn.pad_sequence(alone * 3, batch_first=True, padding_value=torch.nan)
    found = th.extract_activations(wav2vec2, files * 3, ["wav2vec2.feature_extractor", "lm_head"])
    same(found["lm_head"], padded, equal_nan=True, **CLOSE)
    assert sorted(th.axes(found).values()) == [
        ("row", "channel", "token"),
        ("row", "token", "feature"),
    ]
    same(th.run_model(wav2vec2, files).logits, padded[:4], equal_nan=True, **CLOSE)
    pooled = th.extract_activations(wav2vec2, files, "lm_head", "token_mean")["lm_head"]
    same(pooled, torch.stack([own.mean(0) for own in alone]), **CLOSE)
    with th.hook_ablate(wav2vec2, "lm_head", positions=-1):
        edited = th.run_model(wav2vec2, files).logits
    assert all(not edited[row, len(own) - 1].any() for row, own in enumerate(alone))


def test_vectors_equal_their_files(wav2vec2, files):
    stereo, rate = soundfile.read(files[1])
    expected = th.model_input(wav2vec2, files[1])["input_values"]
    whole = soundfile.read(files[1], dtype="int16")[0]
    for x in ([stereo], [stereo.T], stereo.mean(1), [whole], {"b": stereo}):
        same(th.model_input(wav2vec2, th.as_sounds(x, rate))["input_values"], expected, **CLOSE)


def test_a_home_made_model_gets_the_shape_that_it_takes(files):
    samples, x = torch.tensor(at_16k(files[2])), th.as_sounds(files[2], rate=16000)
    same(th.run_model(nn.Identity(), x), samples[None])
    convolution = nn.Conv1d(1, 2, 5)
    same(th.run_model(convolution, x), convolution(samples[None, None]))


def test_bad_sounds_are_named(wav2vec2, files, tmp_path):
    (tmp_path / "cut.wav").write_bytes(files[0].read_bytes()[:20])
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 8000)
    for make, message in (
        (lambda: tmp_path / "cut.wav", r"cut\.wav.*as a sound"),
        (lambda: tmp_path / "empty.wav", r"empty\.wav.* is empty"),
        (lambda: "gone.wav", "sound files do not exist"),
        (lambda: th.as_sounds([np.zeros(9)]), "need their `rate`"),
        (lambda: th.as_sounds([np.array([0.0, 9000])], 8000), "32768"),
        (lambda: th.as_sounds(np.zeros((2, 900)), 8000), "several sounds or the channels"),
        (lambda: th.as_sounds(files, 8000), "Leave out `rate`"),
        (lambda: th.as_images(np.zeros((4, 4))), "takes no pictures"),
    ):
        with pytest.raises(th.TorchhooksError, match=message):
            th.run_model(wav2vec2, make())
    with pytest.raises(th.ArgumentError, match="which rate"):
        th.run_model(nn.Identity(), th.as_sounds(files))
