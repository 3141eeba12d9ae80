import dataclasses
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqlab as sl
from seqlab.training.schedules import SCHEDULE_OPTIONS

STEPS = [0, 5, 10, 20, 40, 55, 100, 150]
PLATEAU = {"num_plateau_steps": 10, "lr_plateau": 2e-4}


@pytest.mark.parametrize(
    ("name", "options", "rates"),
    [
        ("cosine", {}, [0, 5e-4, 1e-3, 9.69876e-4, 7.5025e-4, 5.005e-4, 1e-6, 1e-6]),
        ("square-root", {}, [0, 5e-4, 1e-3, 7.07107e-4, 5e-4, 4.26401e-4, 3.16228e-4, 3.16228e-4]),
        ("t5", {}, [1e-3, 1e-3, 1e-3, 7.23747e-4, 5.1797e-4, 4.43203e-4, 3.30017e-4, 2.69903e-4]),
        ("constant", {}, [1e-3] * 8),
        ("constant-warmup", {}, [0, 5e-4] + [1e-3] * 6),
        ("square-root", PLATEAU, [2e-4, 2e-4, 0, 1e-3, 5.7735e-4, 4.71405e-4, 3.33333e-4, 3.33333e-4]),
        ("linear", {}, [0, 5e-4, 1e-3, 8.88889e-4, 6.66667e-4, 5e-4, 0, 0]),
        ("linear", {"lr_end": 1e-4}, [0, 5e-4, 1e-3, 9e-4, 7e-4, 5.5e-4, 1e-4, 1e-4]),
        ("wsd", {}, [0, 5e-4, 1e-3, 1e-3, 1e-3, 1e-3, 0, 0]),
        ("wsd", {"decay": 0.6}, [0, 5e-4, 1e-3, 1e-3, 1e-3, 7.5e-4, 0, 0]),
        ("wsd", {"decay": 50}, [0, 5e-4, 1e-3, 1e-3, 1e-3, 9e-4, 0, 0]),
        ("wsd", {"decay": 500}, [0, 5e-4, 1e-3, 8.88889e-4, 6.66667e-4, 5e-4, 0, 0]),
    ],
)
def test_rates(name, options, rates):
    rate = sl.schedule(name, lr=1e-3, warmup=10, steps=100, **options)
    assert [rate(step) for step in STEPS] == pytest.approx(rates, rel=2e-6)


def test_a_whole_cosine_cycle():
    rate = sl.schedule("cosine", lr=1e-3, warmup=10, steps=100, num_cycles=1)
    assert [rate(55), rate(100), rate(101)] == pytest.approx([1e-6, 1e-3, 1e-6])


def test_square_root_needs_neither_an_end_nor_a_warm_up():
    assert sl.schedule("square-root", lr=1e-3, warmup=10)(1000) == pytest.approx(1e-4)
    rate = sl.schedule("square-root", lr=1e-3, steps=100)
    assert [rate(0), rate(100), rate(500)] == pytest.approx([1e-3, 1e-4, 1e-4])


def test_an_option_of_none_is_the_default():
    assert sl.schedule("cosine", lr=1e-3, steps=9, lr_end=None) == sl.schedule("cosine", lr=1e-3, steps=9)


@pytest.mark.parametrize("lr", [1e-6, 5e-7])
def test_cosine_decays_from_a_rate_below_its_default_end(lr):
    rate = sl.schedule("cosine", lr=lr, steps=100)
    assert [rate(0), rate(50), rate(100)] == pytest.approx([lr, lr / 2, 0])


@pytest.mark.parametrize(("warmup", "steps"), [(0.1, 10), (0.29, 29), (0.0, 0), (1, 1), (1e3, 1000)])
def test_warm_up_is_steps_or_a_ratio(warmup, steps):
    assert sl.schedule("linear", lr=1e-3, steps=100, warmup=warmup).warmup == steps


def test_repr_is_the_line_that_makes_it():
    rate = sl.schedule("cosine", lr=np.float64(1e-3), warmup=np.int64(10), steps=100)
    assert repr(rate) == 'sl.schedule("cosine", lr=0.001, warmup=10, steps=100)'
    rate = sl.schedule("square-root", lr=0.01, power=1, num_plateau_steps=3)
    assert repr(rate) == 'sl.schedule("square-root", lr=0.01, num_plateau_steps=3, power=1.0)'


def test_a_schedule_is_frozen():
    rate = sl.schedule("cosine", lr=1e-3, steps=10)
    rate.options["lr_end"] = 1
    assert rate(10) == 1e-6
    with pytest.raises(dataclasses.FrozenInstanceError):
        rate.lr = 1


@given(
    name=st.sampled_from(list(SCHEDULE_OPTIONS)),
    lr=st.floats(1e-9, 1),
    steps=st.integers(1, 50),
    warmup=st.integers(0, 60) | st.floats(0, 0.99),
)
def test_any_schedule_stays_in_range_and_survives_storage(name, lr, steps, warmup):
    rate = sl.schedule(name, lr=lr, steps=steps, warmup=warmup)
    assert all(0 <= rate(step) <= lr * (1 + 1e-12) for step in range(70))
    stored = json.loads(
        json.dumps({"lr": rate.lr, "steps": rate.steps, "warmup": rate.warmup, **rate.options})
    )
    assert len({rate, sl.schedule(name, **stored), pickle.loads(pickle.dumps(rate))}) == 1
    assert rate != sl.schedule(name, lr=lr * 2, steps=steps, warmup=warmup)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cosin", {}, "Did you mean 'cosine'"),
        (None, {}, "Unknown schedule"),
        ("cosine", {"cycles": 1}, "Did you mean 'num_cycles'"),
        ("constant", {"warmup_steps": 1}, "Did you mean 'warmup'"),
        ("cosine", {"steps": None}, "pass steps="),
        ("t5", {"steps": None, "warmup": 0.1}, "pass steps="),
        ("t5", {"steps": 0}, "1 or more"),
        ("t5", {"steps": 2.5}, "whole number"),
        ("t5", {"warmup": 1.0}, "ratio below 1"),
        ("t5", {"warmup": 2.5}, "ratio below 1"),
        ("t5", {"warmup": -1}, "0 or more"),
        ("t5", {"lr": 0}, "above 0"),
        ("t5", {"lr": float("nan")}, "finite"),
        ("t5", {"lr": "1e-3"}, "number"),
        ("linear", {"lr_end": 0.1}, "not a ratio"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.schedule(name, **{"lr": 1e-3, "steps": 100, **options})
