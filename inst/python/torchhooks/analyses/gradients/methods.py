"""The choice, for each parameter, of the fastest way to per-sample gradients that is right."""

import warnings
from itertools import compress

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from ...inputs.batch import Batch
from ...run.losses import Loss
from ...utils.errors import ModelError, TorchhooksError, check_choice, listing, warn
from ...utils.interrupts import checkpoint
from .from_layers import LayerPath
from .rowwise import Parameters, by_vmap, one_row
from .rules import row_norms

_MOST_VMAP_BYTES = 1 << 30
_MIXED = (
    "a row run alone gives another gradient, so the model mixes its rows, or rounding has tipped "
    "a value across a kink such as ReLU's"
)


def _rounding(gradient: Tensor) -> float:
    """Return the relative difference that another order of summation can explain."""
    if gradient.dtype == torch.float64:
        return 1e-9
    return 2e-4 if gradient.is_cpu else 1e-2  # GPUs may round to TF32


class Methods:
    """The ways to per-sample gradients, tried in turn: layers' rules, vmap, and a loop.

    Each fast way is compared with a row run alone, in the first batch that has rows to mix.
    """

    def __init__(
        self, model: nn.Module, wanted: Parameters, loss: Loss, method: str, norms: bool
    ) -> None:
        self.model, self.wanted, self.loss, self.norms = model, wanted, loss, norms
        self.method = check_choice(method, "method", ("auto", "layers", "vmap", "loop"))
        self._layers = LayerPath(model, wanted) if method in ("auto", "layers") else None
        recurrent = any(isinstance(module, nn.RNNBase) for module in model.modules())
        self._vmap = method == "vmap" or (method == "auto" and loss.vectorises and not recurrent)
        self._checked: set[tuple[str, bool]] = set()

    def _differing(self, way: str, results: Parameters, batch: Batch) -> list[str]:
        """Return the parameters whose results for the last row differ from that row run alone."""
        case = way, len(batch.rows) > 1  # one row shows no mixing, so it does not count for more
        if case in self._checked or not results:
            return []
        self._checked.add(case)
        wanted = {name: self.wanted[name] for name in results}
        alone = one_row(self.model, wanted, batch, len(batch.rows) - 1, self.loss)
        sizes = torch.stack([vector_norm(gradient).cpu() for gradient in alone.values()])
        last = [results[name][-1] for name in alone]
        if self.norms:
            errors = (torch.stack([norm.cpu() for norm in last]) - sizes).abs()
        else:
            errors = torch.stack([d.cpu() for d in map(torch.dist, last, alone.values())])
        tolerance = _rounding(next(iter(alone.values())))
        return list(compress(alone, (errors > tolerance * (sizes + sizes.max() / 10)).tolist()))

    def _blame(self, layers: LayerPath, differing: list[str], results: Parameters) -> None:
        """Bar all of these parameters from the fast path, as none of its results can be trusted.

        The reason names a user's rule if only such rules differ.
        """
        ruled = layers.by_users_rules()
        reason = _MIXED
        if ruled.keys() >= set(differing):
            types = listing(dict.fromkeys(ruled[name] for name in differing), quote="")
            reason = f"the rule for {types} disagrees with a row run alone"
            if self.method == "auto":
                warn("rule", f"A slower method was used, as {reason}.")
        layers.reasons.update(dict.fromkeys([*differing, *results], reason))

    def _from_layers(self, layers: LayerPath, batch: Batch) -> Parameters:
        results = layers.run(batch, self.loss, self.norms)
        # A user's rule can be wrong even on one row.
        in_doubt = len(batch.rows) > 1 or bool(layers.by_users_rules())
        if in_doubt and (differing := self._differing("layers", results, batch)):
            self._blame(layers, differing, results)
            results = {}
        if self.method == "layers" and layers.reasons:
            name, reason = next(iter(layers.reasons.items()))
            raise ModelError(f"method 'layers' cannot do '{name}': {reason}. Use 'auto'.", name)
        return results

    def _vectorised(self, wanted: Parameters, batch: Batch) -> Parameters | None:
        """Return the results by vmap, or None if the loop has to take over."""
        size = len(batch.rows) * sum(parameter.nbytes for parameter in wanted.values())
        if not self._vmap or (self.method == "auto" and size > _MOST_VMAP_BYTES):
            return None
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                results = by_vmap(self.model, wanted, batch, self.loss)
            if self.norms:
                results = {name: row_norms(gradients) for name, gradients in results.items()}
            if len(batch.rows) == 1 or not self._differing("vmap", results, batch):
                return results
            failure = _MIXED
        except (
            TorchhooksError,
            RuntimeError,
            ValueError,
            TypeError,
            IndexError,
            AssertionError,
        ) as error:
            if self.method == "vmap" and isinstance(error, TorchhooksError):
                raise
            failure = str(error)  # if the fault is not vmap's, the loop meets it too
        if self.method == "vmap":
            raise ModelError(f"method 'vmap' cannot run this model; use 'auto'. Cause: {failure}")
        self._vmap = False
        return None

    def _looped(self, wanted: Parameters, batch: Batch) -> Parameters:
        rows = len(batch.rows)
        results = {
            name: parameter.new_empty((rows,) if self.norms else (rows, *parameter.shape))
            for name, parameter in wanted.items()
        }
        for row in range(rows):
            checkpoint()
            for name, gradient in one_row(self.model, wanted, batch, row, self.loss).items():
                results[name][row] = gradient.norm() if self.norms else gradient
        return results

    def run(self, batch: Batch) -> Parameters:
        """Return each wanted parameter's gradients as [row, ...], or their norms as [row]."""
        results = {} if self._layers is None else self._from_layers(self._layers, batch)
        if rest := {name: p for name, p in self.wanted.items() if name not in results}:
            results |= self._vectorised(rest, batch) or self._looped(rest, batch)
        return results
