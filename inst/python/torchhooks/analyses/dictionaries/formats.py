"""The settings and weights of SAELens's and sparsify's folders, as a `Dictionary`.

A setting that bears on the features is either folded into the weights or refused by name.
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ...utils.errors import StoreError, listing, warn
from ...values.dictionary import Dictionary

VERSION = 1
Settings = dict[str, Any]

_SAELENS_READ = """architecture d_in d_sae k apply_b_dec_to_input rescale_acts_by_decoder_norm
    normalize_activations reshape_activations metadata sae_lens_version dtype device"""
_SAELENS_OF_TRAINING = """decoder_init_norm l1_coefficient l1_warm_up_steps lp_norm l0_coefficient
    l0_warm_up_steps aux_loss_coefficient use_sparse_activations pre_act_loss_coefficient"""
_SPARSIFY_KNOWN = """d_in k num_latents expansion_factor normalize_decoder multi_topk activation
    skip_connection transcode signed"""
_ON_THE_STREAM = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")


def _unread(what: str) -> StoreError:
    return StoreError(f"This dictionary has {what}, which torchhooks does not implement.")


def _require(settings: Mapping[str, Any], **allowed: Collection[Any]) -> None:
    """Refuse each setting that is there, and has none of its allowed values."""
    for name, values in allowed.items():
        if settings.get(name) not in (None, *values):
            raise _unread(f"the setting `{name}` = {settings[name]!r}")


def _refuse_others(names: Collection[str], known: Collection[str], kind: str) -> None:
    if others := [name for name in names if name not in known]:
        raise _unread(f"the {kind} {listing(others, quote='`')}")


def _from_before_version_6(settings: Settings) -> Settings:
    """Rename the settings of old files. Those list all options of training, which do not matter."""
    activation = settings.get("activation_fn_str") or settings.get("activation_fn") or "relu"
    options = settings.get("activation_fn_kwargs") or {}
    _require({"activation_fn": activation}, activation_fn=("relu", "topk"))
    _require(settings, finetuning_scaling_factor=[False], is_transcoder=[False])
    _refuse_others(options, ["k"], "setting")
    about = settings | (settings.get("metadata") or {})
    about.setdefault("hook_name", settings.get("hook_point"))
    about.setdefault("hook_head_index", settings.get("hook_point_head_index"))
    renamed = {name: settings[name] for name in _SAELENS_READ.split() if name in settings}
    if activation == "topk":
        _require(settings, architecture=("standard", "topk"))
        renamed |= {"architecture": "topk", **options}
    return renamed | {"metadata": about}


def _is_centred(about: Settings, is_old: bool) -> bool:
    """Return whether it was fitted to vectors from which TransformerLens took their own mean."""
    hook, loading = about.get("hook_name") or "", about.get("model_from_pretrained_kwargs")
    if not hook.endswith(_ON_THE_STREAM):
        if not hook.endswith(("mlp.hook_pre", "mlp.hook_post")):
            rewrites = ("fold_ln", "fold_value_biases", "refactor_factored_attn_matrices")
            _require(
                loading or {}, **dict.fromkeys((*rewrites, "center_writing_weights"), (False,))
            )
        return False
    if is_old and loading is None:
        warn(
            "dictionary",
            "This dictionary does not say whether it was fitted to TransformerLens's centred "
            "residual stream, as early ones for GPT-2 were. It is read as not centred; `center` "
            "settles it.",
        )
    return bool((loading or {}).get("center_writing_weights"))


def from_saelens(settings: Settings, weights: dict[str, Tensor], center: bool | None) -> Dictionary:
    version = settings.get("sae_lens_version") or (settings.get("metadata") or {}).get(
        "sae_lens_version"
    )
    is_old = int(str(version or 0).partition(".")[0]) < 6
    settings = _from_before_version_6(settings) if is_old else settings
    about = settings.get("metadata") or {}
    ours = about.get("torchhooks") or {}
    if ours.get("version", VERSION) > VERSION:
        raise StoreError(
            f"This dictionary has format version {ours['version']}; update torchhooks."
        )
    _require(settings, architecture=("standard", "topk", "jumprelu"))
    _require(settings, normalize_activations=("none", False), reshape_activations=["none"])
    _require(about, hook_head_index=[])
    bearing = [name for name in settings if not name.startswith("jumprelu_")]
    _refuse_others(bearing, f"{_SAELENS_READ} {_SAELENS_OF_TRAINING}".split(), "setting")
    kind = settings.get("architecture")
    if "scaling_factor" in weights and (weights["scaling_factor"] == 1).all():
        del weights["scaling_factor"]
    names = ["W_enc", "W_dec", "b_enc", "b_dec", *["threshold"] * (kind == "jumprelu")]
    _refuse_others(weights, names, "weights")
    encoder, decoder, encoder_bias, decoder_bias = (weights[name] for name in names[:4])
    if settings.get("apply_b_dec_to_input", True):
        encoder_bias = _less_product(encoder_bias, decoder_bias, encoder)
    if settings.get("rescale_acts_by_decoder_norm"):
        norms = decoder.norm(dim=1)
        encoder, encoder_bias, decoder = (
            encoder * norms,
            encoder_bias * norms,
            decoder / norms[:, None],
        )
    if _is_centred(about, is_old) if center is None else center:
        encoder = encoder - encoder.mean(0)
    return Dictionary(
        *(encoder, decoder, encoder_bias, decoder_bias),
        k=settings["k"] if kind == "topk" else None,
        threshold=weights["threshold"] if kind == "jumprelu" else None,
        explained=ours.get("explained"),
        dead=ours.get("dead"),
        layer=about.get("hook_name"),
    )


def _less_product(bias: Tensor, shift: Tensor, encoder: Tensor) -> Tensor:
    """Return the encoder's bias with a `shift` of its input folded in."""
    products = [shift.double() @ columns.double() for columns in encoder.split(4096, 1)]
    return (bias.double() - torch.cat(products)).to(bias.dtype)


def from_sparsify(
    settings: Settings, weights: dict[str, Tensor], center: bool | None
) -> Dictionary:
    _require(
        settings, activation=["topk"], transcode=[False], skip_connection=[False], signed=[False]
    )
    _refuse_others(settings, _SPARSIFY_KNOWN.split(), "setting")
    _refuse_others(weights, ("encoder.weight", "encoder.bias", "W_dec", "b_dec"), "weights")
    encoder = weights["encoder.weight"].T
    bias = _less_product(weights["encoder.bias"], weights["b_dec"], encoder)
    encoder = encoder - encoder.mean(0) if center else encoder
    return Dictionary(encoder, weights["W_dec"], bias, weights["b_dec"], settings["k"])


def as_saelens(dictionary: Dictionary) -> tuple[Settings, dict[str, Tensor]]:
    """Return the settings and the weights of a folder that SAELens 6 loads."""
    weights = {"W_enc": dictionary.encoder, "b_enc": dictionary.encoder_bias}
    weights |= {"W_dec": dictionary.decoder, "b_dec": dictionary.decoder_bias}
    ours = {"version": VERSION, "explained": dictionary.explained, "dead": dictionary.dead}
    settings: Settings = {
        "architecture": "standard",
        "d_in": dictionary.width,
        "d_sae": dictionary.features,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {
            "sae_lens_version": "6.0.0",
            "hook_name": dictionary.layer,
            "torchhooks": ours,
        },
    }
    if dictionary.k is not None:
        settings |= {"architecture": "topk", "k": dictionary.k}
    if dictionary.threshold is not None:
        settings["architecture"], weights["threshold"] = "jumprelu", dictionary.threshold
    return settings, {name: w.cpu().float().contiguous().clone() for name, w in weights.items()}
