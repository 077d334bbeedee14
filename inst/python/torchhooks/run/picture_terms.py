"""The terms that read a part of a picture's prediction: a detector's box, a segmenter's region."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..hooks.lifetime import active_edits, unobserved
from ..hub.config import class_names, transformers_config
from ..inputs.batch import Batch
from ..inputs.regions import on_models_grid
from ..inputs.source import Source
from ..inspection.infer_axes import infer_axes
from ..modules.models import as_module, type_name
from ..utils.errors import ArgumentError, ModelError, position, shape_text
from ..utils.nested import tensors
from ..utils.tensors import to_tensor, widened
from ..utils.types import Model, Nested
from ..values.axes import detector_transform
from .classes import class_indices
from .loop import forward
from .output import raw_scores, scores_by_row
from .targets import Region
from .terms import ScoredClasses, Term, classes_at


def is_detector(model: Model) -> bool:
    module = as_module(model)
    return type_name(module).endswith("ForObjectDetection") or bool(detector_transform(module))


def _class_label(model: Model, index: int) -> str:
    names = class_names(model) or ()
    return names[index].partition(", ")[0] if index < len(names) else f"class {position(index)}"


def _no_fixed_queries(model: Model, why: str) -> ModelError:
    return ModelError(
        f"{type_name(as_module(model))} {why}, so no box stays the same while the input is "
        "altered. Explaining a box needs a detector with fixed queries, such as DETR or YOLOS."
    )


class BoxTerm(Term):
    """A class's logit in one box, less that of any class that it is set `against`.

    The box is the `n`-th most confident of the unedited model: of the given `classes`, or else of
    its own class.
    """

    def __init__(
        self, model: Model, n: int, classes: Tensor | None = None, against: Tensor | None = None
    ) -> None:
        super().__init__(model)
        if detector_transform(as_module(model)):
            raise _no_fixed_queries(model, "proposes its boxes anew for each picture")
        self._n, self._classes, self._against = n, classes, against
        self._is_settled = False
        self._chosen: dict[int, tuple[list[int], float, Tensor]] = {}  # with confidence and box

    def _detections(self, output: Nested) -> tuple[Tensor, Tensor]:
        """Return the logits [row, query, class] and the boxes [row, query, 4]."""
        fields = (
            {n: v for n, v in output.items() if v is not None}
            if isinstance(output, Mapping)
            else {}
        )
        logits, boxes = fields.get("logits", fields.get("pred_logits")), fields.get("pred_boxes")
        if logits is None or boxes is None or logits.shape[:2] != boxes.shape[:2]:
            raise _no_fixed_queries(self.model, "gives no `logits` and `pred_boxes` for each query")
        if any(name.startswith(("enc_outputs", "enc_topk")) for name in fields):
            raise _no_fixed_queries(self.model, "chooses its queries by the picture")
        return logits, boxes

    def _confidences(self, logits: Tensor, has_texts: bool) -> Tensor:
        """Return each real class's probability. DETR has a last class that stands for no object."""
        names = class_names(self.model)
        has_none = transformers_config(as_module(self.model)) is None
        if has_none:
            self._warn_once("box", "The last class is taken to mean no object, as in DETR.")
        elif names is not None and not has_texts:  # which would be the classes
            has_none = logits.shape[2] == len(names) + 1
        return logits.softmax(2)[..., :-1] if has_none else logits.sigmoid()

    def _settle(self, output: Nested, batch: Batch) -> None:
        logits, boxes = (widened(tensor.detach()).cpu() for tensor in self._detections(output))
        confidences, rows = (
            self._confidences(logits, bool(batch.layout.sequences)),
            list(batch.rows),
        )
        if self._n > logits.shape[1]:
            raise ArgumentError(f"The model has {logits.shape[1]} boxes, and `n` is {self._n}.")
        given = (side for side in (self._classes, self._against) if side is not None)
        sides = [classes_at(side, rows, confidences.shape[2]).tolist() for side in given]
        for place, row in enumerate(rows):
            best, own = confidences[place].max(1)
            best = confidences[place, :, sides[0][place]] if sides else best
            query = int(best.argsort(descending=True, stable=True)[self._n - 1])
            classes = [side[place] for side in sides] or [int(own[query])]
            self._chosen[row] = [query, *classes], float(best[query]), boxes[place, query]
            if sides and best[query] < 0.2:
                self._warn_once(
                    "box",
                    f"No box found '{_class_label(self.model, classes[0])}' in row "
                    f"{position(row)}. The likeliest is explained, at {float(best[query]):.1%}.",
                )

    def begin(self, batch: Batch) -> Batch:
        self._is_settled = bool(active_edits(batch.model))
        if self._is_settled:
            with unobserved(batch.model, edits_too=True), torch.no_grad():
                self._settle(forward(batch.model, batch.copy()), batch)
        return batch

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        if not self._is_settled:
            self._settle(output, batch)
        return self.of_copies(output, batch, 1)[0]

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        logits = self._detections(output)[0]
        wanted = torch.tensor([self._chosen[row][0] for row in batch.rows] * times)
        wanted = wanted.to(logits.device)
        rows = torch.arange(len(wanted), device=logits.device)
        picked = widened(logits[rows, wanted[:, 0]].gather(1, wanted[:, 1:]))
        return (picked[:, 0] - picked[:, 1:].sum(1)).view(times, -1)

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        centres, sides = torch.stack([self._chosen[row][2] for row in batch.rows]).split(2, 1)
        return {"box": torch.cat([centres - sides / 2, centres + sides / 2], 1)}

    def label_of(self, row: int) -> str:
        (_, *classes), confidence, _ = self._chosen[row]
        labels = " versus ".join(_class_label(self.model, index) for index in classes)
        return f"{labels} (box of {confidence:.0%})"

    def described(self) -> ScoredClasses:
        rows = sorted(self._chosen)
        return ScoredClasses(
            [self._chosen[row][0][1] for row in rows], list(map(self.label_of, rows))
        )


def _is_strided(side: int, output: int) -> bool:
    """Return whether a stride or an upsampling alone can have made an output of this side."""
    small, large = sorted((side, output))
    return abs(large / round(large / small) - small) < 1


class RegionTerm(Term):
    """A segmenter's mean logit for a class, within a mask."""

    def __init__(self, model: Model, target: Region, source: Source) -> None:
        super().__init__(model)
        masks = to_tensor(target.mask, torch.float32).cpu()
        self._masks, self._source = masks[None] if masks.ndim == 2 else masks, source
        if self._masks.ndim != 3 or len(self._masks) not in (1, source.size):
            raise ArgumentError(
                f"`mask` has shape {shape_text(masks.shape)}. It must be [height, width], or have "
                "one of those for each row."
            )
        if not ((masks == 0) | (masks == 1)).all():
            raise ArgumentError("`mask` must be true or false for each pixel.")
        self._classes = class_indices(target.label, model, source.size)
        self._weights: dict[int, Tensor] = {}  # for the rows of the latest batch

    def _logits(self, output: Nested, batch: Batch) -> Tensor:
        logits = scores_by_row(output, batch)
        if logits.ndim != 4:
            raise ModelError(
                f"{type_name(batch.model)} gives shape {shape_text(logits.shape)}, and a region "
                "needs a segmenter's [row, class, height, width]."
            )
        axes = infer_axes(raw_scores(output, batch)).axes
        return logits.movedim(3, 1) if axes[1:3] == ("height", "width") else logits

    def per_row(self, output: Nested, batch: Batch) -> Tensor:
        size, self._weights = self._logits(output, batch).shape[2:], {}
        pictures = (t.shape[1:] for t in tensors(batch.layout.inputs) if t.ndim == 4)
        given = next((shape[1:] if shape[0] <= shape[2] else shape[:2] for shape in pictures), size)
        for row in dict.fromkeys(batch.rows):
            mask = self._masks[row % len(self._masks)]
            mask = on_models_grid(mask, self._source, row, [given, size], "mask")
            if not all(map(_is_strided, mask.shape, size)):
                raise ArgumentError(
                    f"The output of {shape_text(size)} may cover only a part of the input of "
                    f"{shape_text(given)}. Give `mask` at the size of the output."
                )
            # A logit counts by the share of its pixels that are in the mask.
            weights = torch.nn.functional.adaptive_avg_pool2d(mask[None], (size[0], size[1]))[0]
            if not weights.any():
                raise ArgumentError(f"In row {position(row)}, the model sees no pixel of `mask`.")
            self._weights[row] = weights
        return self.of_copies(output, batch, 1)[0]

    def of_copies(self, output: Nested, batch: Batch, times: int) -> Tensor:
        logits, rows = self._logits(output, batch), list(batch.rows) * times
        classes = classes_at(self._classes, rows, logits.shape[1]).to(logits.device)
        maps = widened(logits.take_along_dim(classes.view(-1, 1, 1, 1), 1)[:, 0])
        weights = torch.stack([self._weights[row] for row in rows]).to(maps.device)
        return ((maps * weights).sum((1, 2)) / weights.sum((1, 2))).view(times, -1)

    def marks(self, batch: Batch) -> dict[str, Tensor]:
        return {"region": torch.stack([self._weights[row] for row in batch.rows])}

    def label_of(self, row: int) -> str:
        index = int(self._classes[row % len(self._classes), 0])
        return f"{_class_label(self.model, index)} in the region"
