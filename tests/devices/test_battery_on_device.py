"""Every analysis of the battery gives the CPU's results for a model on the device."""

import functools

import pytest
import torch

from battery import CLOSE, PAIRS, look_up, outcome
from conditions import CONDITIONS


@functools.cache
def model_on(device, make):
    return make().to(device)


def run(device, analysis, subject, condition="nothing"):
    analysis, subject = look_up(analysis, subject)
    model = model_on(device, subject.make)
    with CONDITIONS[condition](subject, model, [0, 1, 2]):
        return outcome(analysis, subject, model, subject.x)


@functools.cache
def on_cpu(*case):
    return run("cpu", *case)


def check(device, *case):
    (values, warned), (expected, usual) = run(device, *case), on_cpu(*case)
    assert warned == usual
    torch.testing.assert_close(values, expected, check_device=False, check_dtype=False, **CLOSE)


@pytest.mark.parametrize(("analysis", "subject"), PAIRS)
def test_an_analysis_gives_the_cpus_results(device, analysis, subject):
    check(device, analysis, subject)


@pytest.mark.parametrize("condition", [*CONDITIONS][1:])
@pytest.mark.parametrize("subject", ["cnn", "causal"])
@pytest.mark.parametrize("analysis", ["extraction", "gradients", "gradient times input", "sweep"])
def test_an_edit_gives_the_cpus_results(device, analysis, subject, condition):
    check(device, analysis, subject, condition)
