"""Loading a PEFT adapter on its base model.

The result is the base model with the adapter's layers inside it, so that its layers have the names
that they have without the adapter.
"""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from ..utils.errors import ArgumentError, ModelError, listing, shape_text
from ..utils.interrupts import interruptible
from ..utils.packages import require
from .files import ModelFiles, quiet_transformers
from .model_file import no_such_file, read_file
from .own_model import Recipe
from .pretrained import load_transformers
from .weights import State

CONFIG = "adapter_config.json"

_CLASS_BY_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_HEADS = (".classifier.weight", ".score.weight", ".classifier.out_proj.weight")
_SWITCHED_BY_INPUT = ("XLORA", "POLY")
_PREFIX = "base_model.model."


def _weights_file(files: ModelFiles) -> Path:
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        if (path := files.find(name)) is not None:
            return path
    raise no_such_file(Path(files.name, "adapter_model.safetensors"))


def _base(
    files: ModelFiles, config: dict[str, Any], state: State, on_cpu: bool, options: dict[str, Any]
) -> tuple[nn.Module, list[str]]:
    """Return the base model with the head that the adapter was trained for, and absent weights."""
    name = config.get("base_model_name_or_path")
    if not name:
        raise ModelError(
            f"The adapter '{files.name}' does not name its base model. Load that first, and give "
            "it as `architecture`."
        )
    mapped = (config.get("auto_mapping") or {}).get("base_model_class")
    class_name = _CLASS_BY_TASK.get(config.get("task_type") or "", mapped)
    heads = [tensor for key, tensor in state.items() if key.endswith(_HEADS)]
    if heads and not options.keys() & {"num_labels", "id2label"}:
        options = {**options, "num_labels": len(heads[-1]), "ignore_mismatched_sizes": True}
    revision = files.options.get("revision") if files.is_local else None
    base = ModelFiles(name, files.options | {"revision": revision or config.get("revision")})
    try:
        return load_transformers(base, True, on_cpu, options, class_name)
    except (OSError, ValueError) as error:
        raise ModelError(
            f"Could not load '{name}', the base model of the adapter '{files.name}'. If it lies "
            f"elsewhere now, load it from there and give it as `architecture`. ({error})"
        ) from error


def _check_fits(files: ModelFiles, state: State, wanted: State, absent: list[str]) -> None:
    shared = state.keys() & wanted.keys()
    kinds = {
        "Missing from the file": [
            *(key for key in wanted if key not in state),
            *(key for key in absent if _PREFIX + key not in state),
        ],
        "Extra in the file": [key for key in state if key not in wanted],
        "Of another shape": [
            f"{key} ({shape_text(state[key].shape)}, not {shape_text(wanted[key].shape)})"
            for key in sorted(shared)
            if state[key].shape != wanted[key].shape
        ],
    }
    if problems := [f"{kind}: {listing(keys)}." for kind, keys in kinds.items() if keys]:
        raise ModelError(
            f"The adapter '{files.name}' does not fit its base model. {' '.join(problems)}"
        )


@interruptible
def load_adapter(
    files: ModelFiles, recipe: Recipe, on_cpu: bool, options: dict[str, Any]
) -> nn.Module:
    """Load an adapter on the model that it names, or on a copy of the recipe's architecture."""
    folder = files.fetch(CONFIG).parent
    settings = json.loads((folder / CONFIG).read_bytes())
    if settings.get("megatron_config"):
        raise ModelError(f"The adapter '{files.name}' asks for a module of its choice to be run.")
    if settings.get("alora_invocation_tokens") or settings.get("peft_type") in _SWITCHED_BY_INPUT:
        raise ModelError(
            f"The adapter '{files.name}' is switched on by its input, which only peft's own "
            "wrapper does. Load it with peft itself."
        )
    state = read_file(_weights_file(files), recipe.trust, None, is_copied=False)
    with quiet_transformers(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="peft")
        peft = require("peft")
        config = peft.PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ModelError(
                f"The adapter '{files.name}' adds virtual tokens to each text, which would shift "
                "every position. Load it with peft itself, and pass it tensors."
            )
        absent: list[str] = []
        if recipe.architecture is None:
            base, absent = _base(files, settings, state, on_cpu, options)
        elif isinstance(recipe.architecture, nn.Module) and not options:
            base = copy.deepcopy(recipe.architecture)  # as peft rebuilds a model in place
        else:
            raise ArgumentError(
                "For an adapter, `architecture` must be the base model with its weights, and takes "
                "no options. Load that first."
            )
        config.inference_mode = False
        adapted = peft.get_peft_model(base, config)
        wanted = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        # The base model's own embeddings may have been saved too.
        wanted |= {key: value for key, value in adapted.state_dict().items() if key in state}
        _check_fits(files, state, wanted, absent)
        peft.set_peft_model_state_dict(adapted, state)
    model: nn.Module = adapted.get_base_model()
    if any(map(files.find, ("tokenizer_config.json", "preprocessor_config.json"))):
        files.note_on(model)
    return model
