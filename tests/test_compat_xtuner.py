import inspect
import json
import os
import re
import subprocess
import sys
from itertools import chain, pairwise
from pathlib import Path

import pytest
import torch
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from seqlab import InputError, compat
from seqlab.compat import PROMPT_TEMPLATE, Packer, default_collate_fn, process, template_map_fn_factory
from seqlab.models.loading import load_tokenizer


class Numbers:
    """A tokenizer of texts that spell their ids. a, b and c are 20, 21 and 22."""

    def __init__(self, bos=1, eos=2):
        self.bos_token_id, self.eos_token_id = bos, eos

    def encode(self, text, add_special_tokens):
        assert not add_special_tokens
        return [int(word) if word.isdigit() else ord(word) - 77 for word in re.findall(r"\d+|[abc]", text)]


TEMPLATE = {"SYSTEM": "12 {system} ", "INSTRUCTION": "10 {input} 11", "SEP": "14"}


def rows_of(*conversations):
    return Dataset.from_dict({"conversation": list(conversations)})


def tokenized(*rows):
    return Dataset.from_dict({"input_ids": list(rows), "labels": list(rows), "extra": list(range(len(rows)))})


def unpacked(dataset, **options):
    return process(
        dataset, **{"tokenizer": Numbers(), "max_length": 64, "pack_to_max_length": False} | options
    )


def spelled(row):
    """The ids, with a star on those that bear loss."""
    pairs = list(zip(row["input_ids"], row["labels"], strict=True))
    assert all(label in (index, -100) for index, label in pairs)
    return " ".join(f"{index}{'*' * (label >= 0)}" for index, label in pairs)


def test_both_functions_take_upstreams_arguments_in_order():
    order = (
        "dataset do_dataset_tokenization tokenizer max_length dataset_map_fn template_map_fn "
        "max_dataset_length split remove_unused_columns rename_maps shuffle_before_pack pack_to_max_length "
        "use_varlen_attn input_ids_with_output with_image_token map_num_proc seed"
    )
    for function in (compat.process, compat.process_hf_dataset):
        assert " ".join(inspect.signature(function).parameters) == order


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ({}, "1 12 24 10 20 11 21* 2* 14 1 10 22 11 23* 2* 14"),
        ({"SUFFIX": " 13", "SUFFIX_AS_EOS": True}, "1 12 24 10 20 11 21* 13* 14 10 22 11 23* 13* 14"),
        ({"SUFFIX": " 13"}, "1 12 24 10 20 11 21* 13* 2* 14 1 10 22 11 23* 13* 2* 14"),
    ],
)
def test_tokens_and_labels(ending, expected):
    turns = [{"system": "24", "input": "20", "output": "21"}, {"input": "22", "output": "23"}]
    config = {"type": template_map_fn_factory, "template": TEMPLATE | ending}
    dataset = unpacked(rows_of(turns), tokenizer={"type": Numbers}, template_map_fn=config)
    assert spelled(dataset[0]) == expected
    assert dataset.length == [dataset[0]["length"]] == [len(expected.split())]


def test_the_image_token():
    dataset = unpacked(rows_of([{"input": "a<image>b", "output": "c"}]), with_image_token=True)
    assert spelled(dataset[0]) == "1 20 -200 21 22* 2*"
    with pytest.raises(InputError, match=r"Row 0 .* 2 <image> markers"):
        unpacked(rows_of([{"input": "<image><image>", "output": "c"}]), with_image_token=True)


def test_prompts_alone():
    assert spelled(unpacked(rows_of([{"input": "a"}]), input_ids_with_output=False)[0]) == "1 20"
    with pytest.raises(InputError, match="one turn, not 2"):
        unpacked(rows_of([{"input": "a"}] * 2), input_ids_with_output=False)


def test_cut_and_dropped_rows_are_counted(capsys):
    conversations = [{"input": "5", "output": "6 7 8"}], [], [{"input": "5 5 5", "output": "6"}]
    assert list(map(spelled, unpacked(rows_of(*conversations), max_length=4))) == ["1 5 6* 7*"]
    told = "Dropped 1 row with an empty conversation. Dropped 1 row with no token to train on. "
    told += "Truncated 1 row to 4"
    assert told in capsys.readouterr().err
    assert process(rows_of(conversations[2]), True, Numbers(), 4).length == []


def test_a_long_run_of_empty_conversations_does_not_settle_the_types():
    rows = Dataset.from_dict({"instruction": ["a"] * 1002, "output": ["<nooutput>"] * 1001 + ["b"]})
    assert list(map(spelled, unpacked(rows, dataset_map_fn="alpaca"))) == ["1 20 21* 2*"]


def test_a_loss_flag_on_one_message_leaves_the_others_their_loss():
    ask, say = {"role": "user", "content": "5"}, {"role": "assistant", "content": "6"}
    rows = Dataset.from_dict({"messages": [[ask, say | {"loss": "FALSE"}, ask, say]]})
    assert rows[0]["messages"][3].get("loss") is None
    assert spelled(unpacked(rows, dataset_map_fn="openai_map_fn")[0]) == "1 5 6 2 1 5 6* 2*"
    turn = {"input": "5", "output": "6"}
    turns = [turn | {"output_with_loss": False, "need_eos_token": False}, turn]
    assert spelled(unpacked(rows_of(turns))[0]) == "1 5 6 5 6* 2*"


def test_the_opening_tokens_are_the_tokenizers_whatever_its_class():
    rows, glm = rows_of([{"input": "5", "output": "6"}]), Numbers(bos=None)
    assert spelled(unpacked(rows, tokenizer=Numbers(bos=None))[0]) == "5 6* 2*"
    glm.get_prefix_tokens = lambda: [64790, 64792]
    assert spelled(unpacked(rows, tokenizer=glm)[0]) == "64790 64792 5 6* 2*"
    with pytest.raises(InputError, match="no eos_token"):
        unpacked(rows, tokenizer=Numbers(eos=None))


def test_system_needs_no_template_and_a_template_adds_no_unwanted_eos(capsys):
    assert spelled(unpacked(rows_of([{"system": "4", "input": "5", "output": "6"}]))[0]) == "1 4 5 6* 2*"
    assert "system text of 1 row" in capsys.readouterr().err
    options = {"dataset_map_fn": compat.pretrain_map_fn, "template_map_fn": template_map_fn_factory(TEMPLATE)}
    assert spelled(unpacked(Dataset.from_dict({"text": [" 7 "]}), **options)[0]) == "1 10 11 7* 14"


def test_renaming_serves_the_map_function_and_upstreams_order_too():
    rows = Dataset.from_dict({"q": ["5"], "output": ["6"]})
    fitted = unpacked(rows, dataset_map_fn="default_map_fn", rename_maps=[("q", "t"), ("t", "input")])
    assert spelled(fitted[0]) == "1 5 6* 2*"
    assert set(fitted.column_names) == {"input", "output", "conversation", "input_ids", "labels", "length"}

    def own(row):
        return dict(row) | {"turns": [{"input": row["q"], "output": row["output"]}]}

    later = unpacked(rows, dataset_map_fn=own, rename_maps=[("q", "asked"), ("turns", "conversation")])
    assert spelled(later[0]) == "1 5 6* 2*"
    assert {"q", "turns", "asked"} & set(later.column_names) == {"asked"}
    slim = unpacked(
        rows, dataset_map_fn=own, rename_maps=[("turns", "conversation")], remove_unused_columns=True
    )
    assert slim.column_names == ["input_ids", "labels", "length"]


def test_splits_samples_and_shuffles():
    splits = DatasetDict(train=tokenized(*([n] for n in range(30))), test=tokenized([99]))

    def ids(**options):
        return list(chain(*process({"type": lambda: splits}, False, max_length=7, **options)["input_ids"]))

    assert ids(split=None, shuffle_before_pack=False) == [*range(30), 99]
    assert ids(split="test", pack_to_max_length=False) == [99]
    assert ids() == ids(seed=0) != ids(seed=1)
    assert sorted(ids(max_dataset_length=100)) == list(range(30))
    assert len(set(ids(max_dataset_length=9))) == 9
    assert ids(max_dataset_length=9) == ids(max_dataset_length=9)
    assert set(ids(max_dataset_length=9)) != set(ids(max_dataset_length=9, seed=1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_varlen_attn": True}, "needs pack_to_max_length"),
        ({"pack_to_max_length": True, "split": "test"}, "Only training data"),
        ({"tokenizer": None}, "Give a tokenizer"),
        ({"max_length": None}, "max_length must be"),
        ({"do_dataset_tokenization": False}, "lacks 'input_ids'"),
        ({"dataset_map_fn": "sql_map_fn"}, "lacks 'context'. Its columns are conversation"),
        ({"rename_maps": [("talk", "text")]}, "Unknown column in rename_maps 'talk'"),
        ({"dataset_map_fn": lambda row: {"conversation": [{"input": "a"}]}}, "a string as its 'output'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        unpacked(rows_of([{"input": "a", "output": "b"}]), **options)


def test_map_functions_by_name():
    rows = Dataset.from_dict({"input": ["a"], "output": ["b"]})
    for path in ("seqlab.compat", "xtuner.dataset.map_fns"):
        assert spelled(unpacked(rows, dataset_map_fn=f"{path}.default_map_fn")[0]) == "1 20 21* 2*"
    for name in ("defualt_map_fn", "no.such.function", "os.sep"):
        with pytest.raises(TypeError, match=name):
            unpacked(rows, dataset_map_fn=name)


@pytest.mark.parametrize(
    ("length", "ids", "bounds", "positions"),
    [
        (
            4,
            [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10]],
            [[0, 3, 4], [0, 3, 4], [0, 2]],
            [[0, 1, 2, 0]] * 2 + [[0, 1]],
        ),
        (16, [list(range(1, 11))], [[0, 3, 7, 10]], [[0, 1, 2, 0, 1, 2, 3, 0, 1, 2]]),
    ],
)
def test_packing_tokenized_rows_with_a_spare_column(length, ids, bounds, positions):
    rows = tokenized([1, 2, 3], [4, 5, 6, 7], [8, 9, 10])
    packed = process(rows, False, None, length, shuffle_before_pack=False, use_varlen_attn=True)
    expected = {"input_ids": ids, "labels": ids, "cumulative_len": bounds, "position_ids": positions}
    expected["indexes"] = positions
    assert packed[:] == expected | {"length": list(map(len, ids))}


@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=20), st.integers(1, 9), st.integers(1, 5), st.booleans()
)
def test_chunks_do_not_depend_on_how_rows_arrive(lengths, size, batch, drop_last):
    rows = [[number] * length for number, length in enumerate(lengths)]
    packer, chunks = Packer(size, True, drop_last, rows=len(rows)), []
    for start in range(0, len(rows), batch):
        made = packer(dict.fromkeys(("input_ids", "labels"), rows[start : start + batch]))
        chunks += zip(made["input_ids"], made["cumulative_len"], made["position_ids"], strict=True)
    stream = list(chain(*rows))
    expected = [stream[start : start + size] for start in range(0, len(stream), size)]
    assert [ids for ids, _, _ in chunks] == [ids for ids in expected if len(ids) == size or not drop_last]
    for ids, bounds, positions in chunks:
        assert bounds == [0, *(at for at in range(1, len(ids)) if ids[at] != ids[at - 1]), len(ids)]
        assert positions == [place for start, end in pairwise(bounds) for place in range(end - start)]


def test_processes_lose_no_token():
    rows = tokenized(*([number] * 3 for number in range(2003)))
    one, two = (process(rows, False, None, 16, map_num_proc=count) for count in (1, 2))
    assert one[:] == two[:]
    assert two.length == [16] * 375 + [9]


def test_collation():
    rows = [{"input_ids": [5, 0, 6], "labels": [-100, 0, 6]}, {"input_ids": [7], "labels": [7]}]
    wrapped = default_collate_fn(rows)
    assert wrapped["data_samples"] is None
    assert {name: (values.dtype, values.tolist()) for name, values in wrapped["data"].items()} == {
        "input_ids": (torch.int64, [[5, 0, 6], [7, 0, 0]]),
        "labels": (torch.int64, [[-100, 0, 6], [7, -100, -100]]),
        "position_ids": (torch.int64, [[0, 1, 2], [0, 1, 2]]),
        "attention_mask": (torch.bool, [[True, True, True], [True, False, False]]),
    }
    pictured = [row | {"pixel_values": torch.zeros(3, 2)} for row in rows]
    batch = default_collate_fn(pictured, 9, True)
    assert (batch["input_ids"][1].tolist(), batch["pixel_values"].shape) == ([7, 9, 9], (2, 3, 2))
    pictured[0]["pixel_values"] = torch.zeros(3, 4)
    assert [each.shape for each in default_collate_fn(pictured)["data"]["pixel_values"]] == [(3, 4), (3, 2)]


def test_collation_of_segments():
    [row] = process(
        tokenized([1, 2, 3], [4]), False, None, 4, shuffle_before_pack=False, use_varlen_attn=True
    )
    batch = default_collate_fn([row], return_hf_format=True, use_varlen_attn=True)
    [bounds] = batch["cumulative_len"]
    assert (bounds.dtype, bounds.tolist(), batch["max_seqlen"]) == (torch.int32, [0, 3, 4], 3)
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0]] and "attention_mask" not in batch
    for rows in ([row, row], [row | {"pixel_values": torch.zeros(1)}]):
        with pytest.raises(InputError, match="one row, without images"):
            default_collate_fn(rows, use_varlen_attn=True)


def test_presets():
    turns = {"conversation": [{"system": "S", "input": "{a}", "output": "b"}, {"input": None, "output": "d"}]}

    def text(name):
        made = compat.template_map_fn(turns, PROMPT_TEMPLATE[name])["conversation"]
        return "".join(t["input"] + t["output"] + "<EOS>" * t["need_eos_token"] + t["sep"] for t in made)

    assert text("chatglm2") == "S\n[Round 1]\n\n问：{a}\n\n答：b<EOS>\n\n[Round 2]\n\n问：\n\n答：d<EOS>\n\n"
    assert text("mistral") == "[INST] S [/INST]\n[INST] {a} [/INST]b<EOS>\n[INST]  [/INST]d<EOS>\n"
    assert text("gemma").endswith("<start_of_turn>model\nd<end_of_turn><EOS>\n")
    assert text("llama3_chat").endswith("<|start_header_id|>assistant<|end_header_id|>\n\nd<|eot_id|>")
    assert (
        text("chatglm3")
        == "<|system|>\nS<|user|>\n{a}<|assistant|>\nb<EOS>\n<|user|>\n<|assistant|>\nd<EOS>\n"
    )
    assert text("llama2_chat").endswith(
        "\nS\n<</SYS>>\n [/INST] [INST] {a} [/INST]b<EOS>\n[INST]  [/INST]d<EOS>\n"
    )
    assert text("vicuna").endswith(" S\n USER: {a} ASSISTANT:b<EOS>\nUSER:  ASSISTANT:d<EOS>\n")
    assert PROMPT_TEMPLATE.qwen_chat.STOP_WORDS == ["<|im_end|>", "<|endoftext|>"]
    with pytest.raises(AttributeError, match="Did you mean 'llama3_chat'"):
        _ = PROMPT_TEMPLATE.llama3chat


def test_real_corpora_with_a_real_tokenizer(data):
    from tiny_chat import tiny_tokenizer

    tokenizer, alpaca = tiny_tokenizer(), json.loads((data / "chat/alpaca.json").read_bytes())[:50]
    template = template_map_fn_factory(PROMPT_TEMPLATE.qwen_chat)
    packed = process(
        Dataset.from_list(alpaca), True, tokenizer, 8192, "alpaca", template, shuffle_before_pack=False
    )
    taught = [label for labels in packed["labels"] for label in labels if label >= 0]
    assert tokenizer.decode(taught) == "".join(f"{row['output']}<|im_end|>" for row in alpaca)


def test_rank_0_prepares_and_its_failure_reaches_the_other(tmp_path):
    script = Path(__file__).with_name("two_rank_preparing.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, rank], env=environment) for rank in "01"]
    try:
        assert [each.wait(timeout=300) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    assert (first["built"], second["built"]) == (4, 0)
    assert first["success"] == second["success"] == [[[1, 2, 3, 1], [2, 3, 1, 2], [3]], [4, 4, 1]]
    assert first["failure"] == "OSError: the disk is gone"
    assert second["failure"] == f"RuntimeError: Rank 0 could not prepare the dataset. {first['failure']}"
    for seen in (first, second):
        assert re.match(r"InputError: .*3 input_ids and 1 labels", seen["bad input"])
        assert re.match(r"RuntimeError: .*within 0.05 minutes.*XTUNER_DATASET_TIMEOUT", seen["slow"])


PRESETS = """default zephyr internlm_chat internlm2_chat moss_sft llama2_chat code_llama_chat chatglm2
chatglm3 qwen_chat baichuan_chat baichuan2_chat wizardlm wizardcoder vicuna deepseek_coder deepseekcoder
deepseek_moe mistral mixtral gemma cohere_chat llama3_chat phi3_chat deepseek_v2 minicpm minicpm3"""


def test_every_preset_keeps_all_of_a_turn():
    assert set(PROMPT_TEMPLATE) == set(PRESETS.split())
    for template in PROMPT_TEMPLATE.values():
        given = {"conversation": [{"system": "SYS1", "input": "ASK", "output": "SAY"}]}
        [turn] = compat.template_map_fn(given, template)["conversation"]
        assert turn["input"].index("SYS1") < turn["input"].index("ASK") and turn["output"].startswith("SAY")


def test_a_config_that_mmengine_dumped(tmp_path, tiny_folder, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "rows.json").write_text(json.dumps([{"instruction": "Greet.", "input": "", "output": "Hi!"}]))
    folder = str(tiny_folder("bart"))
    dumped = {
        "dataset": {
            "type": "datasets.load_dataset",
            "path": "json",
            "data_files": str(tmp_path / "rows.json"),
        },
        "tokenizer": {
            "type": "transformers.AutoTokenizer.from_pretrained",
            "pretrained_model_name_or_path": folder,
        },
        "dataset_map_fn": "xtuner.dataset.map_fns.alpaca_map_fn",
        "template_map_fn": {
            "type": "xtuner.dataset.map_fns.template_map_fn_factory",
            "template": "xtuner.utils.PROMPT_TEMPLATE.vicuna",
        },
        "max_length": 64,
    }
    [row] = compat.process_hf_dataset(**dumped)
    assert load_tokenizer(folder).decode(row["input_ids"]) == "<s>USER: Greet.\n ASSISTANT:Hi!</s>\n"
    (tmp_path / "my_loader.py").write_text("def load_dataset(): pass")
    monkeypatch.syspath_prepend(tmp_path)
    for option in ("dataset", "tokenizer", "template_map_fn"):
        with pytest.raises(InputError, match=r"'my_loader\.load_dataset', but seqlab imports nothing"):
            compat.process_hf_dataset(**dumped | {option: {"type": "my_loader.load_dataset"}})
    assert "my_loader" not in sys.modules


def test_the_steps_one_by_one_give_what_process_gives(said):
    rows = [{"instruction": f"{n} a", "input": "b", "output": "c " * n or "<nooutput>"} for n in range(9)]
    splits = DatasetDict(train=Dataset.from_list(rows))
    template = {"type": template_map_fn_factory, "template": TEMPLATE}
    made = compat.map_dataset(compat.build_origin_dataset(splits, "train"), "alpaca_map_fn", 4)
    made = compat.add_template_to_dataset(made, template, 4)
    made = compat.tokenize_dataset(made, Numbers(), 12, False, True, True, 4)
    made = compat.pack_dataset(made, 12, True, True, 4).map(compat.get_lengths)
    assert "Dropped 1 row with an empty conversation" in said() and "Truncated 4 rows to 12 tokens" in said()
    whole = process(splits, True, Numbers(), 12, "alpaca_map_fn", template, use_varlen_attn=True)
    assert made.to_dict() == whole.to_dict() and whole[0]["indexes"] == whole[0]["position_ids"]
    batch = default_collate_fn([whole[0]], use_varlen_attn=True)["data"]
    assert batch["indexes"].tolist() == batch["position_ids"].tolist() == [whole[0]["indexes"]]
