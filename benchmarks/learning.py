"""The README's ten lines on real corpora, cut down to a few minutes on a CPU: scores before and after."""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

from datasets import Dataset

import seqlab as sl

MODEL = "google-t5/t5-small"
CORPORA = {
    "mafand": ("yo", ["mafand-en-yor/train.json"], ["mafand-en-yor/dev.json"]),
    "multi30k": ("de", ["multi30k/train.en", "multi30k/train.de"], ["multi30k/val.en", "multi30k/val.de"]),
}


def main(corpus: str, data: Path, steps: int, batch_tokens: int, valid_rows: int) -> None:
    language, train_files, valid_files = CORPORA[corpus]

    def read(files: list[str]) -> Dataset:
        paths = (data / "translation" / name for name in files)
        return sl.read_parallel(*paths, src_lang="en", tgt_lang=language)

    pairs, dev = read(train_files), read(valid_files)
    dev = dev.select(range(0, len(dev), max(1, len(dev) // valid_rows))[:valid_rows])
    print(sl.coverage(MODEL, pairs))
    task = sl.Translation(MODEL, pairs, src_lang="en", tgt_lang=language, valid=dev)
    with TemporaryDirectory() as folder:
        run = sl.train(task, folder, steps=steps, batch_tokens=batch_tokens, eval_every=steps)
        print(run.validation.to_string(index=False))
        print(sl.Translator(run.model_dir).translate(["Two children are playing in the street."]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", choices=CORPORA)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-tokens", type=int, default=1024)
    parser.add_argument("--valid-rows", type=int, default=64)
    main(**vars(parser.parse_args()))
