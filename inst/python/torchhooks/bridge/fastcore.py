"""Lets classes that are written in R inherit from fastai's. R runs this file as a script."""

import sys
from inspect import Signature


def mend() -> None:
    """fastcore takes `self` out of a constructor's signature, and fails if that has none."""
    meta = vars(sys.modules["fastcore.meta"])
    if (own := meta.get("_rm_self")) is None:
        return

    def without_self(signature: Signature) -> Signature:
        return own(signature) if "self" in signature.parameters else signature

    meta["_rm_self"] = without_self
