import pickle

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_encoders import ENCODERS, config_of, documents, tokenizer_of
from tiny_tasks import losses_of
from widget_driver import Driver

import seqlab as sl
from seqlab.shards import tokenizing
from seqlab.training.objective import Objective
from seqlab.training.probes import low_memory_loss_is_exact
from seqlab.vocab.encoding import encode_texts

DOCUMENTS = documents(40)


def task_of(family="bert", texts=DOCUMENTS, **options):
    options = {"tokenizer": tokenizer_of(family), "max_length": 32} | options
    return sl.MaskedLM(config_of(family), texts, **options)


def originals(batches):
    """Each row as it was before masking, with its labels."""
    rows = []
    for batch in batches:
        for ids, labels, mask in zip(
            batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True
        ):
            real = mask == 1
            rows.append((torch.where(labels == -100, ids, labels)[real].tolist(), labels[real].tolist()))
    return sorted(rows)


@pytest.mark.parametrize(("family", "next_sentence"), [*((each, False) for each in ENCODERS), ("bert", True)])
def test_fast_loss_and_gradients_are_the_models_own(family, next_sentence):
    task = task_of(family, next_sentence=next_sentence)
    batch = next(task.updates(batch_tokens=8192, seed=0, epoch=0))
    assert low_memory_loss_is_exact(task, batch)
    own = task.model(**batch.tensors()).loss
    weights = list(task.model.parameters())
    expected = torch.autograd.grad(own, weights)
    for low_memory in (True, False):
        losses, counts = losses_of(Objective(task, low_memory=low_memory), batch), task.counts(batch)
        loss = sum(each.total / counts[name].sum() for name, each in losses.items())
        torch.testing.assert_close(loss, own)
        torch.testing.assert_close(torch.autograd.grad(loss, weights), expected)


@pytest.mark.parametrize("family", ENCODERS)
def test_rows_hold_the_ids_of_the_whole_document(family, monkeypatch):
    monkeypatch.setattr(tokenizing, "_PART_CHARACTERS", 50)
    monkeypatch.setattr(tokenizing, "_CALL_CHARACTERS", 400)
    text, tokenizer = " ".join(DOCUMENTS[:4]), tokenizer_of(family)
    task = task_of(family, [text], max_length=None, whole_words=True)
    rows = originals(task.batches())
    assert sorted(each for ids, _ in rows for each in ids[1:-1]) == sorted(tokenizer(text).input_ids[1:-1])
    assert task.report.limits["text"] == (64 if "roberta" in family else 66)
    assert task.model(**next(task.batches())).loss.isfinite() and task.report.truncated == 0


@pytest.mark.parametrize("family", ENCODERS)
def test_whole_words_in_each_vocabulary(family):
    task = task_of(family, ["unbelievable zigzag"] * 30, whole_words=True, max_length=64)
    words = {
        task.tokenizer.decode([each for each in row if each >= 0]).strip()
        for _, row in originals(task.batches())
    }
    assert words == {"unbelievable", "zigzag"}


def test_masks_are_new_each_epoch_unless_static_and_fixed_for_validation():
    dynamic, static = task_of(valid=DOCUMENTS[:9]), task_of(static_masks=True, next_sentence=True)
    first, again, second = (originals(dynamic.batches(epoch=epoch)) for epoch in (0, 0, 1))
    assert first == again != second and [ids for ids, _ in first] == [ids for ids, _ in second]
    assert originals(static.batches(batch_tokens=100)) == originals(static.batches(epoch=1, seed=4))
    small, large = (dynamic.validation_batches(batch_tokens=tokens) for tokens in (64, 900))
    assert originals(each.tensors() for each in small) == originals(each.tensors() for each in large)


def test_resume_gives_the_same_masks_and_weights(tmp_path):
    def train(folder, stop_at=None):
        def progress(row):
            if row["step"] == stop_at:
                raise KeyboardInterrupt

        task = task_of(texts=DOCUMENTS[:8], next_sentence=True, valid=DOCUMENTS[-4:])
        options = {"steps": 12, "batch_tokens": 256, "precision": "fp32", "progress": progress}
        return task, sl.train(task, tmp_path / folder, **options)

    whole, expected = train("whole")
    assert train("parts", stop_at=9)[1].history.epoch.iloc[-1] >= 1
    resumed, run = train("parts")
    assert run.history.loss.tolist() == expected.history.loss.tolist()
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert {f"{kind}_{name}" for kind in ("loss", "accuracy") for name in ("token", "next_sentence")} <= set(
        run.history
    )
    assert len(hf.pipeline("fill-mask", run.model_dir)("the [MASK] sleeps")) == 5


def test_it_learns_to_fill_a_gap(tmp_path):
    task = task_of(texts=["the dog in a red door", "the cat in a big tree"] * 40, mask_rate=0.3)
    sl.train(task, tmp_path, steps=150, lr=5e-3, batch_tokens=256, precision="fp32")
    assert task.respond("the dog in a [MASK] door") == "the dog in a red door"
    assert task.respond("the <mask> in a big tree") == "the cat in a big tree"
    with pytest.raises(sl.InputError, match=r"Put \[MASK\]"):
        task.respond("the dog")


def test_roles_and_guesses():
    task = task_of(mask_rate=0.5, next_sentence=True)
    batch = next(task.updates(batch_tokens=8192, seed=0, epoch=0)).take(np.arange(0, 120, 10))
    roles, ids, labels = task.roles(batch)["text"], batch.arrays["input_ids"], batch.arrays["labels"]
    assert set(roles.ravel()) == {"padding", "prompt", "masked", "replaced", "kept"}
    assert (ids[roles == "masked"] == task.tokenizer.mask_token_id).all()
    assert (ids != labels)[roles == "replaced"].all() and (ids == labels)[roles == "kept"].all()
    chances = task.model(**batch.tensors()).prediction_logits.softmax(-1)
    for row, guesses in enumerate(task.guesses(batch)):
        assert [position for position, _ in guesses] == np.flatnonzero(labels[row] != -100).tolist()
        position, [(piece, chance), *_] = guesses[0]
        assert chance == pytest.approx(chances[row, position].max().item(), rel=1e-3)
        assert piece == task.tokenizer.convert_ids_to_tokens(int(chances[row, position].argmax()))


def test_a_config_is_seeded_fitted_and_left_alone():
    config, state = config_of("bert"), torch.get_rng_state()
    first, same, other = (
        sl.MaskedLM(config, DOCUMENTS, tokenizer=tokenizer_of("bert"), seed=n) for n in (1, 1, 2)
    )
    tables = [task.model.get_input_embeddings() for task in (first, same, other)]
    assert tables[0].weight.equal(tables[1].weight) and not tables[0].weight.equal(tables[2].weight)
    assert (tables[0].num_embeddings, tables[0].padding_idx) == (len(first.tokenizer), 3)
    assert config.vocab_size == 30522 and torch.get_rng_state().equal(state) and first.default_lr == 1e-3


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_saved_model_is_extended_for_a_new_language(family, tmp_path):
    start = task_of(family)
    for part in (start.model, start.tokenizer):
        part.save_pretrained(tmp_path)
    text = "ɓa aɓa ŋ"
    task = sl.MaskedLM(tmp_path, [text, "", "the dog"], next_sentence=family == "bert")
    assert "ɓ" in task.report.tokens_added and task.default_lr is None
    assert task.tokenizer.decode(encode_texts(task.tokenizer, [text])[0], skip_special_tokens=True) == text
    assert task.model(**next(task.batches())).loss.isfinite()
    assert task.report.dropped == {"empty": 1}


def test_unreadable_documents_are_counted_and_typed_masks_are_text():
    task = task_of(texts=["ɓɓ", "the [MASK] dog ɓ"], extend=False, mask_shares=(0, 0, 1))
    assert task.report.dropped == {"only unknown tokens": 1} and "Unknown tokens: 1" in repr(task.report)
    assert task.tokenizer.mask_token_id not in next(task.batches())["input_ids"]


def test_a_task_survives_pickling():
    task = task_of(static_masks=True, valid=DOCUMENTS[:3])
    assert originals(pickle.loads(pickle.dumps(task)).batches()) == originals(task.batches())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (hf.T5Config(), {}, "needs an encoder"),
        (hf.BartConfig(), {}, "needs an encoder"),
        (hf.BertModel(config_of("bert")), {}, "AutoModelForMaskedLM"),
        (hf.BertForMaskedLM(config_of("bert")), {"next_sentence": True}, "AutoModelForPreTraining"),
        (hf.BertForMaskedLM(config_of("bert", vocab_size=9)), {}, "only 9 embeddings"),
        (config_of("roberta"), {"next_sentence": True}, "that head"),
        (config_of("bert"), {"max_length": 67}, "66 positions"),
        (config_of("bert"), {"max_length": 2}, "3 or more"),
        (config_of("bert"), {"tokenizer": None}, "tokenizer="),
        (config_of("bert"), {"valid": [" "]}, "None of the 1 document"),
    ],
)
def test_bad_input(model, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.MaskedLM(model, DOCUMENTS, **{"tokenizer": tokenizer_of("bert")} | options)


def test_the_viewer_shows_roles_segments_label_and_guesses():
    viewer = sl.BatchViewer(task_of(mask_rate=0.9, mask_shares=(0.4, 0.3, 0.3), next_sentence=True))
    before = (page := Driver(viewer)).text.partition("Key:")[2].partition("The whole corpus")[0]
    assert all(word in before.lower() for word in ("masked", "replaced", "kept", "segment", "next"))
    percentages = page.text.count("%")
    page.click("Show the model's predictions")
    assert page.text.count("%") > percentages + 20
