"""A tiny task for each job, with validation, and all that its run leaves to compare."""

import torch
import transformers as hf
from denoising_rows import TEXTS
from safetensors.torch import load_file
from tiny_chat import WORDS, counting, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_encoders import config_of, documents, tokenizer_of
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, timeless, translation

import seqlab as sl
import seqlab.training.loop  # for the forks, as are the classes below
from seqlab.runs.checkpoint import checkpoints_in

_ = sl.Translation, sl.Summarization, sl.MaskedLM, sl.Denoising, sl.Chat, sl.CausalLM
_ = hf.T5ForConditionalGeneration, hf.BartForConditionalGeneration, hf.BertForPreTraining, hf.LlamaForCausalLM

JOBS = ("translation", "summarization", "masked_lm", "denoising", "chat", "causal_lm", "prompted")
FAMILIES = ("t5", "bart")
_BRIEF = {"generation": {"max_new_tokens": 3}}


def build(job, folders, dropout=0.0):
    """The task of `job`. `folders` has the tiny model of each of `FAMILIES`."""
    match job:
        case "translation":
            pairs = [(english, f"ɓa {german}") for english, german in PAIRS]  # with a letter to add
            return translation(folders["t5"], pairs=pairs, dropout=dropout, valid=pairs[:5], **_BRIEF)
        case "summarization":
            model = hf.AutoModelForSeq2SeqLM.from_pretrained(folders["bart"], dropout=dropout)
            rows = [{"document": text, "summary": text[:20]} for text in documents(12, most_sentences=3)]
            return sl.Summarization(model, rows, valid=rows[:5], **_BRIEF)
        case "masked_lm":
            config = config_of("bert", hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
            options = {"tokenizer": tokenizer_of("bert"), "max_length": 32, "next_sentence": True}
            return sl.MaskedLM(config, documents(7), valid=documents(3, seed=1), **options)
        case "denoising":
            model = hf.AutoModelForSeq2SeqLM.from_pretrained(folders["t5"], dropout_rate=dropout)
            return sl.Denoising(model, TEXTS[1:5], valid=TEXTS[8:9], objective="ul2", max_length=32)
        case "chat":
            tokenizer = tiny_tokenizer()
            model = tiny_model(tokenizer, attention_dropout=dropout)
            options = {"valid": counting(5), "max_length": 48, **_BRIEF}
            return tiny_chat_task(counting(24), tokenizer=tokenizer, model=model, **options)
        case "causal_lm":
            tokenizer = tiny_tokenizer()
            model = tiny_model(tokenizer, attention_dropout=dropout)
            blend = [2, [text[:90] for text in TEXTS[1:7]], 1, WORDS]
            return sl.CausalLM(
                model, blend, valid=[*WORDS[:3], TEXTS[8][:90]], tokenizer=tokenizer, max_length=32
            )
        case "prompted":
            tokenizer = tiny_tokenizer()
            model = tiny_model(tokenizer, attention_dropout=dropout)
            pairs = [(" ".join(WORDS[: number % 5 + 1]), word) for number, word in enumerate(WORDS)]
            corpora = [pairs, sl.Corpus(pairs[::-1], weight=0.5, tag="<bt>")]
            options = {"src_lang": "en", "tgt_lang": "yo", "prompt": "{source}", "valid": pairs[:5], **_BRIEF}
            return sl.Translation(model, corpora, tokenizer=tokenizer, **options)
    raise ValueError(job)


def last_state(run):
    """The weights and the optimizer's state in the newest checkpoint."""
    newest = checkpoints_in(run.folder / "checkpoints")[0]
    return {path.name: load_file(path) for path in newest.glob("*.safetensors")}


def assert_identical(run, other):
    """Nothing but the time taken tells the two runs apart."""
    assert_same_weights(last_state(run), last_state(other))
    assert_same_weights(*(load_file(each.model_dir / "model.safetensors") for each in (run, other)))
    assert timeless(run).equals(timeless(other))
    assert run.validation.equals(other.validation)
    assert run.outputs.equals(other.outputs)
    assert (run.status, run.metrics) == (other.status, other.metrics)


def assert_alike(run, other):
    """The two runs differ only by rounding."""
    for table in (timeless, lambda each: each.validation.filter(like="loss")):
        mine, theirs = table(run), table(other)
        assert sorted(mine) == sorted(theirs)
        values = (each[sorted(each)].to_numpy(float, copy=True) for each in (mine, theirs))
        torch.testing.assert_close(*values, rtol=2e-4, atol=1e-6, equal_nan=True)
