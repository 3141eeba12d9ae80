"""Each training option is declared once, and all that spells it follows."""

import inspect
from dataclasses import fields

import released

import seqlab as sl
from seqlab.training.config import OPTIONS, TrainConfig
from seqlab.training.optimizers import OPTIMIZERS


def test_trains_keywords_are_the_configs_fields_with_their_defaults():
    parameters = inspect.signature(sl.train).parameters
    keywords = {
        name: each.default for name, each in parameters.items() if name not in ("task", "folder", "progress")
    }
    assert keywords == {each.name: each.default for each in fields(TrainConfig)}


def test_every_option_with_a_help_text_is_a_flag():
    flags = {flag.split()[3] for flag in released.flags() if flag.startswith("seqlab train chat ")}
    assert {f"--{name.replace('_', '-')}" for name, option in OPTIONS.items() if option.help} <= flags
    assert {"--compile", "--no-compile"} <= flags


def test_the_choice_of_optimizers_is_those_that_exist():
    assert list(OPTIONS["optimizer"].choices) == list(OPTIMIZERS)
