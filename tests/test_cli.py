import gzip
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import PAIRS

import seqlab as sl
from seqlab.cli.main import main
from seqlab.corpora.samples import date_pairs
from seqlab.training.progress import ProgressBar


def seqlab(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture
def training(tiny_folder, tmp_path):
    for suffix, texts in zip(("en", "de"), zip(*PAIRS[:3], strict=True), strict=True):
        (tmp_path / f"train.{suffix}").write_text("\n".join(texts) + "\n", encoding="utf-8")
    files = ["--train", tmp_path / "train.en", tmp_path / "train.de", "--output-dir", tmp_path / "run"]
    return [
        "train",
        "translation",
        "--model",
        tiny_folder("t5"),
        "--src-lang",
        "en",
        "--tgt-lang",
        "de",
        *files,
    ]


def test_train_then_translate_line_for_line(training, tmp_path, capsys):
    assert seqlab(*training, "--steps", 120, "--lr", 0.01, "--warmup", 1) == 0
    assert sl.load_run(tmp_path / "run").settings["warmup_steps"] == 1
    capsys.readouterr()
    (tmp_path / "new.en").write_bytes(f"\ufeff{PAIRS[2][0]}\r\n\r\n{PAIRS[0][0]}".encode())
    expected = f"{PAIRS[2][1]}\n\n{PAIRS[0][1]}\n"
    assert seqlab("translate", tmp_path / "run", tmp_path / "new.en", "--num-beams", 2) == 0
    assert capsys.readouterr().out == expected

    to_file = ["translate", tmp_path / "run/model", tmp_path / "new.en", "--output", tmp_path / "new.de"]
    assert (seqlab(*to_file), seqlab(*to_file, "--max-new-tokens", 1)) == (0, 2)
    assert (tmp_path / "new.de").read_text(encoding="utf-8") == expected

    command = [Path(sys.executable).with_name("seqlab"), "translate", tmp_path / "run"]
    assert subprocess.check_output(command, input=PAIRS[1][0], encoding="utf-8") == PAIRS[1][1] + "\n"


def test_an_interrupted_command_does_not_look_finished(training, monkeypatch):
    monkeypatch.setattr(ProgressBar, "on_update", lambda *_: signal.raise_signal(signal.SIGINT))
    assert seqlab(*training, "--steps", 5) == 130


def test_bad_input_is_one_message(training, tmp_path, capsys):
    (tmp_path / "train.de").write_text("Nur eine Zeile\n")
    assert seqlab(*training) == 2
    [message] = capsys.readouterr().err.splitlines()
    assert "train.en has 3" in message
    assert "train.de has 1" in message


def test_coverage_of_lines_and_of_a_table(tiny_folder, tmp_path, capsys):
    (tmp_path / "text.ff").write_text("ɓa\n", encoding="utf-8")
    (tmp_path / "pairs.tsv").write_text("en\tff\nfather\tɓa\n", encoding="utf-8")
    assert seqlab("coverage", tiny_folder("t5"), tmp_path / "text.ff") == 0
    assert "B WITH HOOK" in capsys.readouterr().out
    assert seqlab("coverage", tiny_folder("t5"), tmp_path / "pairs.tsv") == 2
    assert seqlab("coverage", tiny_folder("t5"), tmp_path / "pairs.tsv", "--columns", "en", "ff") == 0
    english, fula = capsys.readouterr().out.split("ff:\n")
    assert "B WITH HOOK" in fula
    assert "B WITH HOOK" not in english


def test_the_demo_runs_from_coverage_to_marked_translations(tiny_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("seqlab.cli.demo._MODEL", str(tiny_folder("t5")))
    assert seqlab("demo", "--steps", 2, "--output-dir", tmp_path) == 0
    shown = capsys.readouterr().out
    before, after = shown.split("2. Extending the tokenizer")
    assert "O WITH DOT BELOW" in before
    assert "O WITH DOT BELOW" not in after
    assert "Exactly right: 0 of 100" in after


def test_the_sample_has_no_date_twice_and_overwrites_nothing(tmp_path):
    pairs = [pair for split in date_pairs().values() for pair in split]
    assert len(set(pairs)) == len(pairs)
    assert sl.write_sample(tmp_path) == sl.write_sample(tmp_path)
    assert len(sl.read_parallel(tmp_path / "dev.en", tmp_path / "dev.yo", src_lang="en", tgt_lang="yo")) == 48
    (tmp_path / "train.yo").write_text("my own corpus")
    with pytest.raises(sl.InputError, match="is not the sample"):
        sl.write_sample(tmp_path)
    assert (tmp_path / "train.yo").read_text() == "my own corpus"


@pytest.mark.parametrize("command", ["translate", "summarize", "reply"])
def test_an_unfinished_output_outlives_the_next_try(tmp_path, capsys, command):
    (tmp_path / "in.txt").write_text("Hello\n")
    (tmp_path / "out.txt.partial").write_text("Hallo\n")
    assert seqlab(command, tmp_path / "no-model", tmp_path / "in.txt", "--output", tmp_path / "out.txt") == 2
    assert "unfinished" in capsys.readouterr().err
    assert (tmp_path / "out.txt.partial").read_text() == "Hallo\n"


def test_columns_may_be_positions(training, tmp_path):
    (tmp_path / "bare.tsv").write_text("".join(f"{de}\t{en}\n" for en, de in PAIRS[:3]), encoding="utf-8")
    assert seqlab(*training, "--train", tmp_path / "bare.tsv", "--columns", 1, 0, "--steps", 1) == 0
    assert sl.load_run(tmp_path / "run").history["rows"].tolist() == [3]


def test_a_packed_table_is_not_scored_as_text(tmp_path, capsys):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"en": "One", "yo": "Kan"}'))
    assert seqlab("score", tmp_path / "a.jsonl.gz", tmp_path / "b.txt") == 2
    assert "is a table" in capsys.readouterr().err


def test_training_holds_out_a_book_for_validation(tiny_folder, tmp_path):
    for code, words in {"en": "A dog", "de": "Ein Hund"}.items():
        (tmp_path / code).mkdir()
        for book, verses in {"MAT": 3, "MRK": 2}.items():
            lines = [
                f"\\id {book}",
                "\\c 1",
                "\\p",
                *(f"\\v {verse + 1} {words}." for verse in range(verses)),
            ]
            (tmp_path / code / f"{book}.SFM").write_text("\n".join(lines), encoding="utf-8")
    sides = [tmp_path / "en", tmp_path / "de"]
    command = ["train", "translation", "--model", tiny_folder("t5"), "--src-lang", "en", "--tgt-lang", "de"]
    command += ["--train", *sides, "--books", "NT,-MRK", "--valid", *sides, "--valid-books", "MRK"]
    assert main([*map(str, command), "--steps", "1", "--output-dir", str(tmp_path / "run")]) == 0
    run = sl.load_run(tmp_path / "run")
    assert (run.history["rows"].tolist(), len(run.outputs)) == ([3], 2)


def test_a_translator_keeps_the_decoding_flags_of_its_training(training, tmp_path, capsys):
    assert seqlab(*training, "--generation", "auto", "--num-beams", 2) == 2
    assert "Leave out --num-beams" in capsys.readouterr().err
    assert seqlab(*training, "--steps", 1, "--num-beams", 2, "--max-new-tokens", 7) == 0
    settings = sl.Translator(tmp_path / "run").generator({}).settings
    assert (settings.num_beams, settings.max_length) == (2, 8)
