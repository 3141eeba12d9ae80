"""Small tasks for the tests of the loop, and ways to compare what it did to them."""

from copy import deepcopy

import numpy as np
import torch
import transformers as hf
from tiny_encoders import tokenizer_of
from tiny_models import LANGUAGES, PAIRS

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.batching.batch import Batch, input_side
from seqlab.batching.collate import Layout, collate
from seqlab.losses.cross_entropy import loss_from_logits
from seqlab.training.report import Report
from seqlab.training.task import Task


def translation(folder, family="t5", pairs=PAIRS, dropout=0.0, **options):
    name = "dropout_rate" if family in ("t5", "mt5") else "dropout"
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder, **{name: dropout})
    src_lang, tgt_lang = LANGUAGES[family]
    return sl.Translation(model, pairs, **{"src_lang": src_lang, "tgt_lang": tgt_lang, **options})


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.named_parameters()}


def assert_same_weights(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def losses_of(objective, batch, layout=None):
    """The objective's losses for `batch`, as the task gave it unless a `layout` is named."""
    collated = collate(batch, layout or Layout()).to(objective.model.device)
    with objective.prepared_for(collated):
        return objective(collated)


def timeless(run):
    return run.history.drop(columns="seconds")


def interrupt_at(step):
    def progress(row):
        if row["step"] == step:
            raise KeyboardInterrupt

    return progress


def sgd(groups, lr):
    return torch.optim.SGD(groups, lr=lr)


class NextToken(Task):
    """A tiny Llama that learns random rows, in which two tokens are new."""

    def __init__(self, *, tied=False):
        torch.manual_seed(0)
        self.tokenizer = deepcopy(tokenizer_of("roberta"))
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
        self.tokenizer.add_tokens(["<new>", "<newer>"])
        config = hf.LlamaConfig(vocab_size=len(self.tokenizer), tie_word_embeddings=tied, **sizes)
        self.model = hf.LlamaForCausalLM(config)
        self.report = Report(read=12, tokens_added=["<new>", "<newer>"])

    def count_updates(self, *, batch_tokens, seed, epoch):
        return 3

    def updates(self, *, batch_tokens, seed, epoch, start=0):
        for position in range(start, 3):
            ids = np.random.default_rng([seed, epoch, position]).integers(1, 50, (4, 9))
            ids[:, 2:4] = len(self.tokenizer) - np.array([1, 2])
            yield Batch({"text": input_side(ids, np.full(4, 9), labels=ids)}, lines=np.arange(4))

    def losses(self, inputs, token_loss):
        return {"token": token_loss({"input_ids": inputs["input_ids"]}, inputs["labels"].roll(-1, 1))[0]}

    def describe(self):
        return {}


class TwoLosses(Task):
    """A job that the loop has never met: streamed rows, two losses and two groups of rows."""

    def __init__(self, tokenizer):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = hf.BertConfig(vocab_size=40, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
        self.model, self.tokenizer, self.report = hf.BertForPreTraining(config), tokenizer, Report(read=12)

    def count_updates(self, *, batch_tokens, seed, epoch):
        return 3

    def updates(self, *, batch_tokens, seed, epoch, start=0):
        for position in range(start, 3):
            random = np.random.default_rng([seed, epoch, position])
            ids, lengths = random.integers(1, 40, (4, 9)), np.array([9, 2, 5, 3])
            labels = np.where(np.arange(9) < lengths[:, None] - 1, ids, NO_LOSS)
            yield Batch(
                {"text": input_side(ids, lengths, labels=labels)},
                lines=np.arange(4) + 4 * position,
                per_row={"next_sentence_label": random.integers(0, 2, 4)},
                groups=np.array(["long", "short", "long", "short"]),
            )

    def counts(self, batch):
        return super().counts(batch) | {"next": np.ones(len(batch), dtype=int)}

    def losses(self, inputs, token_loss):
        inputs = dict(inputs)
        follows = inputs.pop("next_sentence_label")
        loss, outputs = token_loss(inputs, inputs["labels"])
        return {"token": loss, "next": loss_from_logits(outputs.seq_relationship_logits, follows)}

    def describe(self):
        return {}
