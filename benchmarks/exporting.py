"""Time the translation of Multi30k's test sentences by t5-small, beside its exports to CTranslate2."""

import argparse
import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import seqlab as sl
from seqlab.distributed.processes import hardware

MODEL, LIMIT = "google-t5/t5-small", 100


def main(data: Path, sentences: int) -> None:
    texts = (data / "translation/multi30k/test2016.en").read_text(encoding="utf-8").splitlines()[:sentences]
    ours = sl.Translator(MODEL, src_lang="en", tgt_lang="de")
    with TemporaryDirectory() as scratch:
        translators = {"sl.Translator": ours}
        for kind in ("float32", "int8"):
            translators[f"exported, {kind}"] = sl.Translator(
                ours.export(Path(scratch, kind), quantization=kind)
            )
        sides = {name: partial(each.translate, max_new_tokens=LIMIT) for name, each in translators.items()}
        results = {}
        for name, translate in sides.items():
            translate(texts[:2])
            started = perf_counter()
            results[name] = translate(texts), perf_counter() - started
    expected, slowest = results["sl.Translator"]
    print(f"{hardware().name:20}{'sentences a second':>20}{'ratio':>7}{'same outputs':>14}")
    for name, (written, seconds) in results.items():
        same = sum(one == other for one, other in zip(written, expected, strict=True))
        print(f"{name:20}{len(texts) / seconds:20.1f}{slowest / seconds:7.2f}{same:14,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("SEQLAB_DATA", "../shared/data"))
    parser.add_argument("--sentences", type=int, default=1000)
    main(**vars(parser.parse_args()))
