"""What a record says beside its texts is honoured, refused or named."""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
from datasets import Dataset
from reading import read, save
from tiny_chat import chat, examples, tiny_chat_task, tiny_tokenizer

import seqlab as sl

ASK, GOOD, BAD = (
    chat("2+2?", "Four.")[0],
    *({"role": "assistant", "content": text} for text in ("Four.", "Five.")),
)


def trained_on(rows, **options):
    messages = (message for row in sl.read_conversations(rows, **options) for message in row["messages"])
    return [each["content"] for each in messages if each["role"] == "assistant" and each.get("loss", True)]


class TestConversations:
    @pytest.mark.parametrize(
        "row",
        [
            {"prompt": "2+2?", "chosen": "Four.", "rejected": "Five."},
            {"question": "2+2?", "chosen": "Four.", "rejected": "Five.", "response": "Five."},
            {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
            {"prompt": "2+2?", "messages": [ASK, BAD], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
            {
                "conversations": chat("Hi", "Hello.", "2+2?"),
                "chosen": {"from": "gpt", "value": "Four."},
                "rejected": BAD,
            },
            {
                "chosen": "\n\nHuman: 2+2?\n\nAssistant: Four.",
                "rejected": "\n\nHuman: 2+2?\n\nAssistant: Five.",
            },
        ],
    )
    def test_only_the_chosen_answer_is_taught(self, row, said):
        assert trained_on([row]) == ["Four."] and "read only the chosen answer of 1 row" in said()

    @pytest.mark.parametrize(
        "flag", [{"label": False}, {"kto_tag": "FALSE"}, {"weight": 0}, {"rejected": True}]
    )
    def test_a_row_marked_as_bad_is_not_taught(self, flag, said):
        rows = [{"messages": [ASK, GOOD], "label": True}, {"messages": [ASK, BAD]} | flag]
        assert trained_on(rows) == ["Four."] and "nothing is trained on in 1 row" in said()
        assert trained_on(rows, ignore=list(flag)) == ["Four.", "Five."]
        assert trained_on([{"q": "2+2?", "a": "Five."} | flag], mapping={"user": "q", "assistant": "a"}) == []

    @pytest.mark.parametrize(
        "flag", [{"training": False}, {"loss_weight": 0.0}, {"train_detail": [{"train": False}]}]
    )
    def test_loss_flags_are_honoured(self, flag):
        assert trained_on([{"messages": [ASK, BAD | flag, ASK, GOOD]}]) == ["Four."]

    @pytest.mark.parametrize(
        "row",
        [
            {"messages": [ASK, GOOD | {"train_detail": [{"train": False}, {"train": True}]}]},
            {"messages": [ASK, GOOD | {"loss_weight": 0.5}]},
            {"messages": [ASK, GOOD], "weight": 2},
            {"messages": [ASK, GOOD], "label": 0},
        ],
    )
    def test_what_cannot_be_honoured_is_refused(self, row):
        with pytest.raises(sl.InputError, match=r"row 1,.*ignore="):
            sl.read_conversations([row])
        assert trained_on([row], ignore=["train_detail", "loss_weight", "weight", "label"]) == ["Four."]

    @pytest.mark.parametrize(
        "row",
        [
            {"messages": [ASK, GOOD], "audios": ["1.mp3"]},
            {"messages": [ASK | {"content": [{"type": "video_url", "video_url": {"url": "1.mp4"}}]}, GOOD]},
        ],
    )
    def test_media_are_refused_by_the_task(self, row):
        with pytest.raises(sl.InputError, match="a sound or a video"):
            tiny_chat_task([row])

    @pytest.mark.parametrize("key", ["text", "value"])
    def test_parts_are_read_by_their_type(self, key):
        parts = [{"type": "reasoning", key: "Add them."}, {"type": "text", key: "Four."}]
        [row] = sl.read_conversations([{"messages": [ASK, GOOD | {"content": parts}]}])
        assert row["messages"][1] == GOOD | {"reasoning_content": "Add them."}

    def test_unused_fields_are_named_once(self, tmp_path, said):
        for name in "ab":
            save(
                tmp_path / f"{name}.jsonl",
                json.dumps({"messages": [ASK, GOOD | {"rating": 3}], "topic": "sums"}),
            )
        sl.read_conversations(tmp_path / "*.jsonl")
        assert said().count("not using") == 1 and "'rating', 'topic'" in said()

    def test_lists_as_pandas_writes_them(self, tmp_path):
        pd.DataFrame({"prompt": [[ASK]], "completion": [[GOOD]]}).to_csv(tmp_path / "a.csv")
        pd.DataFrame({"messages": [json.dumps([ASK, GOOD])]}).to_csv(tmp_path / "b.csv", index=False)
        for name in ("a.csv", "b.csv"):
            assert [row["messages"] for row in sl.read_conversations(tmp_path / name)] == [[ASK, GOOD]]
        with pytest.raises(sl.InputError, match="to_json"):
            sl.read_conversations([{"messages": f"[{ASK}\n {GOOD}]"}])

    def test_indentation_is_kept(self, tmp_path):
        table = 'prompt,completion\ndef f():,"    a\n    b"\ndef g():,    c\n'
        assert trained_on(save(tmp_path / "a.csv", table)) == ["    a\n    b", "    c"]
        assert trained_on(save(tmp_path / "a.csv", "prompt,  completion\nHi,      Hello\n")) == ["Hello"]

    def test_arrows_nulls_are_never_taught(self, tmp_path):
        calls = [{"name": "f", "arguments": arguments} for arguments in ({"town": "Moshi"}, {"n": "2"})]
        rows = [{"messages": [ASK | {"tool_calls": None}, GOOD | {"tool_calls": [call]}]} for call in calls]
        expected = sl.read_conversations(rows).to_list()
        pd.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
        dataset = Dataset.from_pandas(pd.read_parquet(tmp_path / "a.parquet"))
        dataset.to_json(tmp_path / "a.jsonl")
        assert '"n":null' in (tmp_path / "a.jsonl").read_text()
        for source in (tmp_path / "a.parquet", tmp_path / "a.jsonl", dataset.to_iterable_dataset()):
            assert sl.read_conversations(source).to_list() == expected

    def test_a_template_that_takes_arguments_as_text(self):
        template = (Path(find_spec("trl").origin).with_name("chat_templates") / "deepseekv3.jinja").read_text(
            "utf-8"
        )
        tokenizer = tiny_tokenizer(template)
        call = {"type": "function", "function": {"name": "rain", "arguments": '{"town":"Moshi"}'}}
        messages = [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}]
        task = tiny_chat_task([{"messages": messages}], tokenizer=tokenizer)
        [(ids, _)] = examples(task).values()
        assert list(ids) == tokenizer.apply_chat_template(messages).input_ids

    def test_a_refusal_shows_escapes_as_text(self):
        with pytest.raises(sl.InputError, match=r"⟨U\+001B⟩") as refusal:
            tiny_chat_task([{"messages": chat("\x1b[31mred\x07", "a"), "images": ["a.png"]}])
        assert not {"\x1b", "\x07"} & set(str(refusal.value) + str(sl.InputError("\x1b]0;a\x07")))


class TestPairs:
    @pytest.mark.parametrize("writer", ["csv", "excel", "parquet", "json"])
    def test_weights_are_honoured_or_refused(self, tmp_path, said, writer):
        path = tmp_path / f"a.{writer.replace('excel', 'xlsx')}"
        frame = pd.DataFrame({"en": ["a", "b"], "sw": ["x", "y"], "Weight": [1, 0], "topic": "farm"})
        getattr(frame, f"to_{writer}")(path)
        assert read(path) == [("a", "x")] and "left out 1 row whose 'weight' is 0" in said()
        assert said().count("not using the field 'topic'") == 1
        getattr(frame.assign(Weight=[1, 0.5]), f"to_{writer}")(path)
        with pytest.raises(sl.InputError, match=r'0\.5.*ignore=\["weight"\]'):
            read(path)
        assert len(read(path, ignore="weight")) == 2

    def test_stated_languages(self, said):
        directions = [
            ("en", "swh", "Rain", "Mvua"),
            ("sw", "en", "Jua", "Sun"),
            ("en", "fr", "Rain", "Pluie"),
        ]
        rows = [
            dict(zip(("source_lang", "target_lang", "source", "target"), each, strict=True))
            for each in directions
        ]
        assert read(rows) == [("Rain", "Mvua")] and said().count("left out 1 row") == 2
        assert read(rows, columns=("target", "source")) == [("Sun", "Jua")]
        with pytest.raises(sl.InputError, match="No row is left"):
            read(rows, tgt_lang="de")

    def test_a_field_that_comes_late_counts(self):
        assert len(read([{"en": "a", "sw": "x"}] * 99 + [{"en": "b", "sw": "y", "label": False}])) == 99

    def test_an_open_quotation_mark_is_announced(self, tmp_path, said):
        assert len(read(save(tmp_path / "a.csv", 'en,sw\n"One\ntwo",Moja\n'))) == 1 and not said()
        read(save(tmp_path / "a.csv", 'en,sw\n"Come,Njoo\nSit,Kaa\nEat.",Kula.\n'))
        assert "left open" in said() and "line 2" in said()

    def test_a_second_header_in_another_order_is_refused(self, tmp_path):
        with pytest.raises(sl.InputError, match="line 3, is a second header"):
            read(save(tmp_path / "a.csv", "en,sw\ndog,mbwa\nSW,EN\npaka,cat\n"))


def test_a_column_added_to_a_readers_dataset_is_honoured_by_the_task(tiny_folder, said):
    rows, languages = [("a", "b"), ("c", "d"), ("e", "f")], {"src_lang": "en", "tgt_lang": "de"}
    for job, corpus in (
        (partial(sl.Translation, **languages), sl.read_parallel(rows, **languages)),
        (sl.Summarization, sl.read_summaries(rows)),
    ):
        task = job(tiny_folder("t5"), corpus.add_column("weight", [1, 0, 1]).add_column("note", ["x"] * 3))
        assert sorted(next(task.updates(batch_tokens=999, seed=0, epoch=0)).lines) == [1, 3]
        with pytest.raises(sl.InputError, match=r"line 2, has the weight .*remove_columns\('weight'\)"):
            job(tiny_folder("t5"), corpus.add_column("weight", [1, 0.5, 1]))
    assert said().count("left out 1 row") == said().count("not using the field 'note'") == 2
