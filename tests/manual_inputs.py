"""What the manual's snippets take for granted: models, files, finished runs and variables.

A published model's name is a folder in the working directory, so transformers finds a tiny model there.
"""

import json
from pathlib import Path

import datasets
import transformers as hf
from tiny_chat import chat, counting, tiny_model, tiny_tokenizer
from tiny_encoders import SENTENCES, config_of, documents, tokenizer_of
from tiny_models import save_tiny_model

import seqlab as sl
from seqlab.corpora.samples import date_pairs

T5, BERT, SMOL = "google-t5/t5-small", "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    T5: "t5",
    "google/mt5-small": "mt5",
    "facebook/nllb-200-distilled-600M": "nllb",
    BERT: "bert",
    SMOL: "llama",
    "HuggingFaceTB/SmolLM2-135M": "llama",
    "meta-llama/Llama-3.1-8B-Instruct": "llama",
}
EN_YO = {"src_lang": "en", "tgt_lang": "yo"}


def save_model(family, folder):
    if family == "bert":
        tokenizer = tokenizer_of("bert")
        config = config_of("bert", vocab_size=len(tokenizer), max_position_embeddings=512)
        model = hf.BertForPreTraining(config)
    elif family == "llama":
        tokenizer = tiny_tokenizer()
        model = tiny_model(tokenizer)
    else:
        save_tiny_model(family, folder)
        return
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _lines(texts):
    return "".join(f"{text}\n" for text in texts)


def _records(rows):
    return _lines(map(json.dumps, rows))


def _table(header, rows):
    return _lines("\t".join(row) for row in [header, *rows])


def _book(code, verses):
    return f"\\id {code}\n\\c 1\n\\p\n" + _lines(f"\\v {at} {text}" for at, text in enumerate(verses, 1))


def files():
    """The text of each file that every page finds in its working directory."""
    dates, texts = date_pairs(), documents(200, most_sentences=6)
    parts = {"train": dates["train"][:80], "dev": dates["dev"][:4], "test": dates["test"][:4]}
    found = {}
    for part, pairs in parts.items():
        for side, languages in enumerate([("en", "fr"), ("yo", "ee", "bkw")]):
            found |= {f"{part}.{code}": _lines(pair[side] for pair in pairs) for code in languages}
        found[f"{part}.tsv"] = _table(["en", "yo"], pairs)
        found[f"{part}.jsonl"] = _records({"messages": messages} for messages in counting(len(pairs)))
    for side, project in enumerate(["WEB", "BKW"]):
        found[f"Projects/{project}/Settings.xml"] = (
            "<ScriptureText><Versification>4</Versification></ScriptureText>"
        )
        for name, start in {"41MAT": 0, "42MRK": 20, "43LUK": 40, "58PHM": 60}.items():
            verses = [pair[side] for pair in parts["train"][start : start + (12 if start == 0 else 4)]]
            found[f"Projects/{project}/{name}{project}.SFM"] = _book(name[2:], verses)
    outputs = _lines(target[:-2] for _, target in parts["test"])
    return found | {
        "all.tsv": _table(["english", "yoruba"], parts["train"]),
        "yoruba.tsv": found["train.tsv"],
        "news.tsv": found["test.tsv"],
        "bible.tsv": _table(["fr", "ee", "second_translation"], [(*p, p[1][1:]) for p in parts["test"]]),
        "chat.jsonl": _records({"messages": chat(*pair)} for pair in parts["train"][:20]),
        "their_outputs.txt": outputs,
        **dict.fromkeys(["references1.txt", "references2.txt"], found["test.yo"]),
        **dict.fromkeys(["prompts.txt", "documents.txt", "held_out.txt"], _lines(SENTENCES[:4])),
        **dict.fromkeys(["wiki.txt", "english.txt", "corpus/part1.txt"], _lines(texts)),
        **dict.fromkeys(["bekwel.txt", "yoruba.txt", "mono.yo"], found["train.yo"]),
    }


def _summaries(count):
    return _records({"source": text, "target": text[:20]} for text in documents(count, most_sentences=3))


PAGE_FILES = {"summarization": {"train.jsonl": _summaries(12), "dev.jsonl": _summaries(4)}}


def _pairs(part):
    return sl.read_parallel(f"{part}.en", f"{part}.yo", **EN_YO)


def _translation():
    return sl.Translation(T5, _pairs("train"), valid=_pairs("dev"), **EN_YO)


def _run(folder, task=_translation):
    return sl.load_run(folder) if Path(folder).exists() else sl.train(task(), folder)


# Each is made before the first block that reads it, unless the page has made it by then.
FOLDERS = {
    "runs/yo": _run,
    "runs/bkw": _run,
    "runs/chat": lambda folder: _run(folder, lambda: sl.Chat(SMOL, counting())),
}

# Each is made when a block uses a variable that its page has not set.
VARIABLES = {
    "sl": lambda: sl,
    "pairs": lambda: _pairs("train"),
    "dev": lambda: _pairs("dev"),
    "test": lambda: _pairs("test"),
    "more": lambda: sl.read_parallel("train.fr", "train.ee", src_lang="fr", tgt_lang="ee"),
    "texts": lambda: Path("train.yo").read_text("utf-8").splitlines(),
    "sentences": lambda: Path("test.en").read_text("utf-8").splitlines(),
    "references": lambda: Path("test.yo").read_text("utf-8").splitlines(),
    "docs": lambda: sl.read_documents("wiki.txt"),
    "document": lambda: SENTENCES[0],
    "conversations": counting,
    "messages": lambda: chat("Count to two"),
    "model": lambda: hf.AutoModelForSeq2SeqLM.from_pretrained(T5),
    "tokenizer": lambda: hf.AutoTokenizer.from_pretrained(T5),
    "task": _translation,
    "run": lambda: _run("runs/given"),
    "result": lambda: sl.evaluate(_run("runs/given"), "test.tsv"),
    "other": lambda: sl.evaluate("their_outputs.txt", "test.tsv", **EN_YO),
}
PAGE_VARIABLES = {
    "moving-over": {
        "dataset": lambda: datasets.Dataset.from_list(
            [{"instruction": "Count", "input": "", "output": "one"}]
        ),
        "tokenizer": tiny_tokenizer,
    },
}
