"""What a release stores and offers, written by that release, for `test_promises.py` to hold later ones to.

With a checkout of the release first on PYTHONPATH: `python tests/released.py tests/releases/COMMIT.tar.xz`.
This file must run on every release, so it uses public names alone, and the command line's parser.
"""

import argparse
import inspect
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers as hf

import seqlab as sl
from seqlab.cli.main import _parser

CALL = {"steps": 6, "batch_tokens": 150, "eval_every": 2, "precision": "fp32", "lr": 3e-3}
RUNS = {
    "translation": {},
    "summarization": {"optimizer": "adafactor"},
    "masked_lm": {"weight_decay": 0.01},
    "shards": {"optimizer": "rms-adamw"},
    "denoising": {"schedule": "wsd"},
    "tokens": {"micro_batch_tokens": 60},
    "chat": {},
    "lora": {"lora": 2},
    "own_task": {"label_smoothing": 0.1},
}
_BRIEF = {"generation": {"max_new_tokens": 3}}


class OwnTask(sl.Task):
    """A user's job, with a `losses` that moves the labels and a loss of its own."""

    def __init__(self, folder):
        self.model = hf.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer, self.report = hf.AutoTokenizer.from_pretrained(folder), sl.Report(read=12)

    def count_updates(self, *, batch_tokens, seed, epoch):
        return 4

    def updates(self, *, batch_tokens, seed, epoch, start=0):
        for position in range(start, 4):
            ids = np.random.default_rng([seed, epoch, position]).integers(1, 50, (3, 9))
            yield sl.Batch({"text": sl.Side(np.full(3, 9), {"input_ids": ids, "labels": ids})}, np.arange(3))

    def losses(self, inputs, token_loss):
        given = {"input_ids": inputs["input_ids"], "output_hidden_states": True}
        loss, outputs = token_loss(given, inputs["labels"].roll(-1, 1))
        return {"token": loss._replace(total=loss.total + outputs.hidden_states[-1].abs().sum())}

    def describe(self):
        return {}


def task_of(name, root):
    corpora = json.loads((root / "corpora.json").read_bytes())
    pairs, texts, chats = [tuple(pair) for pair in corpora["pairs"]], corpora["texts"], corpora["chats"]
    match name:
        case "translation" | "lora":
            return sl.Translation(root / "t5", pairs, src_lang="en", tgt_lang="de", valid=pairs[:3], **_BRIEF)
        case "summarization":
            return sl.Summarization(root / "t5", pairs, valid=pairs[:3], **_BRIEF)
        case "masked_lm":
            return sl.MaskedLM(root / "bert", texts, valid=texts[:2], max_length=32)
        case "shards":
            return sl.MaskedLM(root / "bert", root / "shards")
        case "denoising":
            return sl.Denoising(root / "t5", texts, valid=texts[:2], objective="ul2", max_length=32)
        case "tokens":
            return sl.Denoising(root / "t5", root / "tokens", max_length=32)
        case "chat":
            return sl.Chat(root / "llama", chats, valid=chats[:3], max_length=48, cache=False, **_BRIEF)
    return OwnTask(root / "llama")


def outcome(run, task):
    """What a finished run came to, as JSON."""
    weights = torch.cat([each.detach().flatten() for _, each in sorted(task.model.named_parameters())])
    return {
        "history": run.history.drop(columns="seconds").to_dict("list"),
        "validation": run.validation.to_dict("list"),
        "metrics": run.metrics,
        "weights": weights[::17].tolist(),
    }


def read_back(root):
    """What the stored shards, token file and trained translator give."""
    batch = next(iter(sl.ShardLoader(root / "shards", batch_size=4)))
    tokens = sl.read_tokens(root / "tokens")
    return {
        "shards": {name: values.tolist() for name, values in batch.items()},
        "tokens": [np.asarray(tokens[number]).tolist() for number in range(len(tokens))],
        "translations": sl.Translator(root / "runs/translation").translate(["A ɓ dog."], max_new_tokens=5),
    }


def _parameters(function):
    return [
        [each.name, each.kind.name, each.default is each.empty]
        for each in inspect.signature(function).parameters.values()
    ]


def signatures():
    """Each public name and member. Of a callable, each parameter's name, kind and whether it is required."""
    found = {}
    for package in (sl, sl.compat):
        for name in package.__all__:
            thing, key = getattr(package, name), f"{package.__name__}.{name}"
            is_own_class = inspect.isclass(thing) and thing is not sl.InputError
            found[key] = _parameters(thing) if inspect.isfunction(thing) or is_own_class else []
            for member, value in inspect.getmembers(thing) if is_own_class else ():
                owner = getattr(getattr(value, "fget", value), "__module__", None) or ""
                if not member.startswith("_") and owner.startswith("seqlab"):
                    found[f"{key}.{member}"] = _parameters(value) if inspect.isfunction(value) else []
    return found


def flags(parser=None):
    """Each flag and positional argument of each command, with how many values it takes."""
    parser, found = parser or _parser(), []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found += [flag for command in action.choices.values() for flag in flags(command)]
        else:
            found += [
                f"{parser.prog} {name} {action.nargs}" for name in action.option_strings or [action.dest]
            ]
    return found


def _write_inputs(root):
    import tiny_chat
    import tiny_encoders
    import tiny_models

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    t5, bert = tiny_models._tokenizer("t5", root), tiny_encoders.tokenizer_of("bert")
    llama = tiny_chat.tiny_tokenizer()
    t5_config = hf.T5Config(
        vocab_size=len(t5),
        d_kv=4,
        d_ff=8,
        num_decoder_layers=1,
        decoder_start_token_id=0,
        d_model=8,
        num_layers=1,
        num_heads=2,
    )
    bert_config = hf.BertConfig(
        vocab_size=len(bert), intermediate_size=8, pad_token_id=bert.pad_token_id, **sizes
    )
    models = {
        "t5": (hf.T5ForConditionalGeneration(t5_config), t5),
        "bert": (hf.BertForPreTraining(bert_config), bert),
        "llama": (tiny_chat.tiny_model(llama, head_dim=4, attention_dropout=0.1, **sizes), llama),
    }
    for name, parts in models.items():
        for each in parts:
            each.save_pretrained(root / name)
    texts = tiny_encoders.documents(8)
    pairs = [(english, f"ɓa {german}") for english, german in tiny_models.PAIRS]
    corpora = {"pairs": pairs, "texts": texts, "chats": tiny_chat.counting(24)}
    (root / "corpora.json").write_text(json.dumps(corpora), encoding="utf-8")
    sl.write_shards(texts, root / "shards", tokenizer=root / "bert", max_length=32, shards=2, workers=1)
    sl.write_tokens(texts, root / "tokens", tokenizer=root / "t5")


def _halfway(row):
    if row["step"] == 3:
        raise KeyboardInterrupt


def write(archive):
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)  # so that no file records a path of this machine
        root, outcomes = Path(), {}
        _write_inputs(root)
        for name, options in RUNS.items():
            task = task_of(name, root)
            outcomes[name] = outcome(sl.train(task, "unbroken", **CALL | options), task)
            shutil.rmtree("unbroken")
            sl.train(task_of(name, root), root / "runs" / name, progress=_halfway, **CALL | options)
        expected = {
            "outcomes": outcomes,
            "read": read_back(root),
            "signatures": signatures(),
            "flags": flags(),
        }
        (root / "expected.json").write_text(json.dumps(expected), encoding="utf-8")
        with tarfile.open(archive, "w:xz") as file:
            file.add(root, filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", deep=False))


if __name__ == "__main__":
    write(Path(sys.argv[1]).absolute())
