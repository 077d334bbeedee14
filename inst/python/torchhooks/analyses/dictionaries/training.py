"""`TopKTraining`: the steps that fit a TopK autoencoder (Gao et al. 2024).

Only `k` features of a vector fire, so four of a step's five matrix products are sparse. The
gradients are written out by hand to make use of that.
"""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, normalize


def sparse_gradients(
    x: Tensor, weights: list[Tensor], k: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Return the gradients of half the mean squared error, the errors, and each feature's firings.

    The `weights` are the encoder and the decoder, both as [feature, width], and then their biases.
    """
    encoder, decoder, encoder_bias, decoder_bias = weights
    values, chosen = linear(x, encoder, encoder_bias).topk(k, sorted=False)
    with torch.enable_grad():
        values.requires_grad_()
        rebuilt = embedding_bag(chosen, decoder, per_sample_weights=values.relu(), mode="sum")
    errors = rebuilt.detach() + decoder_bias - x
    at_rebuilt = errors / len(x)
    (at_values,) = torch.autograd.grad(rebuilt, values, at_rebuilt)
    values = values.detach().relu()

    # Each feature's gradient is a weighted sum over the vectors that chose it.
    features, order = chosen.flatten().sort(stable=True)
    starts = torch.searchsorted(features, torch.arange(len(encoder), device=x.device))

    def summed(vectors: Tensor, by: Tensor) -> Tensor:
        by = by.flatten()[order]
        return embedding_bag(order // k, vectors, starts, mode="sum", per_sample_weights=by)

    ones = x.new_ones(len(x), 1)
    gradients = [summed(x, at_values), summed(at_rebuilt, values), summed(ones, at_values)[:, 0]]
    return [*gradients, at_rebuilt.sum(0)], errors, summed(ones, (values > 0).to(x.dtype))[:, 0]


class TopKTraining:
    """Adam on the weights of an autoencoder, whose input is centred and has a mean square of 1."""

    def __init__(
        self, sample: Tensor, features: int, k: int, generator: torch.Generator, patience: int
    ) -> None:
        """Start from random directions. A feature is dead after `patience` vectors of silence."""
        self._k, self._generator, self._patience = k, generator, patience
        random = torch.randn(features, sample.shape[1], generator=generator, dtype=sample.dtype)
        decoder = normalize(random).to(sample.device)
        values, chosen = (sample @ decoder.T).topk(k)
        rebuilt = embedding_bag(chosen, decoder, per_sample_weights=values.relu(), mode="sum")
        gain = (rebuilt * sample).sum() / rebuilt.square().sum().clamp(min=1e-12)
        biases = sample.new_zeros(features), sample.new_zeros(sample.shape[1])
        self.weights = [decoder * gain, decoder, *biases]
        fused = sample.device.type in ("cpu", "cuda")
        self._optimizer = torch.optim.Adam(self.weights, betas=(0.9, 0.99), eps=1e-12, fused=fused)
        self._silence = sample.new_zeros(features)

    def step(self, x: Tensor, learning_rate: float, revive: bool) -> None:
        gradients, errors, firings = sparse_gradients(x, self.weights, self._k)
        decoder = self.weights[1]
        # The decoder's directions keep their length, so only the rest of their gradient counts.
        along = torch.einsum("fw,fw->f", gradients[1], decoder)
        gradients[1].addcmul_(decoder, along[:, None], value=-1)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        decoder /= decoder.norm(dim=1, keepdim=True)
        self._silence = (self._silence + len(x)).masked_fill(firings > 0, 0)
        if revive:
            self._revive(errors)

    def _revive(self, errors: Tensor) -> None:
        """Point dead features at what is missing from the vectors that are rebuilt worst."""
        dead = (self._silence > self._patience).nonzero()[: max(len(errors) // 8, 1), 0]
        if not len(dead):
            return
        sizes, worst = errors.norm(dim=1).topk(len(dead))
        dead, worst = dead[sizes > 0], worst[sizes > 0]
        encoder, decoder, encoder_bias, _ = self.weights
        decoder[dead] = normalize(-errors[worst])
        encoder[dead] = decoder[dead] * encoder.norm(dim=1).median()
        encoder_bias[dead] = self._silence[dead] = 0
        for weight in self.weights[:3]:
            state = self._optimizer.state[weight]
            state["exp_avg"][dead], state["exp_avg_sq"][dead] = 0, state["exp_avg_sq"].mean()
