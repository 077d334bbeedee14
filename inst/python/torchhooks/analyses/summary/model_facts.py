"""`model_facts`: what dry runs find about a model, and a way for its user to state otherwise."""

from collections.abc import Mapping

from torch import nn

from ...hub.tokenizer import tokenizer_of
from ...inputs.batch import Batch, needs_decoder_start
from ...inputs.choose import source_for
from ...inputs.loaders import LoaderSource
from ...inputs.made_up import dummy_batch, first_layer, fitting_shape
from ...inputs.text import made_up_texts
from ...inspection.causality import causality
from ...inspection.facts import Fact, stated, stated_fact
from ...inspection.leaks import gives_only_nan, padding_leakage, randomness, row_mixing
from ...modules.call_stack import CallArguments
from ...modules.models import hookable_module, unwrap
from ...utils.errors import ArgumentError, InputError, TorchhooksError, check_choice
from ...utils.random_state import kept_random_state
from ...utils.types import Input, Model
from ...values.call_cache import one_call
from ...values.layout import Layout, RowDims
from ...values.results import Table

_FACTS = ("causal", "padding_leaks", "mixes_rows", "random", "needs_decoder_start")


def _two_rows(model: Model, module: nn.Module, x: Input | None) -> tuple[CallArguments, RowDims]:
    """Return the arguments for the longest and the shortest text, or else for the first rows.

    Without `x`, the rows are made up.
    """
    try:
        source = made_up_texts(module, tokenizer_of(module)) if x is None else source_for(model, x)
    except InputError:
        if x is not None:
            raise
        layer = first_layer(module)
        shape = fitting_shape(module, layer, None, fixed_only=False)
        return CallArguments(module, dummy_batch(module, layer, [(2, *shape[1:])]).args, {}), {}
    if source.text is not None:
        arguments = source.extremes()
    elif not source.can_be_split or isinstance(source, LoaderSource):
        batch = next(source.batches(2 if source.can_be_split else None))
        arguments = batch.args, batch.kwargs
    else:
        arguments = source.arguments(source.groups(source.first_rows(2))[0])
    return CallArguments(module, *arguments), source.row_dims


def model_facts(model: Model, x: Input | None = None) -> Table[Fact]:
    """Return what the analyses take to be true of a model, and on what evidence.

    Args:
        model: A module or a fastai Learner.
        x: An input for the dry runs, as for `run_model`. By default, one is made up.

    Returns:
        A table with a `Fact` for each of "causal", "padding_leaks", "mixes_rows", "random" and
        "needs_decoder_start". A `value` of None means unknown.

    >>> [(fact.fact, fact.value) for fact in model_facts(gpt2)][:2]
    [('causal', True), ('padding_leaks', False)]
    """
    module = hookable_module(model)
    with kept_random_state(), one_call():
        try:
            arguments, row_dims = _two_rows(model, module, x)
        except TorchhooksError:
            if x is not None:
                raise
            unknown = "No input could be made up, so give `x`."
            return Table(stated_fact(unwrap(module), n) or Fact(n, None, unknown) for n in _FACTS)
        batch = Batch.of(*arguments, range(2))
        layout = Layout(CallArguments(module, batch.args, batch.kwargs), row_dims=row_dims)
        if gives_only_nan(layout):
            unknown = "The model's output has no finite value."
            facts = [stated_fact(layout.model, n) or Fact(n, None, unknown) for n in _FACTS[:-1]]
        else:
            facts = [test(layout) for test in (causality, padding_leakage, row_mixing, randomness)]
        return Table([*facts, needs_decoder_start(arguments)])


def set_model_facts(model: Model, facts: Mapping[str, bool | None] | None) -> None:
    """State facts about a model, which then win over what dry runs find.

    Args:
        model: A module or a fastai Learner.
        facts: True or False by the name of a fact, as `model_facts` lists them. A value of None
            withdraws one fact, and None in place of the mapping withdraws all.

    >>> set_model_facts(model, {"random": True})
    >>> model_facts(model, x)[3]
    Fact(fact='random', value=True, evidence='You stated it.')
    >>> set_model_facts(model, None)
    """
    module = unwrap(hookable_module(model))
    if not isinstance(facts, Mapping | None):
        raise ArgumentError(f"`facts` must be named by fact, not {type(facts).__name__}.")
    for name, value in (facts or {}).items():
        if not isinstance(value, bool | None):
            raise ArgumentError(f"The fact '{name}' must be true or false, not {value!r}.")
        check_choice(name, "fact", _FACTS)
    merged = {} if facts is None else {**stated.get(module, {}), **facts}
    stated[module] = {name: value for name, value in merged.items() if value is not None}
