"""Dictionaries' folders, against the libraries that write and read them."""

import json
from pathlib import Path

import pytest
import sae_lens
import sparsify
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import torchhooks as th
from mock_hub import serving

FIXTURE = Path(__file__).parents[1] / "testthat" / "fixtures" / "dictionary-v1"
X = torch.randn(5, 7, 6, generator=torch.Generator().manual_seed(0))


def with_random_weights(module):
    for parameter in module.parameters():
        parameter.data.normal_()
    return module


def saved_by_saelens(folder, kind="TopK", **settings):
    settings = {"k": 3} | settings if "TopK" in kind else settings
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=6, d_sae=12, **settings)
    theirs = with_random_weights(getattr(sae_lens, f"{kind}SAE")(config))
    theirs.save_model(folder)
    return theirs


def with_settings(folder, replace=False, **settings):
    file = folder / "cfg.json"
    file.write_text(json.dumps(settings if replace else json.loads(file.read_text()) | settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("TopK", {}),
        ("TopK", {"rescale_acts_by_decoder_norm": True}),
        ("JumpReLU", {}),
        ("TopKTraining", {}),
        ("StandardTraining", {}),
    ],
)
def test_saelens_and_we_read_each_others_folders(tmp_path, kind, settings):
    theirs = saved_by_saelens(tmp_path / "theirs", kind, **settings)
    ours, features = th.read_dictionary(tmp_path / "theirs"), theirs.encode(X)
    again = sae_lens.SAE.load_from_disk(th.write_dictionary(ours, tmp_path / "ours"))
    for each in (ours, again, th.read_dictionary(tmp_path / "ours")):
        assert_close(each.encode(X), features, atol=1e-4, rtol=1e-5)
        assert_close(each.decode(features), theirs.decode(features), atol=1e-4, rtol=1e-5)


def test_old_settings_and_a_centred_stream_are_followed(tmp_path):
    theirs, centred = saved_by_saelens(tmp_path), X - X.mean(-1, keepdim=True)
    old = {"d_in": 6, "d_sae": 12, "dtype": "float32", "hook_point": "blocks.1.hook_resid_pre"}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}, "lr": 0.1}
    with pytest.warns(th.TorchhooksWarning, match="does not say whether"):
        ours = th.read_dictionary(with_settings(tmp_path, True, **old))
    assert_close(ours.encode(X), sae_lens.SAE.load_from_disk(tmp_path).encode(X))
    assert_close(th.read_dictionary(tmp_path, center=True).encode(X), theirs.encode(centred))
    with_settings(tmp_path, model_from_pretrained_kwargs={"center_writing_weights": True})
    assert_close(th.read_dictionary(tmp_path).encode(X), theirs.encode(centred))


def test_sparsifys_folders_are_read_from_the_hub(tmp_path, monkeypatch):
    config = sparsify.SparseCoderConfig(num_latents=12, k=3)
    theirs = with_random_weights(sparsify.SparseCoder(6, config))
    theirs.save_to_disk(tmp_path / "repository" / "layers.1")
    with serving({"lab/dictionaries": {"main": tmp_path / "repository"}}) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in ("constants", "file_download"):  # older versions have a copy in the second
            name = f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE"
            monkeypatch.setattr(name, template, raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        ours = th.read_dictionary("lab/dictionaries/layers.1")
    values, chosen, _ = theirs.encode(X[0])
    assert_close(ours.encode(X[0]), torch.zeros(7, 12).scatter(1, chosen, values))
    assert_close(ours.decode(ours.encode(X[0])), theirs(X[0]).sae_out)
    with pytest.raises(th.StoreError, match=r"one layer, such as 'layers\.1'"):
        th.read_dictionary(tmp_path / "repository")
    for name, value in {"activation": "groupmax", "transcode": True, "novelty": 1}.items():
        theirs.save_to_disk(tmp_path)
        with pytest.raises(th.StoreError, match=f"`{name}`"):
            th.read_dictionary(with_settings(tmp_path, **{name: value}))


@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "gated"},
        {"architecture": "transcoder"},
        {"normalize_activations": "layer_norm"},
        {"reshape_activations": "hook_z"},
        {"novelty": 1},
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(tmp_path, settings):
    saved_by_saelens(tmp_path)
    with pytest.raises(th.StoreError, match=f"`{next(iter(settings))}`"):
        th.read_dictionary(with_settings(tmp_path, **settings))


def test_damaged_folders_are_named_and_none_is_overwritten(tmp_path):
    ours = th.read_dictionary(FIXTURE)
    file = th.write_dictionary(ours, tmp_path) / "sae_weights.safetensors"
    with pytest.raises(th.StoreError, match="holds a dictionary"):
        th.write_dictionary(ours, tmp_path)
    save_file({n: w.clone() for n, w in load_file(file).items()} | {"r_mag": torch.ones(3)}, file)
    with pytest.raises(th.StoreError, match="weights `r_mag`"):
        th.read_dictionary(tmp_path)
    file.write_bytes(b"cut")
    with pytest.raises(th.StoreError, match="Cannot read"):
        th.read_dictionary(tmp_path)
    later = {"sae_lens_version": "6.0.0", "torchhooks": {"version": 2}}
    with pytest.raises(th.StoreError, match="update torchhooks"):
        th.read_dictionary(with_settings(th.write_dictionary(ours, tmp_path, True), metadata=later))


def test_a_folder_of_format_version_1_opens():
    found = th.read_dictionary(FIXTURE)
    assert (found.k, found.explained, found.dead, found.layer) == (1, 0.75, 0.25, "hidden")
    assert found.encode(torch.tensor([2.0, -3.0])).tolist() == [0, 0, 0, 3.5]
    assert found.decode(torch.tensor([0, 0, 0, 3.5])).tolist() == [1, -2.5]
