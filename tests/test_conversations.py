import json

import pandas as pd
import pytest
from datasets import Dataset, DatasetDict

import seqlab as sl

HI = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
PAIR = {"prompt": "Hi", "completion": "Yo"}


def write(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return folder / name


def said(dataset, row=0):
    return [(message["role"], message["content"]) for message in dataset[row]["messages"]]


def test_every_real_file_reads(data):
    found = {path.name: sl.read_conversations(path) for path in (data / "chat").iterdir()}
    trees = found.pop("oasst1_messages.jsonl")
    assert {name: (len(rows), rows.info.description) for name, rows in found.items()} == {
        "alpaca.json": (999, "Alpaca"),
        "dolly.jsonl": (100, "Dolly"),
        "llava_multi_image.json": (2, "LLaVA"),
        "llava_single_image.json": (4, "LLaVA and ShareGPT"),
        "messages_gsm8k.jsonl": (200, "OpenAI messages"),
        "messages_image.json": (6, "OpenAI messages"),
        "messages_tools.jsonl": (86, "OpenAI messages"),
        "oasst1_as_guanaco.jsonl": (len(trees), "Guanaco"),
        "oasst1_as_sharegpt.jsonl": (len(trees), "ShareGPT"),
        "sharegpt_tools.json": (150, "ShareGPT"),
    }
    assert trees.info.description == "OASST trees"
    for name, calling in (("messages_tools.jsonl", 36), ("sharegpt_tools.json", 77)):
        assert sum(any("tool_calls" in each for each in row["messages"]) for row in found[name]) == calling
    assert all(row["images"] for row in found["messages_image.json"])


@pytest.mark.parametrize(
    ("row", "layout"),
    [
        ({"instruction": "Hi", "input": "", "output": "Yo"}, "Alpaca"),
        ({"Instruction": "Hi", "context": None, "Response": "Yo", "category": "x"}, "Dolly"),
        (PAIR, "prompt/completion"),
        ({"prompt": HI[:1], "completion": HI[1:]}, "prompt/completion"),
        ({"messages": HI}, "OpenAI messages"),
        ({"messages": json.dumps(HI)}, "OpenAI messages"),
        ({"messages": [HI[0] | {"content": [{"type": "text", "text": "Hi"}]}, HI[1]]}, "OpenAI messages"),
        (HI, "OpenAI messages"),
        ({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}, "ShareGPT"),
        ({"text": "### Human: Hi### Assistant: Yo"}, "Guanaco"),
        ({"conversation": [{"system": "", "input": "Hi", "output": "Yo"}]}, "XTuner"),
    ],
)
def test_a_layout_in_every_container(row, layout, tmp_path, capsys):
    (tmp_path / "array.json").write_text(json.dumps([row, row], indent=1), encoding="utf-8-sig")
    sources = [write(tmp_path, [row, row]), tmp_path / "array.json", [row, row]]
    if isinstance(row, dict):
        sources.append(pd.DataFrame([row, row]))
    if isinstance(row, dict) and '"type"' not in json.dumps(
        row
    ):  # Arrow cannot mix texts with lists of parts
        sources.append(Dataset.from_list([row, row]))
    for source in sources:
        dataset = sl.read_conversations(source)
        lines = [2, 3 + json.dumps(row, indent=1).count("\n")] if source is sources[1] else [1, 2]
        assert (list(dataset["messages"]), list(dataset["line"])) == ([HI, HI], lines)
        assert f"read 2 conversations as {layout}." in capsys.readouterr().err


def test_tables(tmp_path):
    table = pd.DataFrame([{"instruction": "Add,\nplease", "input": "1 + 2", "output": "3.10"}])
    table.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="utf-8-sig")
    table.to_parquet(tmp_path / "a.parquet")
    for name in ("a.csv", "a.parquet"):
        assert said(sl.read_conversations(tmp_path / name)) == [
            ("user", "Add,\nplease\n\n1 + 2"),
            ("assistant", "3.10"),
        ]


def test_tool_calls_of_either_layout_come_out_alike():
    call, tool = {"name": "add", "arguments": {"a": 1}}, {"name": "add", "description": "Adds"}
    spelled = {"type": "function", "function": call | {"arguments": '{"a": 1}'}}
    openai = {
        "messages": [
            HI[0],
            {"role": "assistant", "content": None, "tool_calls": [spelled]},
            {"role": "tool", "content": "1"},
        ],
        "tools": [{"type": "function", "function": tool}],
    }
    turns = [("human", "Hi"), ("function_call", json.dumps(call)), ("observation", "1")]
    sharegpt = {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps([tool])}
    one, other = sl.read_conversations([openai, sharegpt])
    assert one | {"line": 2} == other
    assert one["messages"][1]["tool_calls"] == [{"type": "function", "function": call}]
    assert one["tools"] == openai["tools"]


def test_a_flag_stays_with_its_own_message():
    rows = Dataset.from_list([{"messages": [HI[0], HI[1] | {"weight": 0}, *HI]}])
    assert [each.get("loss") for each in sl.read_conversations(rows)[0]["messages"]] == [
        None,
        False,
        None,
        None,
    ]


def test_a_tree_gives_its_best_ranked_path(capsys):
    def node(name, parent, role, rank=None, **more):
        return {"message_id": name, "parent_id": parent, "role": role, "text": name, "rank": rank, **more}

    rows = [
        node("worse", "root", "assistant", 2),
        node("root", None, "prompter"),
        node("better", "root", "assistant", 1),
    ]
    rows += [node("gone", "root", "assistant", 0, deleted=True), node("unanswered", "better", "prompter")]
    assert said(sl.read_conversations(rows)) == [("user", "root"), ("assistant", "better")]
    assert "leaves out 3 of 5 messages" in capsys.readouterr().err
    whole = {"message_tree_id": "t", "prompt": rows[1] | {"replies": [rows[0], rows[2]]}}
    assert said(sl.read_conversations([whole])) == [("user", "root"), ("assistant", "better")]


def test_mappings_and_renaming():
    rows = [{"q": "Hi", "a": "Yo", "more": "there"}]
    for options in (
        {"mapping": {"user": "q", "assistant": "a"}},
        {"mapping": lambda row: [row["q"], row["a"]]},
        {"rename": {"q": "prompt", "a": "completion"}},
        {"rename": {"q": "x"}, "mapping": {"user": "x", "assistant": "a"}},
    ):
        assert sl.read_conversations(rows, **options)[0]["messages"] == HI
    joined = sl.read_conversations(rows, mapping={"system": "a", "user": ["q", "more"], "assistant": "a"})
    assert said(joined) == [("system", "Yo"), ("user", "Hi\n\nthere"), ("assistant", "Yo")]


def test_splits(tmp_path):
    splits, folder = {"train": [PAIR] * 2, "test": [PAIR]}, tmp_path / "folder"
    folder.mkdir()
    for name, rows in splits.items():
        write(folder, rows, f"{name}.jsonl")
    datasets = DatasetDict({name: Dataset.from_list(rows) for name, rows in splits.items()})
    for source in (folder, datasets, write(tmp_path, [splits], "both.json")):
        assert [len(sl.read_conversations(source, split=name)) for name in (None, "test")] == [2, 1]
        with pytest.raises(sl.InputError, match="Did you mean 'test'"):
            sl.read_conversations(source, split="tset")


def test_a_sample_follows_its_seed_and_keeps_its_lines():
    first, again, other = (
        list(sl.read_conversations([PAIR] * 50, sample=5, seed=seed)["line"]) for seed in (1, 1, 2)
    )
    assert first == again == sorted(set(first)) != other and len(first) == 5
    assert len(sl.read_conversations([PAIR] * 3, sample=5)) == 3


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"q": "Hi"}, "no known layout"),
        ({"messages": [{"role": "narrator", "content": "Hi"}]}, "has the role 'narrator'"),
        ({"messages": "Hi"}, "Give a list"),
        ({"messages": [HI[1] | {"loss": "maybe"}]}, "loss flag 'maybe'"),
        ({"messages": [{"from": "function_call", "value": "add(1)"}]}, "tool calls"),
        ({"messages": [{"role": "user", "content": [{"type": "tool_use"}]}]}, "not text"),
        ({"prompt": "\ud83d", "completion": "Yo"}, "surrogate|half"),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(sl.InputError, match=rf"rows.jsonl, \w+ 2, .*({message})"):
        sl.read_conversations(write(tmp_path, [PAIR, row]))


def test_a_call_gets_no_arguments_from_other_rows(tmp_path):
    def row(**arguments):
        call = {"function": {"name": "look_up", "arguments": arguments}}
        return {"messages": [HI[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}

    table = Dataset.from_list([row(city="Paris"), row(symbol="X")])
    for number in range(2):
        table.to_parquet(tmp_path / f"train-0000{number}-of-00002.parquet")
    for source, times in ((table, 1), (tmp_path, 2)):
        calls = [answer["tool_calls"][0] for _, answer in sl.read_conversations(source)["messages"]]
        assert [call["function"]["arguments"] for call in calls] == [
            {"city": "Paris"},
            {"symbol": "X"},
        ] * times


def test_no_prompt_or_image_is_lost_in_silence():
    row = {"prompt": "Q", "input": "more", "output": "A", "image": "a.png"}
    with pytest.raises(sl.InputError, match="both 'prompt' and 'input'"):
        sl.read_conversations([row])
    [read] = sl.read_conversations([row], mapping={"user": ["prompt", "input"], "assistant": "output"})
    assert (read["messages"][0]["content"], read["images"]) == ("Q\n\nmore", ["a.png"])


def test_messages_in_a_cell_are_messages():
    row = {"prompt": json.dumps(HI[:1]), "completion": json.dumps(HI[1:])}
    assert sl.read_conversations([row])[0]["messages"] == HI
