"""Programs written for a release keep working, and what it stored opens and resumes."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import released
import torch

import seqlab as sl


@pytest.fixture(
    scope="module", params=sorted(Path(__file__).with_name("releases").iterdir()), ids=lambda path: path.name
)
def root(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def expected(root):
    return json.loads((root / "expected.json").read_bytes())


def test_shards_token_files_and_saved_models_give_what_they_gave(root, expected):
    assert released.read_back(root) == expected["read"]


@pytest.mark.parametrize("name", released.RUNS)
def test_a_half_finished_run_resumes_to_the_releases_own_result(root, expected, tmp_path, name):
    folder = shutil.copytree(root / "runs" / name, tmp_path / name)
    stored = sl.load_run(folder)
    assert (stored.status, len(stored.history)) == ("stopped", 3)
    task, steps = released.task_of(name, root), []
    run = sl.train(
        task, folder, progress=lambda row: steps.append(row["step"]), **released.CALL | released.RUNS[name]
    )
    assert (run.status, steps) == ("finished", [4, 5, 6])
    found, wanted = released.outcome(run, task), dict(expected["outcomes"][name])
    # Processors round differently, and AdamW turns the rounding of a zero gradient into a share of a step.
    torch.testing.assert_close(
        found.pop("weights"), wanted.pop("weights"), rtol=0, atol=0.2 * released.CALL["lr"]
    )
    torch.testing.assert_close(found, wanted, rtol=2e-4, atol=1e-6, equal_nan=True)


def test_every_released_call_is_still_accepted(expected):
    now = released.signatures()
    assert len(expected["signatures"]) > 150
    for name, before in expected["signatures"].items():
        kinds = {parameter: (kind, required) for parameter, kind, required in now[name]}
        for place, (parameter, kind, required) in enumerate(before):
            if not parameter.startswith("_"):
                assert kinds[parameter][1] <= required, f"{name} now requires {parameter}"
                assert kind == "KEYWORD_ONLY" or now[name][place][:2] == [parameter, kind], (
                    f"{name}: {parameter} moved"
                )
        old = {parameter for parameter, *_ in before}
        added = [
            each for each, kind, required in now[name] if each not in old and required and "VAR" not in kind
        ]
        assert len(added) <= sum(each.startswith("_") for each in old), f"{name} now requires {added}"


def test_every_released_flag_is_still_there(expected):
    assert len(expected["flags"]) > 200
    assert set(expected["flags"]) - set(released.flags()) == set()
