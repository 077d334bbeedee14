"""Every public function that runs a model is held to the same promises."""

import copy
import functools
import logging
import random
import warnings

import numpy as np
import pytest
import torch
import transformers as hf

import torchhooks as th
from battery import (
    ANALYSES,
    ANSWER,
    CLOSE,
    PAIRS,
    SUBJECTS,
    TRANSFORMERS,
    look_up,
    outcome,
    scores_in,
)
from conditions import CONDITIONS, per_row, plain_hook, rows_of
from tiny import IS_TRANSFORMERS_4, ids_of
from toys import fingerprint, same

each_pair = pytest.mark.parametrize(("analysis", "subject"), PAIRS)

# The exports that are not analyses of the battery, by reason.
EXEMPT = {
    "is a condition under which the battery runs": """hook_ablate hook_edit hook_patch hook_steer
        register_hook""",
    "watches passes that somebody else makes": """Hook Hooks hook_output hook_outputs hook_stats
        HookCallback ActivationStats""",
    "manages or reads hooks": """activations list_hooks n_samples pause_hooks remove_hooks
        reset_hooks resume_hooks""",
    "takes results, and no model": """attention_rollout axes compare_layers probe_layers rdm
        read_activations token_table top_rows write_activations to_array to_tensor
        compare_subjects layer_differences noise_ceiling fit_dictionary read_dictionary
        write_dictionary""",
    "describes an input or a job": """as_chat as_images as_rows as_sounds as_texts
        as_words target_kl target_log_prob versus Runner set_seed
        register_per_sample_rule set_model_facts pool_grid pool_random target_box target_region
        target_unit""",
    "reads or sets a model's state without running it": """bias_parameters class_names
        count_params device find_layers freeze has_params load_model named_parameters snapshot_add
        snapshot_diff snapshot_load snapshot_pop snapshot_restore snapshot_save switch_device
        total_params unfreeze weight_parameters""",
    "is a type of result": """Activations ByLayer Change Fact Finding HookInfo LayerRow LayerTable
        Snapshot SnapshotRow StatsRow Token TotalParams Contribution Edit EventHook GraphNode Images
        ModelGraph Op Part Prediction Probe Sounds Statistics Surprisal Table Texts TopRow
        RowArray Versus Chats Words MarkedToken TextSurprisal Divergence LogProb
        CircuitScore ProbeFit ProbeTest SubjectSimilarity LayerDifference GridPool RandomPool
        Dictionary Box Deletion Region Unit""",
}


def test_every_export_is_enrolled_or_exempt():
    exports = {*th.__all__, "HookCallback", "ActivationStats"}
    exports -= {name for name in exports if name.endswith(("Error", "Warning"))}
    exempt = [name for names in EXEMPT.values() for name in names.split()]
    enrolled = {analysis.export for analysis in ANALYSES.values()}
    assert sorted([*exempt, *enrolled]) == sorted(exports)


@functools.cache
def shared_model(make):
    """For the tests that need no fresh one, and would spend their time on its dry runs."""
    return make()


def check_equal(found, expected):
    assert len(torch.atleast_1d(found) if torch.is_tensor(found) else found)
    torch.testing.assert_close(found, expected, **CLOSE)


# A row gives the same alone as in a batch.


def is_refused(analysis, subject, condition):
    """A patch has no one place in a text that is run in several passes."""
    has_several_passes = analysis == "surprisal in windows" or (
        analysis == "surprisal" and subject == "masked"
    )
    return condition == "patch" and has_several_passes


def cases_of_rows():
    """Each pair runs bare. Conditions run on one model of each kind, to keep the suite short."""
    for name, subject in PAIRS:
        if ANALYSES[name].rows is not None:
            meets_all = subject in ("causal", "cnn") or len(ANALYSES[name].subjects) < 4
            for condition in CONDITIONS if meets_all else ("nothing", "function"):
                yield name, subject, condition


@pytest.mark.parametrize(("analysis", "subject", "condition"), list(cases_of_rows()))
def test_a_row_gives_the_same_alone_as_in_a_batch(analysis, subject, condition):
    refused = is_refused(analysis, subject, condition)
    given, (analysis, subject) = analysis, look_up(analysis, subject)
    model = shared_model(subject.make)

    def run(rows, batch_size):
        if given.startswith("surprisal") and condition == "patch":  # its last token is not run
            states = per_row(subject, rows)[:, None]
            edit = th.hook_patch(model, subject.layer, states, positions=0)
        elif given.startswith("surprisal") and condition == "steering by row":
            edit = th.hook_steer(model, subject.layer, per_row(subject, rows), positions=-2)
        else:
            edit = CONDITIONS[condition](subject, model, rows)
        with edit:
            return analysis.run(subject, model, rows_of(subject.x, rows), batch_size)

    if refused:
        with pytest.raises(th.ArgumentError, match="several passes"):
            run([0, 1, 2], 3)
        return
    if given == "gradients at the default token" and condition == "patch":  # it adds a token
        with pytest.raises(th.ShapeError, match="its patch has"):
            run([0, 1, 2], 3)
        return
    alone = [run([row], 1) for row in range(3)]
    for rows, batch_size in (([0, 1, 2], 8), ([2, 0, 1], 2)):
        if analysis.rows == "mean":
            check_equal(run(rows, batch_size), torch.stack(alone).mean(0))
        else:
            check_equal(run(rows, batch_size), [alone[row][0] for row in rows])


def mean_ablation(model, x):
    with th.hook_ablate(model, "0", value="mean"):
        return th.run_model(model, x)


def mean_in_a_sweep(model, x):
    return torch.tensor([[th.patch_sweep(model, x, 1, "0", ablate="mean")[0]["score"]]])


def mixing_model(model, x):
    model.insert(1, torch.nn.BatchNorm1d(6, track_running_stats=False))
    return th.run_model(model, x)


@pytest.mark.parametrize(
    "exception",
    [
        pytest.param(mean_ablation, id="hook_ablate() takes its mean over the batch"),
        pytest.param(mean_in_a_sweep, id="patch_sweep() takes its mean over the input"),
        pytest.param(th.attribution, id="a table's default baseline is its column means"),
        pytest.param(mixing_model, id="the model itself mixes the rows of arrays"),
    ],
)
def test_the_documented_exceptions_depend_on_the_other_rows(exception):
    subject = SUBJECTS["mlp"]
    few, many = (exception(subject.make(), subject.larger[:count])[0] for count in (3, 5))
    assert not torch.allclose(few, many, **CLOSE)


# A used model answers as a fresh copy does.


def reconfigure(subject, model):
    subject.reconfigure(model)
    plain_hook(subject, model, None)
    return model


@functools.cache
def reconfigured_before_use(name, within, dtype):
    subject = SUBJECTS[name]._replace(layer=SUBJECTS[name].layer + within)
    return reconfigure(subject, subject.make()).to(dtype)


@each_pair
def test_a_used_model_answers_as_a_fresh_copy_does(analysis, subject):
    name, (analysis, subject) = subject, look_up(analysis, subject)
    model, x = subject.make(), subject.x
    weights = [parameter.detach().clone() for parameter in model.parameters()]
    for parameter in model.parameters():  # nothing leaks or reads ahead in a model of zeros
        parameter.data.zero_()
    outcome(analysis, subject, model, x)

    def check(x, fresh):
        (found, said), (expected, usual) = (
            outcome(analysis, subject, m, x) for m in (model, fresh)
        )
        assert said == usual
        torch.testing.assert_close(found, expected, equal_nan=True, **CLOSE)

    for parameter, weight in zip(model.parameters(), weights, strict=True):
        parameter.data.copy_(weight)
    check(x, copy.deepcopy(model))
    # That shows that use alone changes nothing, so the analyses may share the other two copies.
    reconfigure(subject, model)
    check(x, reconfigured_before_use(name, analysis.within, torch.float32))
    # In transformers 4, a BERT that was made a decoder cannot build its mask in float64.
    dtype = torch.float32 if IS_TRANSFORMERS_4 and name == "masked" else torch.float64
    model.to(dtype)
    check(subject.larger, reconfigured_before_use(name, analysis.within, dtype))


# The user's model and settings are left as they were.


def own_call(subject, model):
    torch.manual_seed(0)
    return scores_in(model(ids_of("w1 w2 w3") if subject.has_tokens else subject.x))


def settings():
    return (
        (random.getstate(), np.random.get_state()[1].tolist(), torch.initial_seed()),
        (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
        (torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled),
        (torch.backends.cudnn.enabled, logging.root.manager.disable, hf.logging.get_verbosity()),
        (len(torch.nn.modules.module._global_forward_pre_hooks), list(warnings.filters)),
    )


@each_pair
def test_the_users_next_call_and_settings_are_what_they_would_have_been(analysis, subject):
    analysis, subject = look_up(analysis, subject)
    model, untouched = (subject.make().train() for _ in range(2))
    for each in (model, untouched):  # transformers adds hooks of its own in a first call
        own_call(subject, each)
    before = fingerprint(model), settings()
    analysis.run(subject, model, subject.larger, 2)
    assert (fingerprint(model), settings()) == before
    same(own_call(subject, model), own_call(subject, untouched), atol=0, rtol=0)


# A dry run that fails is no evidence.


def break_copies(model, errors, monkeypatch):
    """For as long as there are `errors`, every copy of the model fails with the first."""
    forward = type(model).forward

    @functools.wraps(forward)
    def fail_in_a_copy(module, *args, **kwargs):
        if errors and module is not model and type(module) is type(model):
            raise errors[0]("on purpose")
        return forward(module, *args, **kwargs)

    monkeypatch.setattr(type(model), "forward", fail_in_a_copy)


@each_pair
def test_a_dry_run_that_fails_is_not_remembered(analysis, subject, monkeypatch):
    analysis, subject = look_up(analysis, subject)
    model = subject.make()
    expected, _ = outcome(analysis, subject, shared_model(subject.make), subject.x)
    break_copies(model, errors := [RuntimeError, torch.OutOfMemoryError], monkeypatch)
    while errors:
        try:
            found, said = outcome(analysis, subject, model, subject.x)
        except (th.TorchhooksError, errors[0]):
            found, said = None, ["an error"]
        if not said and analysis.export != "model_facts":  # which then says that it does not know
            check_equal(found, expected)
        del errors[0]
    check_equal(analysis.run(subject, model, subject.x, 8), expected)


# Features that should agree do.


def mean_score(subject, model, x):
    scores = scores_in(th.run_model(model, x))
    return float(
        (scores[:, 1] if subject.has_tokens else scores.view(3, -1))[:, subject.target].mean()
    )


@pytest.mark.parametrize("condition", ["nothing", "ablation of a row", "function", "plain hook"])
@pytest.mark.parametrize("subject", SUBJECTS)
def test_a_sweep_agrees_with_the_edit_that_it_stands_for(subject, condition):
    subject = SUBJECTS[subject]
    model, x = shared_model(subject.make), subject.x
    by = "token" if subject.has_tokens else "channel" if x.ndim == 4 else "feature"
    source = [text.replace("w1", "w2") for text in x] if subject.has_tokens else -x
    options = {"by": by, "positions": 1 if subject.has_tokens else None}
    with CONDITIONS[condition](subject, model, [0, 1, 2]):
        values = th.extract_activations(model, source, subject.last)
        zeroed = th.patch_sweep(model, x, subject.target, subject.last, ablate="zero", **options)
        patched = th.patch_sweep(model, x, subject.target, subject.last, source, **options)
        for unit in range(3):
            with th.hook_ablate(model, subject.last, unit, by):
                assert zeroed[unit]["score"] == pytest.approx(
                    mean_score(subject, model, x), abs=1e-4
                )
            with th.hook_patch(model, subject.last, values, unit, by):
                assert patched[unit]["score"] == pytest.approx(
                    mean_score(subject, model, x), abs=1e-4
                )


@pytest.mark.parametrize("condition", ["nothing", "ablation", "plain hook"])
@pytest.mark.parametrize("subject", [*TRANSFORMERS, "rescaling"])
def test_the_lens_ends_at_the_models_own_output(subject, condition):
    subject = SUBJECTS[subject]
    model, x = shared_model(subject.make), subject.x
    at_the_end = subject._replace(layer=subject.last)
    with CONDITIONS[condition](at_the_end, model, [0, 1, 2]):
        lens = th.logit_lens(model, x, ANSWER, positions=0)
        expected = th.run_model(model, x).logits[:, 0].softmax(1)[:, ANSWER]
    found = [line.probability for line in lens if line.layer == lens[-1].layer]
    same(torch.tensor(found), expected, **CLOSE)
