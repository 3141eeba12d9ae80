import json

import pytest

from seqlab import InputError, compat

COLUMNS = "instruction input output instruction_zh input_zh output_zh question response system_prompt prompt"
ROW = {name: name for name in f"{COLUMNS} completion context answer abstract title color".split()}
ROW |= {"description": "Sky: pale: blue ", "text": " text "}


def said(mapped):
    return [(turn["input"], turn["output"]) for turn in mapped["conversation"]]


def sharegpt(*messages):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in messages]}


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "system"),
    [
        ("default", "input", "output", ""),
        ("alpaca", "instruction\ninput", "output", ""),
        ("alpaca_zh", "instruction_zh\ninput_zh", "output_zh", ""),
        ("openorca", "question", "response", "system_prompt"),
        ("stack_exchange", "question", "response", ""),
        ("code_alpaca", "prompt", "completion", "code"),
        ("tiny_codes", "prompt", "response", "code"),
        ("sql", "context\nquestion", "answer", "SQL"),
        ("arxiv", "abstract", "title", "title"),
        ("colors", "pale: blue", "color", "colour"),
        ("medical", "instruction\ninput", "output", "医生"),
        ("law_reference", "question", "answer", "律师"),
        ("crime_kg_assitant", "input", "output", "律师"),
        ("pretrain", "", "text", ""),
    ],
)
def test_one_turn(name, prompt, answer, system):
    [turn] = getattr(compat, f"{name}_map_fn")(ROW)["conversation"]
    assert (turn["input"], turn["output"]) == (prompt, answer)
    assert system in turn["system"] if system else "system" not in turn


def test_alpaca_keeps_the_newline_and_drops_no_output():
    assert said(compat.alpaca_map_fn({"instruction": "a", "input": "", "output": "b"})) == [("a\n", "b")]
    assert said(compat.alpaca_map_fn(ROW | {"output": "<nooutput>"})) == []


def test_openai():
    roles = ["assistant", "system", "system", "user", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    messages[7]["loss"] = "False"
    assert compat.openai_map_fn({"messages": messages})["conversation"] == [
        {"system": "2", "input": "34", "output": "5", "output_with_loss": True},
        {"system": "", "input": "6", "output": "7", "output_with_loss": False},
    ]
    with pytest.raises(InputError, match="Unknown role 'tool'"):
        compat.openai_map_fn({"messages": [{"role": "tool", "content": ""}]})


def test_sharegpt_and_llava():
    row = sharegpt(
        ("gpt", "Hi"), ("human", " What?\n<image>"), ("gpt", "A cat"), ("human", "Sure?"), ("gpt", "Yes")
    )
    assert said(compat.llava_map_fn(row)) == [("<image>\nWhat?", "A cat"), ("Sure?", "Yes")]
    assert said(compat.wizardlm_map_fn(row)) == [(" What?\n<image>", "A cat"), ("Sure?", "Yes")]
    with pytest.raises(InputError, match="has no <image>"):
        compat.llava_image_only_map_fn(row)
    del row["conversations"][3:]
    assert said(compat.llava_image_only_map_fn(row)) == [("<image>", "A cat")]


@pytest.mark.parametrize(
    ("text", "turns"),
    [
        ("### Human: Hi### Assistant: Yo### Human: Bye", [("Hi", "Yo")]),
        ("Human: Hi### Assistant: Yo\n### Plan\nRest.", [("Hi", "Yo\n### Plan\nRest.")]),
        ("### Human: Hi### Human: Hello?### Assistant: Yo", []),
    ],
)
def test_oasst1(text, turns):
    assert said(compat.oasst1_map_fn({"text": text})) == turns


def test_msagent():
    call = (
        'Look.<|startofthink|>```JSON\n{"api_name": "sky", "parameters": {"at": "北京"}}\n```<|endofthink|>'
    )
    row = sharegpt(
        ("system", 'Tools {not json} 1. {"name": "sky", "description": "The weather"}'),
        ("user", "Rain?"),
        ("assistant", f'{call}\n\n<|startofexec|>```JSON\n{{"rain": 0}}\n```<|endofexec|>\nNo.'),
        ("user", "Thanks"),
        ("assistant", "Welcome."),
    )
    mapped = compat.msagent_react_map_fn(row)
    assert said(mapped) == [
        ("Rain?", 'Thought:Look.\nAction:sky\nAction Input:{"at": "北京"}\n'),
        ("", "Final Answer:No.\n"),
        ("Thanks", "Final Answer:Welcome.\n"),
    ]
    tools, result, _ = (turn["system"] for turn in mapped["conversation"])
    assert "The weather" in tools and "not json" not in tools and result == 'Response:{"rain": 0}\n'
    for spell in (json.dumps, repr):
        assert compat.msagent_react_map_fn({"conversations": spell(row["conversations"])}) == mapped


def test_msagent_executes_nothing(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    answers = [f"<|startofthink|>{call}<|endofthink|>" for call in (code, "{", "{}", "[]")] + [
        "<|startofthink|>"
    ]
    for row in [
        {"conversations": code},
        *(sharegpt(("user", "Go"), ("assistant", each)) for each in answers),
    ]:
        assert compat.msagent_react_map_fn(row) == {"conversation": []}
    assert not list(tmp_path.iterdir())
