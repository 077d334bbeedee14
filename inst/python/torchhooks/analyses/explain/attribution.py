"""`attribution`: how much each cell of the input, or each unit of a layer, adds to a score."""

from collections.abc import Sequence
from typing import Any

from ...inputs.choose import source_for
from ...modules.models import as_module
from ...run.loop import Loop
from ...run.score import Score
from ...run.targets import Target
from ...utils.errors import ArgumentError
from ...utils.types import ArrayLike, Input, Model
from ...values.selection import select_layers
from .attributing import SLOPES, WITHOUT_GRADIENTS, Attributing, Settings
from .baselines import Baseline
from .choose_subjects import Chooser, learner_table
from .groups import Grouping


def attribution(
    model: Model,
    x: Input,
    target: Target | None = None,
    method: str = "integrated_gradients",
    layer: str | None = None,
    baseline: Input | None = None,
    steps: int | None = None,
    window: int | Sequence[int] | None = None,
    positions: ArrayLike | None = None,
    stride: int | Sequence[int] | None = None,
    noise: float = 0.15,
    batch_size: int | None = None,
    progress: bool = False,
    max_bytes: float | None = None,
    row_names: list[str] | None = None,
    *,
    by: object = None,
    background: Input | None = None,
    norm: bool = False,
) -> Any:
    """Return what each cell of `x`, or each unit of `layer`, does for each row's target score.

    Args:
        model: A module or a fastai Learner.
        x: The input: arrays, a data frame, a data loader, texts, pictures or sounds.
        target: What is scored: a class or token, by its label or its index from 0, for all rows or
            for each; any `target_*` function or `versus`; or a function from the model's
            output to one number for each row. By default, each row's predicted class.
        method: "integrated_gradients", "gradient", "gradient_x_input", "smoothgrad", "occlusion" or
            "shapley". Shapley values are exact for up to ten groups, and otherwise sampled.
        layer: The address of one layer, whose units are explained instead of the input.
        baseline: What the rows are compared with: a number, a token, or an input with one row or as
            many as `x`. By default, the padding token for texts, the column means for a table,
            silence for sounds, and otherwise zero. "gradient_x_input" has no default, and
            "gradient" and "smoothgrad" use none.
        steps: For integrated gradients, the number of points on the way: by default 32, doubled up
            to 512 for the rows that need it. For SmoothGrad, the number of noisy copies, by default
            32. For sampled Shapley values, the number of orders, by default 64.
        window: For occlusion, the window's side, as one number or one for each axis. By default one
            token, column or unit, or a share of each side of a signal, picture or volume.
        positions: Where a score for each token is read, among each row's real tokens from 0, or
            back from -1. One list serves all rows, and a list of lists has one for each row.
            Several scores are added. By default, at the mask of a masked language model, and
            otherwise at the last real token.
        stride: For occlusion, how far the window moves. By default, its side.
        noise: For SmoothGrad, the noise's standard deviation, as a share of the range of a row's
            values.
        batch_size: The rows in each pass, which are mostly altered copies of a few rows. By
            default, as many as have about a million numbers between them.
        progress: Whether to show a progress bar.
        max_bytes: The size above which a result is refused. By default, a quarter of the memory.
        row_names: A name for each row. By default, any names that `x` has.
        by: What to group the cells by: "word", the name of an axis, a mapping from columns to
            groups, or an array with a group for each element of a row, for each pixel, or for each
            place on one axis. Gradient methods sum over a group, and the others remove it whole. A
            cell whose group is None or NaN is never removed.
        background: An input, such as the training table, whose rows each serve as the baseline in
            turn. The result is the mean over them.
        norm: For "gradient" and "smoothgrad", whether to give the norm of the slopes within a token
            or a group, rather than their sum.

    Returns:
        A tensor shaped as the input or the layer, or [row, token] for texts; for a model with
        several inputs, a dictionary of those. A tensor's attributes are `method`, `baseline` (in
        words), `score`, `target`, `label`, `row_names` and `columns`, and for integrated gradients
        and Shapley values `baseline_score` and `steps`. Shapley values have their standard errors
        in `se`. With `by`, the tensor is [row, group], `columns` or `words` names the groups, and
        `groups` has each cell's.

    >>> found = attribution(gpt2, "Rome is the capital of", versus(" Italy", " Spain"))
    >>> found.shape, found.method
    (torch.Size([1, 6]), 'integrated_gradients')
    """
    settings = Settings(method, steps, window, stride, noise, norm, by is not None)
    if not isinstance(layer, str | None):
        raise ArgumentError("`layer` must be the address of one layer.")
    if background is not None and method in SLOPES:
        raise ArgumentError(f"The method '{method}' has no baseline, and so no `background`.")
    selected = None if layer is None else select_layers(as_module(model), layer)
    source, table = source_for(model, x, row_names), learner_table(model, x)
    is_given = baseline is not None or background is not None
    uses_baseline = method not in SLOPES and (is_given or method != "gradient_x_input")
    needs_gradients = method not in WITHOUT_GRADIENTS
    loop = Loop(source, None, grad=needs_gradients)
    reference = Baseline(baseline, model, x, loop, background) if uses_baseline else None
    chooser = Chooser(source, selected, reference, needs_gradients, table)
    score = Score(target, model, source, positions)
    if method.startswith("gradient") or (method == "smoothgrad" and not noise):
        score.check_has_gradient()
    columns = table.names if table else list(map(str, getattr(x, "columns", ()))) or None
    grouping = None if by is None else Grouping(by, source, columns)
    job = Attributing(loop, chooser, score, batch_size, settings, grouping, max_bytes)
    job.run_all(progress)
    job.report()
    by_subject = {name: job.result(subject, columns) for name, subject in job.subjects.items()}
    return by_subject if len(by_subject) > 1 else next(iter(by_subject.values()))
