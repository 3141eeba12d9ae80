"""Labels under real models' templates, which TRL ships, with tiny tokenizers."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chat import CHATML, chat, examples, taught, tiny_chat_task, tiny_model, tiny_tokenizer
from transformers import AddedToken, AutoTokenizer

import seqlab as sl
from seqlab.vocab.chat_templates import _STYLES

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")
ENDS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "gemma": "<end_of_turn>",
    "gemma3": "<end_of_turn>",
    "mistral": "</s>",
    "mistral_v3": "</s>",
    "mistral_medium_3_5": "</s>",
    "phi3": "<|end|>",
    "phi3_5": "<|end|>",
    "phi4": "<|im_end|>",
    "smollm2": "<|im_end|>",
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "add",
            "description": "Adds",
            "parameters": {"type": "object", "properties": {}},
        },
    }
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CALLING = [
    *chat("Sum?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "RESULT", "tool_call_id": "abcdefghi"},
    {"role": "assistant", "content": "One."},
]


@cache
def parts(name):
    tokenizer = tiny_tokenizer((TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8"))
    return {"tokenizer": tokenizer, "model": tiny_model(tokenizer), "pack": False}


def checked(name, messages, tools=None, **options):
    """The taught stretches of a conversation, whose ids are seen to be the template's own."""
    task = tiny_chat_task([{"messages": messages, "tools": tools}], **parts(name), **options)
    assert examples(task)[1][0] == task.tokenizer.apply_chat_template(messages, tools).input_ids
    return taught(task)


@pytest.mark.parametrize(("name", "end"), ENDS.items())
def test_only_answers_and_their_ends_are_taught(name, end):
    stretches = checked(name, chat("Say: one two", "one two", "You said one two", "B"))
    assert [each.lstrip() for each in stretches] == [f"one two{end}", f"B{end}"]


@pytest.mark.parametrize("name", [*ENDS, "qwen3"])
def test_the_prompt_of_inference_is_what_comes_before_the_labels(name):
    task = tiny_chat_task([chat("Count", "one")], **parts(name))
    ids, labels = examples(task)[1]
    prompt = task.tokenizer.apply_chat_template(chat("Count"), add_generation_prompt=True, tokenize=False)
    assert task.tokenizer.decode(ids[: [label != -100 for label in labels].index(True)]) == prompt
    assert ids.count(task.tokenizer.bos_token_id) <= 1


@settings(max_examples=40)
@given(
    st.sampled_from(["llama3", "qwen2_5", "gemma", "phi3", "smollm2"]),
    st.lists(
        st.lists(st.sampled_from([*"a {}\n1é😀", "one", "assistant", "user\n"]), min_size=1)
        .map("".join)
        .filter(str.strip),
        min_size=4,
        max_size=4,
    ),
)
def test_any_text_is_taught_whole(name, texts):
    stretches = checked(name, chat(*texts))
    assert [each.removesuffix(ENDS[name]).strip() for each in stretches] == [
        text.strip() for text in texts[1::2]
    ]
    assert all(each.endswith(ENDS[name]) for each in stretches)


def test_an_answers_spaces_are_its_own():
    assert taught(tiny_chat_task([chat("A ", "A ", "B", " B")])) == ["A <|im_end|>", " B<|im_end|>"]


def test_qwen_drops_earlier_reasoning_and_the_last_is_taught():
    messages = chat("Why?", "<think>\nHm\n</think>\n\nSo", "So", "<think>\nWell\n</think>\n\nYes")
    expected = ["So<|im_end|>", "<think>\nWell\n</think>\n\nYes<|im_end|>"]
    assert checked("qwen3", messages) == expected
    messages[3] |= {"content": "Yes", "reasoning_content": "Well"}
    assert checked("qwen3", messages) == expected
    assert "leaves out reasoning" in str(tiny_chat_task([messages], **parts("qwen3")).report)
    options = {"template_options": {"enable_thinking": False}}
    assert checked("qwen3", chat("Why?", "So"), **options) == ["So<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'),
        ("llama3_1", '{"name": "add", "parameters": {"a": 1}}'),
        ("mistral_medium_3_5", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
    ],
)
def test_a_tool_call_is_taught_and_its_result_is_not(name, call):
    assert [each.lstrip() for each in checked(name, CALLING, TOOLS)] == [
        call + ENDS[name],
        f"One.{ENDS[name]}",
    ]


def test_words_that_merge_with_the_template_are_taught():
    """SentencePiece joins the space after [/INST] to the answer's first word."""
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '[INST] ' + m.content + ' [/INST] ' if m.role == 'user' "
        "else m.content + eos_token }}{% endfor %}"
    )
    task = tiny_chat_task([chat("Hello there", "Hello there")], tokenizer=tokenizer)
    labels = [label for label in examples(task)[1][1] if label != -100]
    assert tokenizer.convert_ids_to_tokens(labels) == ["▁Hello", "▁there", "</s>"]


def test_options():
    messages = chat("a", "one", "b", "two", "c", "three")
    assert taught(tiny_chat_task([messages], loss="last")) == ["three<|im_end|>"]
    ids, labels = examples(tiny_chat_task([messages], loss="all"))[1]
    assert labels == [-100, *ids[1:]]
    messages[3]["loss"] = False
    assert taught(tiny_chat_task([messages])) == ["one<|im_end|>", "three<|im_end|>"]
    messages[1]["loss"] = True
    assert taught(tiny_chat_task([messages], loss="last")) == ["one<|im_end|>", "three<|im_end|>"]


@pytest.mark.parametrize("name", _STYLES)
def test_a_named_template_suits_a_base_model(name):
    base = tiny_tokenizer(None)
    task = tiny_chat_task([{"messages": CALLING, "tools": TOOLS}], tokenizer=base, template=name)
    call, answer = taught(task)
    end = answer.removeprefix("One.")
    assert call == f'<tool_call>\n{{"name": "add", "arguments": {{"a": 1}}}}\n</tool_call>{end}'
    assert task.tokenizer.convert_tokens_to_ids(end) in task.model.generation_config.eos_token_id
    assert len(task.tokenizer) == len(task.model.lm_head.weight) and base.chat_template is None


@pytest.mark.parametrize(
    ("template", "messages", "reason"),
    [
        (CHATML, CALLING, "leaves out a tool call"),
        (CHATML.replace("m.content", "m.content[:50]"), chat("Ask", "long " * 20), "rewrites a message"),
        (CHATML.replace("in messages", "in messages[-4:]"), chat(*"abcdef"), "leaves out a message"),
        (CHATML + "{{ messages[-1].content }}", chat("Ask", "Twice"), "writes an answer twice"),
        (
            (TEMPLATES / "gemma.jinja").read_text(),
            [{"role": "system", "content": "Be"}, *chat("a", "b")],
            "System role",
        ),
    ],
    ids=["calls", "cuts", "forgets", "repeats", "raises"],
)
def test_uncertain_labels_are_refused_with_the_row(template, messages, reason):
    with pytest.raises(
        sl.InputError, match=rf"line 1, .*{reason}.*\n{messages[0]['role']}: {messages[0]['content']}"
    ):
        tiny_chat_task([messages], tokenizer=tiny_tokenizer(template))


def test_a_header_that_swallows_spaces_bears_no_loss():
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_tokens(
        [AddedToken(f"<|{role}|>", rstrip=True, special=True) for role in ("user", "assistant", "end")]
    )
    tokenizer.chat_template = (TEMPLATES / "phi3.jinja").read_text(encoding="utf-8")
    assert taught(tiny_chat_task([chat("Count", " one two")], tokenizer=tokenizer)) == ["one two<|end|>"]


@pytest.mark.parametrize("name", _STYLES)
def test_there_is_one_bos_and_a_reply_starts_from_the_ids_of_training(name):
    base, read = tiny_tokenizer(None, add_bos_token=True), []
    assert base("a").input_ids[0] == base.bos_token_id
    task = tiny_chat_task([chat("Count", "one")], tokenizer=base, template=name)
    ids, labels = examples(task)[1]
    assert ids.count(base.bos_token_id) == 1
    responder = sl.Responder(task.model, tokenizer=task.tokenizer)
    task.model.get_input_embeddings().register_forward_hook(lambda _, given, __: read.append(given[0]))
    responder.reply(["Count"], max_new_tokens=1)
    assert read[0].tolist() == [ids[: [label != -100 for label in labels].index(True)]]
