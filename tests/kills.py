"""Kill runs of the five jobs at seeded random moments, resume them, and compare each with an unbroken run.

python tests/kills.py [--kills 100] [--seed 0]
"""

import argparse
import logging
import random
import shutil
import signal
import sys
import time
from bisect import bisect
from collections import Counter
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

from forked import Process, result
from tiny_jobs import FAMILIES, JOBS, assert_identical, build
from tiny_models import save_tiny_model

import seqlab as sl

# A checkpoint after every other update, and a model after most validations, so many kills fall in a save.
CALL = {"steps": 12, "batch_tokens": 160, "micro_batch_tokens": 100, "save_every": 2, "eval_every": 3}


def _train(job, lora, folders, folder):
    """The user's script. Its clock file gets a line as it calls `train`, at each update and at the end."""
    logging.getLogger("seqlab").setLevel("ERROR")
    task = build(job, folders, dropout=0.1)
    with folder.with_suffix(".clock").open("w", buffering=1) as clock:

        def tick(_=None):
            print(time.monotonic(), file=clock)

        tick()
        sl.train(task, folder, lora=lora, progress=tick, **CALL)
        tick()


def _ticks(folder):
    clock = folder.with_suffix(".clock")
    return [float(line) for line in clock.read_text().split("\n")[:-1]] if clock.exists() else []


def _kill_at(share, script, folder, unbroken):
    """Send SIGKILL when this `share` of the unbroken run's time has passed. False, if that came too late."""
    # The wait is timed from the latest update, or a busy machine would move every kill towards the start.
    ticks = _ticks(unbroken)
    moment = ticks[0] + share * (ticks[-1] - ticks[0])
    passed, process, deadline = (
        bisect(ticks, moment),
        Process(partial(script, folder)),
        time.monotonic() + 120,
    )
    while len(seen := _ticks(folder)) < passed and time.monotonic() < deadline:
        time.sleep(0.002)
    time.sleep(
        max(0, seen[passed - 1] + moment - ticks[passed - 1] - time.monotonic()) if seen[passed - 1 :] else 0
    )
    process.kill()
    return result(process.outcome()) == -signal.SIGKILL and len(_ticks(folder)) < len(ticks)


def _what_it_was_doing(folder):
    if (folder / "checkpoints/.partial").exists():
        return "saving a checkpoint"
    if (folder / ".partial").exists() or (folder / ".model.former").exists():
        return "saving the model"
    return "training or validating" if (folder / "history.jsonl").exists() else "starting"


def kill_and_resume(kills, seed, folders, scratch):
    """For each kill, a description, what the run was doing, and how it differed in the end, if it did."""
    chance = random.Random(seed)

    @cache
    def unbroken(job, lora):
        folder = scratch / f"{job}-{lora}"
        result(Process(partial(_train, job, lora, folders, folder)).outcome())
        return folder

    for number in range(kills):
        job, lora = JOBS[number % len(JOBS)], 2 if number // len(JOBS) % 4 == 3 else None
        script, reference = partial(_train, job, lora, folders), unbroken(job, lora)
        share, folder = chance.random(), scratch / f"killed-{number}"
        while not _kill_at(share, script, folder, reference):  # a run that had ended proves nothing
            shutil.rmtree(folder)
            folder.with_suffix(".clock").unlink()
            share *= 0.97
        doing, difference = _what_it_was_doing(folder), None
        try:
            result(Process(partial(script, folder)).outcome())
            assert_identical(sl.load_run(folder), sl.load_run(reference))
        except Exception as error:
            difference = error
        yield f"{job}{' with LoRA' if lora else ''}, killed at {share:.0%}", doing, difference


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments, moments, matches = parser.parse_args(), Counter(), 0
    with TemporaryDirectory() as scratch:
        folders = {family: save_tiny_model(family, Path(scratch, family)) for family in FAMILIES}
        for name, doing, difference in kill_and_resume(
            arguments.kills, arguments.seed, folders, Path(scratch)
        ):
            print(f"{name}, while {doing}: {repr(difference) if difference else 'identical'}", flush=True)
            moments[doing] += 1
            matches += not difference
    print(f"{matches} of {arguments.kills} match. Killed while:", dict(moments.most_common()))
    return matches != arguments.kills


if __name__ == "__main__":
    sys.exit(main())
