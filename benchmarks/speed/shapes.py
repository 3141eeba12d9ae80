"""Models of real shapes with random weights, and tokenizers learned on the spot, so nothing is downloaded."""

import json
from typing import Any

import transformers as hf
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer, SentencePieceBPETokenizer, processors

_T5 = {"model_type": "t5", "vocab_size": 32_128, "decoder_start_token_id": 0}
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "head_dim": 64, "max_position_embeddings": 8192}
_NLLB_STACK = {"layers": 12, "ffn_dim": 4096, "attention_heads": 16, "layerdrop": 0.0}
SHAPES: dict[str, dict[str, Any]] = {
    "t5-small": _T5 | {"d_model": 512, "d_ff": 2048, "num_heads": 8, "num_layers": 6},
    "t5-base": _T5 | {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 12},
    "bert-base": {
        "model_type": "bert",
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    },
    "smol": _LLAMA
    | {
        "vocab_size": 49_152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
    },
    "llama-1b": _LLAMA
    | {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "nllb": {"model_type": "m2m_100", "vocab_size": 256_206, "d_model": 1024}
    | {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in _NLLB_STACK.items()},
}
_TINY = {
    "d_model": 16,
    "hidden_size": 16,
    "head_dim": 8,
    "ff": 32,
    "intermediate_size": 32,
    "ffn_dim": 32,
    "layers": 1,
    "heads": 1,
}
_TINY_VOCABULARY = 2000
_LEARNED, _NLLB_SPARE_ROWS = 13_000, 2  # about as many pieces as the real tokenizers use on these corpora
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\\n' + m.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def _learned(learner: Any, texts: list[str], specials: list[str], quick: bool) -> Any:
    size = _TINY_VOCABULARY // 2 if quick else _LEARNED
    learner.train_from_iterator(texts, size, special_tokens=specials, show_progress=False)
    return learner


def _nllb_tokenizer(texts: list[str], pieces: int, quick: bool) -> Any:
    """Unused pieces fill it up to the real one's size."""
    learner = _learned(SentencePieceBPETokenizer(), texts, ["<s>", "<pad>", "</s>", "<unk>"], quick)
    learned = json.loads(learner.to_str())["model"]
    vocab, merges = learned["vocab"], [tuple(pair) for pair in learned["merges"]]
    codes = len(hf.NllbTokenizer(vocab=dict(vocab), merges=merges)) - len(vocab)
    vocab |= {f"▁unused{index}": index for index in range(len(vocab), pieces - codes - _NLLB_SPARE_ROWS)}
    return hf.NllbTokenizer(vocab=vocab, merges=merges)


def _tokenizer(config: hf.PreTrainedConfig, texts: list[str], quick: bool) -> Any:
    if config.model_type == "m2m_100":
        return _nllb_tokenizer(texts, config.vocab_size, quick)
    if config.model_type == "bert":
        learner = _learned(
            BertWordPieceTokenizer(), texts, ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"], quick
        )
        return hf.BertTokenizer(vocab=learner.get_vocab())
    if config.model_type == "t5":
        learner = _learned(SentencePieceBPETokenizer(), texts, ["<pad>", "</s>", "<unk>"], quick)
        learner.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
        names = {"eos_token": "</s>", "unk_token": "<unk>"}
    else:
        learner = _learned(ByteLevelBPETokenizer(), texts, ["<pad>", "<|im_start|>", "<|im_end|>"], quick)
        names = {"eos_token": "<|im_end|>", "chat_template": _CHATML}
    return hf.PreTrainedTokenizerFast(tokenizer_object=learner._tokenizer, pad_token="<pad>", **names)


def random_model(shape: str, kind: Any, texts: list[str], *, quick: bool) -> tuple[Any, Any]:
    """A model of this `shape`, or a tiny one of its class, and a tokenizer learned from `texts`."""
    sizes = dict(SHAPES[shape])
    if quick:
        sizes |= {name: tiny for name in sizes for end, tiny in _TINY.items() if name.endswith(end)}
        sizes["vocab_size"] = _TINY_VOCABULARY
    config = hf.AutoConfig.for_model(**sizes)
    return kind.from_config(config).eval(), _tokenizer(config, texts, quick)
