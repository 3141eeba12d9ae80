import gc
import io
import logging
import os
import random
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Most tests expect a CPU's exact results, so a GPU is seen only by those of `make test-gpu`.
if not os.environ.get("SEQLAB_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all that the imports made


@pytest.fixture
def said():
    """A function that gives the notices so far."""
    from seqlab.notices import logger  # which sets its handlers when it is first imported

    handler = logging.StreamHandler(stream := io.StringIO())
    logger.addHandler(handler)
    yield stream.getvalue
    logger.removeHandler(handler)


@pytest.fixture(scope="session")
def data():
    """The folder of real corpora, which are not part of the repository."""
    folder = Path(os.environ.get("SEQLAB_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("set SEQLAB_DATA to the folder of test corpora")
    return folder


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A function from a family's name to the folder of its tiny model. Tests must not write there."""
    from tiny_models import save_tiny_model  # loads torch, which many tests do without

    return cache(lambda family: save_tiny_model(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def folders(tiny_folder):
    """The tiny models that `tiny_jobs.build` takes."""
    return {family: tiny_folder(family) for family in ("t5", "bart")}


@pytest.fixture
def host_draws(monkeypatch):
    """Colab's transformers draws for LayerDrop even at a rate of 0. That is on the host, and is no wait."""
    import torch

    rand, host = torch.rand, random.Random(0)
    monkeypatch.setattr(
        torch, "rand", lambda *size, **more: rand(*size, **more) if more or size != ([],) else host.random()
    )


@pytest.fixture
def gpu_path(monkeypatch, host_draws):
    """Training takes a GPU's path, on the CPU."""
    from gpu_path import take_gpu_path

    take_gpu_path(monkeypatch.setattr)
