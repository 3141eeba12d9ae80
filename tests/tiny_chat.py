"""Tiny causal models, with a byte-level tokenizer that has the special tokens of a given template."""

import re
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import seqlab as sl

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
WORDS = "one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_CONTROL = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_turn>|</?think>|</?tool_call>|\[/?[A-Z_]{4,}\]"


@cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=350, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(
        [" ".join(WORDS), "user assistant system Count to", "a\n\n", *WORDS], trainer
    )
    return tokenizer.to_str()


def tiny_tokenizer(template=CHATML, **specials):
    specials = {"bos_token": "<s>", "eos_token": "</s>"} | specials
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(_trained()), **specials)
    tokenizer.add_tokens(sorted(set(re.findall(_CONTROL, template or ""))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(tokenizer, family="llama", attention=None, **options):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": len(tokenizer),
    }
    if family not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **sizes | ids | options)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()


def chat(*texts):
    """Messages that alternate between the user and the assistant."""
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def counting(rows=12):
    return [chat(f"Count to {WORDS[row % 12]}", " ".join(WORDS[: row % 12 + 1])) for row in range(rows)]


def tiny_chat_task(conversations=None, *, tokenizer=None, model=None, **options):
    tokenizer = tokenizer or tiny_tokenizer()
    model = model or tiny_model(tokenizer)
    return sl.Chat(model, conversations or counting(), tokenizer=tokenizer, **{"cache": False} | options)


def examples(task, **options):
    """The ids and labels of every example in an epoch, by its line."""
    found = {}
    for batch in task.updates(**{"batch_tokens": 4096, "seed": 0, "epoch": 0} | options):
        side = batch.sides["text"]
        for line in set(side.notes["lines"][side.real].tolist()):
            assert line not in found
            own = side.notes["lines"] == line
            found[line] = side.ids[own].tolist(), side.arrays["labels"][own].tolist()
    return found


def taught(task, line=1):
    """The text of each stretch of an example that has labels."""
    stretches = [[]]
    for label in examples(task)[line][1]:
        stretches[-1].append(label) if label != -100 else stretches.append([])
    return [task.tokenizer.decode(ids) for ids in stretches if ids]
