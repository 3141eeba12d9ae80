import json
import weakref
from threading import Event

import pytest
import torch
from tiny_models import PAIRS, SUMMARY_FAMILIES
from tiny_tasks import losses_of
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import seqlab as sl
from seqlab.batching.batch import micro_batches
from seqlab.cli.main import main
from seqlab.training.config import TrainConfig
from seqlab.training.objective import Objective
from seqlab.training.probes import low_memory_loss_is_exact
from seqlab.training.settings import resolve
from seqlab.training.step import train_step_for
from seqlab.training.validation import validate

SENTENCES = [english for english, _ in PAIRS]
ROWS = [(" ".join(SENTENCES[start : start + 1 + start % 3]), SENTENCES[start]) for start in range(8)]
DOCUMENTS = [document for document, _ in ROWS]
SHORT = {"max_new_tokens": 4}


def load(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


def first_update(task):
    return next(task.updates(batch_tokens=4096, seed=0, epoch=0))


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def plain_inputs(model, tokenizer, document):
    prefix = model.config.task_specific_params["summarization"]["prefix"]
    inputs = tokenizer([prefix + document], truncation=True, return_tensors="pt")
    if model.config.model_type == "led":
        inputs["global_attention_mask"] = (torch.arange(inputs.input_ids.shape[1]) == 0).long()[None]
    return inputs


@pytest.mark.parametrize("family", SUMMARY_FAMILIES)
def test_fast_loss_and_gradients_equal_the_models_own_on_unpadded_rows(family, tiny_folder):
    task = sl.Summarization(tiny_folder(family), ROWS[:3])
    model, batch = task.model, first_update(task)
    assert low_memory_loss_is_exact(task, batch)
    fast = losses_of(Objective(task), batch)["token"].total
    own = 0
    for document, summary in ROWS[:3]:
        labels = task.tokenizer(text_target=[summary], return_tensors="pt").input_ids
        own += model(**plain_inputs(model, task.tokenizer, document), labels=labels).loss * labels.numel()
    torch.testing.assert_close(fast, own)
    torch.testing.assert_close(gradients(model, fast), gradients(model, own), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("family", SUMMARY_FAMILIES)
def test_a_trained_folder_summarises_alike_in_validation_in_seqlab_and_without_it(
    family, tiny_folder, tmp_path
):
    rows = [(DOCUMENTS[2], "The cat."), (DOCUMENTS[5], "A girl.")]
    generation = {"num_beams": 2, "max_new_tokens": 10}
    task = sl.Summarization(tiny_folder(family), rows, valid=rows, max_length=24, generation=generation)
    run = sl.train(task, tmp_path, steps=15, lr=1e-2, schedule="constant", eval_every=15, precision="fp32")
    assert run.metrics["loss"] < run.validation.loss[0] / 2
    expected = run.outputs.sort_values("line").prediction.tolist()
    assert all(expected)
    assert json.loads((tmp_path / "run.json").read_text())["task"]["generation"] == generation

    assert sl.Summarizer(run.model_dir).summarize([rows[0][0], "", rows[1][0]]) == [
        expected[0],
        "",
        expected[1],
    ]
    model, tokenizer = load(run.model_dir)
    assert (model.generation_config.num_beams, model.generation_config.max_length) == (2, 11)
    assert tokenizer.model_max_length == 24
    for (document, _), summary in zip(rows, expected, strict=True):
        [written] = model.generate(**plain_inputs(model, tokenizer, document))
        assert tokenizer.decode(written, skip_special_tokens=True).strip() == summary


@pytest.mark.parametrize(
    ("family", "prefix", "limit"),
    [
        ("t5", "summarize: ", 512),
        ("bart", "", 512),
        ("pegasus", "", 512),
        ("longt5", "", 4096),
        ("led", "", 1024),
    ],
)
def test_defaults_follow_the_family_and_truncation_keeps_eos(family, prefix, limit, tiny_folder):
    rows = [(" ".join(SENTENCES * 50), "Long."), ("Short.", " ".join(SENTENCES)), ("", "None.")]
    task = sl.Summarization(tiny_folder(family), rows, max_target_length=8)
    assert (task.describe()["prefix"], task.report.limits) == (prefix, {"source": limit, "target": 8})
    assert [(row.line, row.side) for row in task.report.truncated_rows] == [(1, "source"), (2, "target")]
    assert task.report.dropped == {"empty source": 1}
    for side, most in task.report.limits.items():
        updates = task.updates(batch_tokens=9999, seed=0, epoch=0)
        [cut] = [each for each in (update.sides[side] for update in updates) if most in each.lengths]
        assert cut.ids[cut.lengths.argmax(), most - 1] == task.tokenizer.eos_token_id


def test_led_gets_whole_windows_and_global_attention_in_training_and_in_use(tiny_folder):
    task = sl.Summarization(tiny_folder("led"), ROWS, valid=ROWS[:2], generation=SHORT)
    parts = micro_batches(first_update(task), tokens=100)
    assert len(parts) > 1
    assert all(part.padded_tokens <= 100 or len(part) == 1 for part in parts)
    seen = []
    task.model.get_encoder().register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["global_attention_mask"]), with_kwargs=True
    )
    for part in parts:
        task.model(**part.tensors())
    task.predict([0, 1])
    task.respond(DOCUMENTS[0])
    sl.Summarizer(task.model, tokenizer=task.tokenizer).summarize(DOCUMENTS)
    assert len(seen) == len(parts) + 3
    for mask in seen:
        assert mask.shape[1] % 16 == 0
        assert mask[:, 0].all()
        assert not mask[:, 1:].any()


def test_pegasus_line_signs_become_line_breaks(tiny_folder, tmp_path):
    rows = [("The cat drinks milk.", "The cat.<n>The dog.")]
    task = sl.Summarization(tiny_folder("pegasus"), rows, valid=rows)
    run = sl.train(task, tmp_path, steps=25, lr=1e-2, schedule="constant", eval_every=25, precision="fp32")
    [output] = run.outputs.itertuples()
    assert [output.prediction] == output.references == ["The cat.\nThe dog."]
    assert sl.Summarizer(run.model_dir).summarize([rows[0][0]]) == output.references


def news_model(tiny_folder):
    """A BART with the stored settings of bart-large-cnn, whose mask token has no embedding."""
    model, tokenizer = load(tiny_folder("bart"))
    stored = {"num_beams": 4, "early_stopping": True, "length_penalty": 2.0, "no_repeat_ngram_size": 3}
    model.generation_config.update(**stored, min_length=56, max_length=142)
    model.config.task_specific_params = {"summarization": {**stored, "min_length": 56}}
    model.resize_token_embeddings(tokenizer.mask_token_id)
    return model, tokenizer


@pytest.mark.parametrize("extend", [True, False])
def test_lengths_stored_for_another_corpus_are_dropped_with_a_note(extend, tiny_folder):
    model, tokenizer = news_model(tiny_folder)
    task = sl.Summarization(model, ROWS, tokenizer=tokenizer, extend=extend, max_length=99)
    settings = model.generation_config
    assert (settings.min_length, settings.length_penalty) == (None, None)
    assert (settings.num_beams, settings.forced_bos_token_id) == (4, tokenizer.bos_token_id)
    assert task.describe()["generation"] == {
        "num_beams": 4,
        "early_stopping": True,
        "no_repeat_ngram_size": 3,
    }
    assert "min_length=56 and length_penalty=2.0" in repr(task.report)
    assert model.config.task_specific_params == {"summarization": {"prefix": ""}}
    assert tokenizer.model_max_length == 512


def test_asked_generation_options_win_and_can_be_saved(tiny_folder, tmp_path):
    model, tokenizer = news_model(tiny_folder)
    sl.Summarization(model, ROWS, tokenizer=tokenizer, generation={"num_beams": 1, "min_length": 5})
    model.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    assert (saved["num_beams"], saved["min_length"]) == (1, 5)


def test_a_forced_first_token_that_no_label_has_is_cleared(tiny_folder):
    model, tokenizer = load(tiny_folder("pegasus"))
    model.generation_config.forced_bos_token_id = 7
    sl.Summarization(model, ROWS, tokenizer=tokenizer)
    assert model.generation_config.forced_bos_token_id is None


def test_a_model_with_language_codes_writes_the_language_that_it_reads(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("mbart50"), src_lang="de_DE")
    task = sl.Summarization(tiny_folder("mbart50"), ROWS, tokenizer=tokenizer)
    code, batch = tokenizer.convert_tokens_to_ids("de_DE"), next(task.batches())
    assert batch["input_ids"][0, 0] == batch["labels"][0, 0] == code
    assert task.model.generation_config.forced_bos_token_id == code
    assert "de_DE" in repr(task.report)


def test_the_first_reference_is_trained_on_and_the_best_is_scored(tiny_folder):
    records = [{"text": ["The cat drinks.", "It is milk."], "titles": ["A dog.", "The cat drinks milk."]}]
    task = sl.Summarization(
        tiny_folder("t5"), records, valid=records, columns=("text", "titles"), generation=SHORT
    )
    assert task.tokenizer.batch_decode(next(task.batches())["labels"]) == ["A dog.</s>"]
    assert "several references in 1 example" in repr(task.report)
    [output] = task.predict([0])
    assert (output.source, output.references) == ("The cat drinks. It is milk.", records[0]["titles"])
    assert task.score([output._replace(prediction="The cat drinks milk.")])["rouge2"] == 1


def test_an_edited_summary_column_is_what_is_trained_on(tiny_folder):
    edited = sl.read_summaries(ROWS[:1]).map(lambda row: {"summary": "A dog."})
    task = sl.Summarization(tiny_folder("t5"), edited)
    assert task.tokenizer.batch_decode(next(task.batches())["labels"]) == ["A dog.</s>"]


def test_the_prefix_and_limit_travel_with_the_model(tiny_folder):
    task = sl.Summarization(
        tiny_folder("t5"), ROWS[2:3], prefix="in short: ", max_length=16, generation=SHORT
    )
    read = []
    task.model.get_encoder().register_forward_pre_hook(
        lambda _, __, inputs: read.append(inputs["input_ids"].tolist()), with_kwargs=True
    )
    sl.Summarizer(task.model, tokenizer=task.tokenizer).summarize(DOCUMENTS[2:3])
    assert read == [next(task.batches())["input_ids"].tolist()]
    assert sl.Summarization(task.model, ROWS, tokenizer=task.tokenizer).describe()["prefix"] == "in short: "


def test_long_documents_are_summarised_a_few_at_a_time(tiny_folder):
    model, tokenizer = load(tiny_folder("bart"))
    sizes = []
    model.get_encoder().register_forward_hook(lambda _, __, output: sizes.append(len(output[0])))
    summaries = sl.Summarizer(model, tokenizer=tokenizer).summarize(
        [" ".join(SENTENCES * 3)] * 5, num_beams=16, max_new_tokens=2
    )
    assert (len(summaries), sizes) == (5, [2, 2, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": "document"}, "columns="),
        ({"max_length": 2048}, "1024 positions"),
        ({"max_target_length": 65}, "64 positions"),
        ({"generation": {"beams": 2}}, "num_beams"),
        ({"generation": {"length_penalty": 2.0}}, "length_penalty"),
    ],
)
def test_bad_options_are_refused_before_training(options, message, tiny_folder):
    with pytest.raises(sl.InputError, match=message):
        sl.Summarization(tiny_folder("led"), ROWS, **options)


@pytest.mark.parametrize("max_length", [2, 2048])
def test_a_summarizer_refuses_a_limit_that_cannot_work(max_length, tiny_folder):
    with pytest.raises(sl.InputError, match="max_length"):
        sl.Summarizer(tiny_folder("led"), max_length=max_length)


def validated(task, **options):
    with train_step_for(task, resolve(task, TrainConfig(steps=1, precision="fp32", **options))) as train_step:
        return validate(train_step, Event())


def test_validation_loss_weights_every_token_equally(tiny_folder):
    rows = [(DOCUMENTS[0], "A"), (DOCUMENTS[1], " ".join(SENTENCES[:3])), (DOCUMENTS[2], "The cat.")]
    task = sl.Summarization(tiny_folder("t5"), rows, valid=rows, generation=SHORT)
    figures, _ = validated(task, batch_tokens=1)
    assert figures["loss"] == pytest.approx(task.model(**first_update(task).tensors()).loss.item(), rel=1e-5)


class PeakTensorMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.now, self.peak = weakref.WeakSet(), 0, 0

    def _free(self, size):
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in self.held:
                self.held.add(storage)
                self.now += (size := storage.nbytes())
                weakref.finalize(storage, self._free, size)
        self.peak = max(self.peak, self.now)
        return result


def test_validation_memory_does_not_grow_with_the_validation_set(tiny_folder):
    def peak(rows):
        options = {"scored_rows": None, "generation": {"max_new_tokens": 2}}
        task = sl.Summarization(tiny_folder("t5"), ROWS, valid=ROWS[:1] * rows, **options)
        with PeakTensorMemory() as memory:
            _, outputs = validated(task, batch_tokens=1024)
        assert len(outputs) == rows
        return memory.peak

    assert peak(500) <= 1.01 * peak(64)


def test_the_command_line_trains_summarises_and_scores(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    records = [{"source": [DOCUMENTS[2]], "target": ["The cat drinks.", "Milk."]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "documents.txt").write_text(f"{DOCUMENTS[2]}\n")
    (tmp_path / "references.txt").write_text("The cat drinks.\n")
    train = (
        "train summarization --train rows.jsonl --valid rows.jsonl --columns source target --output-dir run"
    )
    train += " --steps 25 --eval-every 25 --lr 1e-2 --max-new-tokens 12 --precision fp32 --model"
    assert main([*train.split(), str(tiny_folder("t5"))]) == 0
    assert main(["summarize", "run", "documents.txt", "--output", "outputs.txt"]) == 0
    assert (tmp_path / "outputs.txt").read_text() == "The cat drinks.\n"
    capsys.readouterr()
    assert main(["score", "outputs.txt", "references.txt", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mean-rouge"] == 1
