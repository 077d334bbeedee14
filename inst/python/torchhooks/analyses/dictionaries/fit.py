"""`fit_dictionary`: a TopK sparse autoencoder for one layer."""

import itertools
import math

import torch
from torch import Tensor

from ...representations.given import one_layer
from ...representations.representation import Representation
from ...utils.errors import ArgumentError, InputError, check_count, warn
from ...utils.interrupts import checkpoint
from ...utils.memory import check_fits
from ...utils.transfers import available_device
from ...values.dictionary import Dictionary
from .training import TopKTraining
from .vectors import Vectors

_HELD_OUT, _MOST_HELD_OUT = 0.1, 100_000  # the share of the rows, and a number of vectors
_DECAY = 0.3  # the last share of the steps, in which the learning rate falls and nothing is revived
_REVIVE_EVERY = 20
_MISSED_TURNS = 100  # a feature is dead once an average one would have fired so often


def _split(layer: Representation, axis: int, generator: torch.Generator) -> tuple[Vectors, Vectors]:
    """Return the vectors to fit to, and those held out. The tokens of a text stay together."""
    rows = layer.order[torch.randperm(len(layer), generator=generator)]
    rows = rows[~torch.isin(rows, torch.tensor(list(layer.skipped), dtype=torch.int64))]
    if len(rows) < 2:
        raise InputError(f"A dictionary needs rows to fit to and to hold out, but {layer} has one.")
    per_row = layer.width // layer.shape[axis - 1]
    count = math.ceil(min(_HELD_OUT * len(rows), _MOST_HELD_OUT / per_row))
    return Vectors(layer, axis, rows[count:]), Vectors(layer, axis, rows[:count])


def _moments(vectors: Vectors) -> tuple[int, Tensor, float]:
    """Return the number of vectors, their mean, and the root mean square of what that leaves."""
    count, sums, squares = 0, torch.zeros(vectors.width, dtype=torch.float64, device="cpu"), 0.0
    for batch in map(Tensor.double, vectors.in_order(1024)):
        count, sums, squares = (
            count + len(batch),
            sums + batch.sum(0),
            squares + float(batch.norm()) ** 2,
        )
    mean = sums / max(count, 1)
    variance = squares / max(count, 1) - float(mean.square().sum())
    if not variance > 1e-12 * squares / max(count, 1):
        raise InputError(
            "There is nothing to fit: without padding and each text's first token, the layer has "
            f"{count:,} vectors, and they do not vary."
        )
    return count, mean.float(), math.sqrt(variance / vectors.width)


def _batch_size(vectors: int, features: int) -> int:
    """Aim at 4,000 steps. A step of a large dictionary is costly, so that may get as few as 100."""
    size = min(max(vectors // 4000, features // 12), vectors // 100)
    return min(max(size, 64), 1024)


def _explained(dictionary: Dictionary, vectors: Vectors, mean: Tensor) -> float | None:
    error = total = 0.0
    for batch in vectors.in_order(1024):
        batch = batch.to(mean.device)
        error += float((dictionary.decode(dictionary.encode(batch)) - batch).square().sum())
        total += float((batch - mean).square().sum())
    return 1 - error / total if total else None


def _dead_share(dictionary: Dictionary, *sets: Vectors) -> float:
    fired = torch.zeros_like(dictionary.encoder_bias, dtype=torch.bool)
    for batch in itertools.chain.from_iterable(vectors.in_order(1024) for vectors in sets):
        fired |= dictionary.encode(batch.to(fired.device)).amax(0) > 0
        if fired.all():
            break
    return int((~fired).sum()) / len(fired)


@torch.inference_mode(False)
@torch.no_grad()
def fit_dictionary(
    x: object,
    layer: str,
    features: int,
    k: int = 32,
    epochs: int = 10,
    device: torch.device | str = "cpu",
    batch_size: int | None = None,
    learning_rate: float | None = None,
    dim: int | str | None = None,
    progress: bool = False,
) -> Dictionary:
    """Fit a sparse autoencoder that describes each of a layer's vectors by `k` of its features.

    Each token, patch or pixel of a map is one vector. Padding is left out, and so is each row's
    first token, which in a transformer is unlike all others. A tenth of the rows is held out. A
    store is read part by part, in random order. `set_seed` makes the result repeatable.

    Args:
        x: Activations, hooks, a store's path, a mapping of arrays by name, or one array.
        layer: The address of one layer.
        features: The number of features, usually 4 to 32 times the layer's width.
        k: How many features may fire for one vector.
        epochs: The number of passes over the vectors.
        device: Where to compute, such as "cuda". The result is on the CPU.
        batch_size: The number of vectors in a step. By default from 64 to 1,024, growing with the
            data and with `features`.
        learning_rate: Adam's highest rate, for vectors that are centred and scaled. By default it
            falls with the width and with the number of steps.
        dim: The axis that holds the vectors, by name or number. By default the channels or
            features.
        progress: Whether to show a progress bar.

    Returns:
        The dictionary. Its `explained` is the share of the held-out variance that it rebuilds, and
        `dead` the share of its features that fire for no vector.

    >>> fit_dictionary({"table": x}, "table", features=8, k=2).decoder.shape
    torch.Size([8, 4])
    """
    features, epochs = check_count(features, "features"), check_count(epochs, "epochs")
    if (k := check_count(k, "k")) > features:
        raise ArgumentError(f"`k` is {k}, but there are only {features} `features`.")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise ArgumentError("`learning_rate` must be a positive number.")
    size = None if batch_size is None else check_count(batch_size, "batch_size")
    device, given = available_device(device), one_layer(x, layer)
    axis = given.unit_axis(dim, ("channel", "feature"))
    width = given.shape[axis - 1]
    if device.type == "cpu":  # two matrices, each with its gradient and Adam's two moments
        check_fits(4 * features * (8 * width + (size or 1024)), None, "Lower `features`.")
    generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    fitted, held_out = _split(given, axis, generator)
    count, mean, scale = _moments(fitted)
    if k >= width:
        warn(
            "dictionary",
            f"With `k` = {k}, any directions rebuild vectors of width {width}. Lower it.",
        )

    size = size or _batch_size(count * epochs, features)
    steps = epochs * math.ceil(count / size)
    rate = learning_rate or min(2 / math.sqrt(width * steps), 0.1 / math.sqrt(width))
    mean = mean.to(device)
    epoch_batches = (batch for _ in range(epochs) for batch in fitted.shuffled(size, generator))
    batches = (batch.to(device).sub_(mean).div_(scale) for batch in epoch_batches)
    first = next(batches)
    training = TopKTraining(first, features, k, generator, patience=_MISSED_TURNS * features // k)
    with torch.hub.tqdm(total=steps, unit="step", disable=not progress, leave=False) as bar:
        for step, batch in enumerate(itertools.chain([first], batches), 1):
            checkpoint()
            left = (steps + 1 - step) / (_DECAY * steps)
            revive = left > 1 and step % _REVIVE_EVERY == 0
            training.step(batch, rate * min(step / (0.02 * steps), 1, left), revive)
            bar.update(1)

    encoder, decoder, encoder_bias, decoder_bias = training.weights
    del training
    biases = scale * encoder_bias - encoder @ mean, scale * decoder_bias + mean
    dictionary = Dictionary(encoder.T, decoder, *biases, k, layer=given.name)
    dictionary.explained = _explained(dictionary, held_out, mean)
    if (dictionary.explained or 0) < 0:
        warn(
            "dictionary", "The fit is worse than none. Give more rows, or a lower `learning_rate`."
        )
    dictionary.dead = _dead_share(dictionary, held_out, fitted)
    return dictionary._like(torch.zeros((), dtype=torch.float32, device="cpu"))
