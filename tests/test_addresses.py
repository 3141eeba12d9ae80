"""An example has one address, whoever names it."""

import json
import pickle
import re

import datasets
import pandas as pd
import pytest
from tiny_chat import counting, tiny_chat_task
from tiny_encoders import config_of, tokenizer_of
from tiny_models import PAIRS
from widget_driver import Driver

import seqlab as sl
from seqlab.corpora.addresses import Address, AddressBook, Origin, address_text, addresses_text
from seqlab.corpora.origins import addressed_rows

LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}
ROWS = [{"en": english, "de": german} for english, german in PAIRS[:6]]
FLAWED = [*ROWS[:3], {"en": "Nothing.", "de": ""}, *ROWS[3:]]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    with open(name, "w", encoding="utf-8") as file:  # noqa: PTH123
        file.write(text)


def as_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def in_two_files(rows):
    write("a.jsonl", as_lines(rows[:2]))
    write("b.jsonl", as_lines(rows[2:]))


WRITERS = {
    "c.json, line 14": ("c.json", lambda rows: write("c.json", json.dumps(rows, indent=2))),
    "c.json, record 4": ("c.json", lambda rows: write("c.json", json.dumps(rows))),
    "w.json, record 4": ("w.json", lambda rows: write("w.json", json.dumps({"data": rows}, indent=2))),
    "c.jsonl, line 5": ("c.jsonl", lambda rows: write("c.jsonl", "\n" + as_lines(rows))),
    "b.jsonl, line 2": ("*.jsonl", in_two_files),
    "c.csv, line 5": ("c.csv", lambda rows: pd.DataFrame(rows).to_csv("c.csv", index=False)),
    "c.parquet, row 4": ("c.parquet", lambda rows: pd.DataFrame(rows).to_parquet("c.parquet")),
    "c.xlsx#Sheet1, row 5": ("c.xlsx", lambda rows: pd.DataFrame(rows).to_excel("c.xlsx", index=False)),
}


def addresses(dataset):
    return [address_text(row["line"]) for rows in addressed_rows(dataset) for row in rows]


@pytest.mark.parametrize("address", WRITERS)
def test_the_report_the_audit_and_the_viewer_give_one_address(tiny_folder, address):
    source, save = WRITERS[address]
    save(FLAWED)
    pairs = sl.read_parallel(source, **LANGUAGES)
    task, audit = sl.Translation(tiny_folder("t5"), pairs, **LANGUAGES), sl.audit(pairs)
    assert f"empty target ({address})." in repr(task.report)
    assert f"{address} empty target Nothing." in Driver(sl.BatchViewer(task)).text
    assert address in repr(audit) and address in list(audit.findings().address)
    batch = next(task.updates(batch_tokens=999, seed=0, epoch=0))
    assert sorted(map(address_text, batch.all_lines())) == sorted(set(addresses(pairs)) - {address})
    assert sorted(batch.lines) == sorted(batch.all_lines())


@pytest.mark.parametrize("address", [each for each in WRITERS if "json" in each])
def test_an_error_gives_that_address_too(address):
    source, save = WRITERS[address]
    save([*ROWS[:3], {"en": "Yes.", "de": True}])
    with pytest.raises(sl.InputError, match=re.escape(f"{address}, holds True")):
        sl.read_parallel(source, **LANGUAGES)


def test_addresses_follow_the_rows_and_are_never_wrong(tmp_path):
    in_two_files(ROWS)
    write("c.json", json.dumps(ROWS))
    one, several = (sl.read_parallel(each, **LANGUAGES) for each in ("c.json", "*.jsonl"))
    one.select([4, 1]).map(lambda row: row).save_to_disk("kept")
    assert addresses(datasets.load_from_disk("kept")) == ["c.json, record 5", "c.json, record 2"]
    assert addresses(sl.audit(several).clean()) == addresses(several)
    assert addresses(sl.read_parallel(several, **LANGUAGES)) == addresses(several)
    assert set(addresses(sl.split(one, valid=2, test=1)["valid"])) < set(addresses(one))
    joined = datasets.concatenate_datasets([one, sl.read_parallel("a.jsonl", **LANGUAGES)])
    assert addresses(joined)[-1] == "line 2"


def test_the_audit_names_the_file_of_the_side_at_fault():
    write("t.en", "".join(row["en"] + "\n" for row in FLAWED))
    write("t.de", "".join(row["de"] + "\n" for row in FLAWED))
    for audit in (
        sl.audit("t.en", "t.de", **LANGUAGES),
        sl.audit(sl.read_parallel("t.en", "t.de", **LANGUAGES)),
    ):
        assert list(audit.findings("empty").address) == ["t.de, line 4"]
    assert sl.audit("t.en", "t.de", keep_lines=["t.de:4"], **LANGUAGES).dropped == {}


def test_a_cut_marks_only_the_row_of_its_own_file(tiny_folder):
    write("a.jsonl", as_lines([{"en": "The dog. " * 30, "de": "Hund"}]))
    write("b.jsonl", as_lines([{"en": "The dog. " * 20, "de": "Hund"}]))
    task = sl.Translation(tiny_folder("t5"), "*.jsonl", max_length=32, **LANGUAGES)
    text = Driver(sl.BatchViewer(task, batch_tokens=999)).text
    assert text.count("✂") == task.report.truncated == 2
    for cut in task.report.truncated_rows:
        assert f"{address_text(cut.line)} ✂ source truncated: {cut.tokens_lost} tokens lost" in text


@pytest.mark.parametrize("job", ["masked_lm", "denoising"])
def test_documents_keep_their_files(tiny_folder, job):
    write("a.txt", "The dog sleeps in the garden.\n")
    write("b.txt", "\nThe cat drinks milk.\n")
    if job == "masked_lm":
        task = sl.MaskedLM(config_of("bert"), "*.txt", tokenizer=tokenizer_of("bert"), max_length=32)
    else:
        task = sl.Denoising(tiny_folder("t5"), "*.txt", max_length=32, across_documents=False)
    assert "empty (b.txt, line 1)" in repr(task.report)
    lines = [line for batch in task.updates(batch_tokens=999, seed=0, epoch=0) for line in batch.all_lines()]
    assert set(map(address_text, lines)) == {"a.txt, line 1", "b.txt, line 2"}


def test_packed_conversations_keep_their_files_and_a_cache_does_not_mix_them_up(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLAB_CACHE", str(tmp_path / "cache"))
    rows = [*counting(2), {"messages": [{"role": "user", "content": "Anyone?"}]}]
    for name in ("first.jsonl", "second.jsonl"):
        write(name, as_lines(rows))
        assert f"no answer ({name}, line 3)" in repr(tiny_chat_task(name, cache=True).report)
    task = tiny_chat_task("*.jsonl", max_length=512)
    assert "(first.jsonl, line 3; second.jsonl, line 3)" in repr(task.report)
    text = Driver(sl.BatchViewer(task, batch_tokens=999)).text
    assert all(f"{name}.jsonl, line {line}" in text for name in ("first", "second") for line in (1, 2))


def test_a_saved_model_names_files_without_their_folders(tiny_folder, tmp_path):
    write("c.jsonl", as_lines(FLAWED))
    options = {"valid": tmp_path / "c.jsonl", "generation": {"max_new_tokens": 2}, **LANGUAGES}
    run = sl.train(sl.Translation(tiny_folder("t5"), tmp_path / "c.jsonl", **options), "run", steps=1)
    assert "c.jsonl, line 1" in list(run.outputs.address)
    for name in ("README.md", "training.json"):
        text = (run.model_dir / name).read_text(encoding="utf-8")
        assert "c.jsonl, line" in text and str(tmp_path / "c.jsonl") not in text


def test_an_address_is_a_number_that_keeps_its_origin():
    lines = [Address(2**39, Origin("a")), 7, Address(3, Origin("b", "row")), Address(4, Origin("b", "row"))]
    book = AddressBook()
    codes = pickle.loads(pickle.dumps([book.code(line) for line in lines]))
    for same in (pickle.loads(pickle.dumps(lines)), [book.address(code) for code in codes]):
        assert addresses_text(same) == f"a, line {2**39}; line 7; b, rows 3, 4"
        assert json.dumps(same) == f"[{2**39}, 7, 3, 4]"
    assert addresses_text(lines, 1).endswith(" ...")
