"""One of two Gloo processes: prepares datasets that succeed, fail and dawdle, and writes what it got."""

import json
import os
import sys
import time
from pathlib import Path

import torch.distributed as dist
from datasets import Dataset

from seqlab.compat import process_hf_dataset

folder, rank = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
seen = {"built": 0}


def build(labels=(1, 2, 3), fails=False, until=None):
    seen["built"] += 1
    if fails:
        raise OSError("the disk is gone")
    deadline = time.monotonic() + 60
    while until and not until.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    Dataset.from_dict({"input_ids": [[1, 2, 3]] * 3, "labels": [labels] * 3}).save_to_disk(folder / "rows")
    return Dataset.load_from_disk(folder / "rows")


def attempt(**options):
    try:
        packed = process_hf_dataset({"type": build, **options}, False, max_length=4)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return [list(packed["input_ids"]), packed.length]


seen["failure"], seen["bad input"], seen["success"] = attempt(fails=True), attempt(labels=[1]), attempt()
dist.barrier()
os.environ["XTUNER_DATASET_TIMEOUT"] = "0.05"
seen["slow"] = attempt(until=folder / "1.json")
(folder / f"{rank}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
