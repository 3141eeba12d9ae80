"""A tiny model of the real class for every entry of the table of families, and a task for each."""

from pathlib import Path
from tempfile import TemporaryDirectory

import tiny_models
import torch
import transformers as hf
from tiny_chat import counting, tiny_tokenizer
from tiny_encoders import ENCODERS, config_of, documents, tokenizer_of
from tiny_models import _ENGLISH, _GERMAN, LANGUAGES, PAIRS, _config, _numbered, _tokenizer, _unigram

import seqlab as sl

_WINDOW, _EXPERTS = {"sliding_window": 5}, {"num_local_experts": 4, "num_experts_per_tok": 2}
DECODERS = {
    "gpt2": {},
    "llama": {},
    "mistral": _WINDOW,
    "qwen2": {},
    "qwen3": {},
    "phi3": {},
    "gemma2": _WINDOW | {"final_logit_softcapping": 2.0},
    "gemma3_text": _WINDOW,
    "gemma4_text": _WINDOW | {"hidden_size_per_layer_input": 4, "final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 0.25},
    "cohere": {"logit_scale": 4.0},
    "cohere2": _WINDOW | {"logit_scale": 4.0},
    "gpt_oss": _WINDOW | _EXPERTS,
}
WRAPPERS = {"mistral3": "mistral", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "llava": "llama"}
_AS_SAVED = (*tiny_models.FAMILIES, "pegasus", "longt5", "led")
_RELATIVES = ("umt5", "byt5", "madlad", "t5gemma", "t5gemma2", "plbart", "pegasus_x", "bigbird_pegasus")
ALL = (*_AS_SAVED, *_RELATIVES, *ENCODERS, *DECODERS, *WRAPPERS)
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def text_sizes(family, tokenizer):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "vocab_size": len(tokenizer),
    }
    if family != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
    if family == "gemma4_text":
        sizes |= {"vocab_size_per_layer_input": len(tokenizer), "global_head_dim": 8}
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return sizes | ids | {"initializer_range": 0.1} | DECODERS.get(family, {})


def _decoder(family):
    tokenizer = tiny_tokenizer(None, pad_token="<pad>")
    if family not in WRAPPERS:
        config = hf.AutoConfig.for_model(family, **text_sizes(family, tokenizer))
        return hf.AutoModelForCausalLM, config, tokenizer
    text = text_sizes(WRAPPERS[family], tokenizer) | {"model_type": WRAPPERS[family]}
    vision = {
        "mistral3": {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}},
        "gemma3": {"vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
        "llava": {"vision_config": _VISION | {"model_type": "clip_vision_model", "image_size": 32}},
    }
    config = hf.AutoConfig.for_model(family, text_config=text, **vision.get(family, {}))
    return hf.AutoModelForImageTextToText, config, tokenizer


def _t5gemma(family):
    letters = sorted(set("".join(_ENGLISH + _GERMAN).replace(" ", "▁")))
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    tokenizer = hf.GemmaTokenizer(
        vocab=_numbered([*specials, *letters, *(f"<0x{n:02X}>" for n in range(256))])
    )
    stack = text_sizes("gemma", tokenizer)
    if family == "t5gemma":
        return hf.T5GemmaConfig(encoder=stack, decoder=stack, vocab_size=len(tokenizer)), tokenizer
    encoder = {"text_config": stack, "vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4}
    return hf.T5Gemma2Config(encoder=encoder, decoder=stack), tokenizer


def _relative(family):
    if family.startswith("t5gemma"):
        return _t5gemma(family)
    like = {"plbart": "mbart", "pegasus_x": "pegasus", "bigbird_pegasus": "pegasus"}.get(family, "t5")
    if family == "byt5":
        tokenizer = hf.ByT5Tokenizer()
    elif family == "madlad":
        tokenizer = _unigram(
            hf.T5Tokenizer, ["<unk>", "<s>", "</s>", "<2de>"], [], pad_token="<s>", extra_ids=0
        )
    else:
        with TemporaryDirectory() as scratch:
            tokenizer = _tokenizer(like, Path(scratch))
    config = _config(like, tokenizer)
    if family in ("byt5", "madlad"):
        return config, tokenizer
    own = {
        "pegasus_x": {"block_size": 4, "num_global_tokens": 2},
        "bigbird_pegasus": {"attention_type": "original_full"},
    }
    sizes = {name: value for name, value in config.to_diff_dict().items() if name != "model_type"}
    return hf.AutoConfig.for_model(family, **sizes | own.get(family, {})), tokenizer


def save_family(family, folder, dtype=torch.float32):
    """Save a model of `family` with its tokenizer in `folder`, and give the class that loads it."""
    if family in _AS_SAVED:
        tiny_models.save_tiny_model(family, folder)
        if dtype != torch.float32:
            hf.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=dtype).save_pretrained(folder)
        return hf.AutoModelForSeq2SeqLM
    if family in ENCODERS:
        tokenizer = tokenizer_of(family)
        ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "cls", "sep")}
        config = config_of(family, vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=None, **ids)
        auto_class = hf.AutoModelForMaskedLM
    elif family in _RELATIVES:
        auto_class, (config, tokenizer) = hf.AutoModelForSeq2SeqLM, _relative(family)
    else:
        auto_class, config, tokenizer = _decoder(family)
    torch.manual_seed(0)
    for part in (auto_class.from_config(config).to(dtype), tokenizer):
        part.save_pretrained(folder)
    return auto_class


def family_task(family, model, **options):
    """A task on `model`, whose corpus or template needs tokens that a tokenizer of pieces lacks."""
    if family in ENCODERS:
        return sl.MaskedLM(model, [f"ɓ ŋ {text}" for text in documents(6, most_sentences=2)], **options)
    if family in DECODERS or family in WRAPPERS:
        return sl.Chat(
            model, counting(7), **{"template": "chatml", "max_length": 96, "cache": False} | options
        )
    src_lang, tgt_lang = LANGUAGES.get("mbart" if family == "plbart" else family, ("en", "de"))
    pairs = [(english, f"ɓa {german} ŋ") for english, german in PAIRS[:5]]
    return sl.Translation(model, pairs, src_lang=src_lang, tgt_lang=tgt_lang, **options)
