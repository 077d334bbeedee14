"""The script that R runs so that classes written in R can inherit from fastai's."""

import sys
from inspect import Signature


def mend() -> None:
    """Let fastcore accept a constructor without `self`, which it would fail to take out."""
    meta = vars(sys.modules["fastcore.meta"])
    if (remove_self := meta.get("_rm_self")) is None:
        return

    def without_self(signature: Signature) -> Signature:
        return remove_self(signature) if "self" in signature.parameters else signature

    meta["_rm_self"] = without_self
