import json

import pytest

import seqlab as sl
from seqlab.cli.main import main

OUTPUTS = ["The cats sat on the mat.", "", "Dogs run fast in the park."]
REFERENCES = [["The cat is on the mat.", "A cat sat."], ["Birds sing."], ["Dogs run in the park."]]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "out.txt").write_text("\r\n".join(OUTPUTS), encoding="utf-8-sig")
    (tmp_path / "a.txt").write_text("".join(f"{row[0]}\n" for row in REFERENCES))
    (tmp_path / "b.txt").write_text("A cat sat.\n\n\n")
    (tmp_path / "short.txt").write_text("A cat sat.\n")
    (tmp_path / "test.jsonl").write_text('{"document": "A cat sat.", "summary": "Cat."}')
    (tmp_path / "empty.txt").write_text("")


@pytest.mark.parametrize(
    ("flags", "scorer", "options"),
    [
        ("", "rouge", {}),
        ("--stem", "rouge", {"stem": True}),
        ("--metric chrf", "translation_scores", {}),
        ("--metric bleu --tokenize char", "translation_scores", {"tokenize": "char"}),
    ],
)
def test_files_score_as_lists_do(flags, scorer, options, capsys):
    expected = getattr(sl, scorer)(OUTPUTS, REFERENCES, **options)
    command = ["score", "out.txt", "a.txt", "b.txt", *flags.split()]
    assert main(command) == 0
    assert capsys.readouterr().out == f"{expected}\n"
    assert main([*command, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {**expected, "signatures": expected.signatures}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out.txt a.txt short.txt", "out.txt has 3 lines and short.txt has 1"),
        ("empty.txt empty.txt", "nothing to score"),
        ("out.txt missing.txt", "no file missing.txt"),
        ("out.txt test.jsonl", "is a table"),
        ("out.txt a.txt --metric chrf --stem", "--stem applies only to ROUGE"),
        ("out.txt a.txt --tokenize zh", "--tokenize applies only to BLEU"),
    ],
)
def test_mistakes_get_one_message(arguments, message, capsys):
    assert main(["score", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
