"""Builds every text architecture of transformers tiny, bare and with a classifier, and checks that
each row of a padded batch is what plain torch gives for that text alone, at every layer. Of
the bare models it also checks the attention patterns against the library's eager weights.

`make sweep` runs all, and `make sweep ONLY="bert t5"` some.
"""

import collections
import sys
import warnings

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

from alone import TEXTS, check, plain_call
from patterns import verdict
from tiny import tiny, tiny_config

HEADS = {
    "AutoModel": auto.MODEL_MAPPING_NAMES,
    "AutoModelForSequenceClassification": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
TEXT_TASKS = (
    auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
)
MOST_PARAMETERS = 120_000_000


def build(name, head):
    """A model that plain torch can run on token ids alone."""
    with torch.device("meta"):
        empty = getattr(hf, head).from_config(tiny_config(name))
    if empty.main_input_name != "input_ids":
        raise ValueError(f"it takes {empty.main_input_name}")
    if empty.num_parameters() > MOST_PARAMETERS:
        raise ValueError("its configuration does not shrink")
    model = tiny(name, head)
    with torch.no_grad():
        plain_call(model, TEXTS[0])
    return model


def outcome(name, head, calls):
    try:
        model = build(name, head)
    except Exception as error:  # each architecture objects in its own way; this is reported
        return "not built", repr(error)
    try:
        wrong, compared, refused = check(model)
    except Exception as error:  # and so is this, as a failure of ours
        return "failing", repr(error)
    calls.update(compared=compared, refused=refused)
    return ("wrong", ", ".join(wrong)) if wrong else ("right", "")


def pattern_outcome(name):
    try:
        model = build(name, "AutoModel")
    except Exception:  # the other check has reported it
        return None
    try:
        return verdict(model)
    except Exception as error:
        print(f"{name}: {error!r}"[:300])
        return "failing"


def main(names):
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    outcomes, calls, patterns = (collections.Counter() for _ in range(3))
    for name in names or sorted({name for task in TEXT_TASKS for name in task}):
        for head in (head for head, known in HEADS.items() if name in known):
            found, detail = outcome(name, head, calls)
            outcomes[found] += 1
            if found != "right":
                print(f"{name}, {head}: {found}: {detail[:300]}", flush=True)
        if found := pattern_outcome(name):
            patterns[found] += 1
            if found != "right":
                print(f"{name}, patterns: {found}", flush=True)
    print(f"Models: {dict(outcomes)}. Module calls: {dict(calls)}. Patterns: {dict(patterns)}.")
    return int(any(each["wrong"] or each["failing"] for each in (outcomes, patterns)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
