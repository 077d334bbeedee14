"""The count of the tokens that each pass of a generation really gets, which hooks go by."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ...modules.call_stack import CallArguments, current_pass
from ...utils.rows import Rows
from ...values.layout import Excerpt, Generation, Labels, Layout

_CACHES = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")


class Steps:
    """The passes of one call of `generate`.

    `ids` has the tokens that the passes got so far, or None if those do not add up to one text for
    each row. A decoder-only model has its `prompts`, padded on the left, and their `lengths`. For
    any other, the prompt is whatever its decoder gets first.
    """

    def __init__(self, rows: Rows, prompts: Tensor | None, lengths: list[int] | None) -> None:
        self._rows, self._prompts = rows, prompts
        self._padding = [0] * len(rows)
        if prompts is not None and lengths is not None:
            self._padding = [prompts.shape[1] - length for length in lengths]
        self.ids: Tensor | None = None
        self._passes = self.prompt_width = 0
        self.gave_nan: Tensor | bool = False

    def _follow(self, inputs: dict[Any, Any], restart: Callable[[], None]) -> bool:
        """Add a pass's tokens to `ids`, and return whether the earlier ones are in a cache."""
        ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
        earlier, self.ids = self.ids, None
        self._passes += 1
        if ids is None or len(ids) % len(self._rows):
            return False
        width = 0 if earlier is None else earlier.shape[1]
        # Whisper first finds the language, in a pass of its own.
        begins_again = self._passes == 2 and self._prompts is None and ids.shape[1] > 2 > width
        if self._passes == 1 or begins_again:
            beams = len(ids) // len(self._rows)
            if self._prompts is None or ids[::beams].equal(self._prompts):
                self.ids = ids
            self.prompt_width = ids.shape[1]
            if begins_again:
                restart()
        elif earlier is not None and len(earlier) == len(ids):
            if ids.shape[1] == 1 and any(inputs.get(name) is not None for name in _CACHES):
                self.ids = torch.cat([earlier, ids], 1)
                return True
            has_beams = len(ids) > len(self._rows)  # which change places
            if ids.shape[1] == width + 1 and (has_beams or ids[:, :-1].equal(earlier)):
                self.ids = ids
        return False

    def _generation(self, is_cached: bool, beams: int) -> Generation:
        if self.ids is None:
            return Generation(None, is_cached)
        width = self.ids.shape[1]
        excerpts = []
        for row, padding in zip(self._rows, self._padding, strict=True):
            length = width - padding
            places = [length - 1] if is_cached else [*range(length)]
            excerpts += [Excerpt(row, places, self.prompt_width - padding)] * beams
        return Generation(excerpts, is_cached)

    def texts(self, ends: set[int]) -> list[tuple[list[int], int]]:
        """Return each row's ids up to its end token, and how many of them are new."""
        if self.ids is None:
            return []
        texts = []
        for ids, padding in zip(self.ids.tolist(), self._padding, strict=False):
            new = ids[self.prompt_width :]
            count = next((place for place, token in enumerate(new) if token in ends), len(new))
            texts.append((ids[padding : self.prompt_width + count], count))
        return texts

    @contextmanager
    def announced(
        self, model: nn.Module, source: Labels, generated: Labels, restart: Callable[[], None]
    ) -> Iterator[None]:
        """Give each pass in the block a layout that says where in the generation it stands."""

        def announce(module: nn.Module, args: Any, kwargs: Any) -> None:
            run, arguments = current_pass(), CallArguments(module, args, kwargs)
            if run is None or run.root != id(module):
                return
            beams = max((Layout(arguments).size or 0) // len(self._rows), 1)
            rows = [row for row in self._rows for _ in range(beams)]
            generates = module is model or getattr(module, "can_generate", bool)()
            run.layout = Layout(arguments, rows, None, generated if generates else source)
            if generates:
                is_cached = self._follow(arguments.inputs, restart)
                run.layout.generation = self._generation(is_cached, beams)

        def notice_nan(module: nn.Module, args: Any, output: Any) -> None:
            if (logits := getattr(output, "logits", None)) is not None:
                self.gave_nan = logits[:, -1].isnan().any() | self.gave_nan

        parts: Any = [module for module in model.modules() if hasattr(module, "main_input_name")]
        parts += [model.get_encoder()] if model.config.is_encoder_decoder else []  # type: ignore[operator, union-attr]
        with ExitStack() as stack:
            for module in dict.fromkeys(parts):
                hook = module.register_forward_pre_hook(announce, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
            stack.enter_context(model.register_forward_hook(notice_nan))
            yield
