"""The options of `Translation` for a language with little data."""

import pytest
import torch
import transformers as hf
from test_prompted import build as prompted
from tiny_jobs import assert_identical
from tiny_models import PAIRS
from tiny_tasks import interrupt_at, translation

import seqlab as sl
from seqlab.errors import InputError
from seqlab.vocab.encoding import decode_texts

CALL = {"steps": 6, "batch_tokens": 400, "precision": "fp32"}
SIDES = {"src_lang": "en", "tgt_lang": "de"}
SMALL = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
}
T5 = hf.T5Config(d_model=16, d_ff=16, num_layers=1, num_heads=1)


def sequences(task, name, **position):
    """The real ids of each sequence of an epoch, by its line."""
    found = {}
    for batch in task.updates(**{"batch_tokens": 400, "seed": 0, "epoch": 0} | position):
        side = batch.sides[name]
        found |= {
            line: ids[:size].tolist()
            for line, ids, size in zip(batch.lines, side.ids, side.lengths, strict=True)
        }
    return dict(sorted(found.items()))


@pytest.mark.parametrize("side", ["source", "target"])
def test_sampled_examples_spell_the_same_text_and_depend_on_seed_epoch_and_example(folders, side):
    plain, task = (translation(folders["t5"], valid=PAIRS, subword_sampling=rate) for rate in (0, 0.5))
    usual, first = sequences(plain, side), sequences(task, side)
    assert decode_texts(task.tokenizer, first.values()) == decode_texts(task.tokenizer, usual.values())
    assert first == sequences(task, side, batch_tokens=100)
    assert first not in (usual, sequences(task, side, epoch=1), sequences(task, side, seed=1))
    prefix = task.tokenizer("translate en to de:", add_special_tokens=False).input_ids
    assert side == "target" or all(ids[: len(prefix)] == prefix for ids in first.values())
    one, other = (next(each.validation_batches(batch_tokens=400)).sides[side].ids for each in (plain, task))
    assert (one == other).all()


def test_sampling_never_passes_a_length_limit(folders):
    longest = max(map(len, sequences(translation(folders["t5"]), "target").values()))
    task = translation(folders["t5"], subword_sampling=0.9, max_target_length=longest)
    assert (
        max(len(ids) for epoch in range(5) for ids in sequences(task, "target", epoch=epoch).values())
        == longest
    )


def test_a_decoder_only_model_is_sampled_within_its_prompt():
    plain, task = (prompted(pairs=PAIRS, subwords=30, subword_sampling=rate) for rate in (0, 0.5))
    usual, sampled = (next(each.batches(batch_tokens=400)) for each in (plain, task))
    assert not torch.equal(usual["input_ids"], sampled["input_ids"])
    for name in ("input_ids", "labels"):
        assert decode_texts(task.tokenizer, sampled[name]) == decode_texts(task.tokenizer, usual[name])


def test_a_sampled_run_resumes_exactly_and_only_at_its_rate(folders, tmp_path):
    def train(name, rate=0.3, **more):
        return sl.train(translation(folders["t5"], subword_sampling=rate), tmp_path / name, **CALL, **more)

    train("broken", progress=interrupt_at(4))
    with pytest.raises(InputError, match=r"subword sampling: was 0\.3"):
        train("broken", rate=0.1)
    assert_identical(train("broken"), train("whole"))


@pytest.mark.parametrize(
    "config", [T5, hf.MarianConfig(**SMALL), hf.M2M100Config(**SMALL), hf.BartConfig(**SMALL)]
)
def test_a_model_from_a_config_learns_and_opens_without_seqlab(config, tmp_path):
    pairs = [("one", "ení"), ("two", "èjì"), ("ten", "ẹ̀wá")]
    task = sl.Translation(config, pairs, subwords=5, **SIDES)
    run = sl.train(task, tmp_path, steps=60, lr=0.02, dropout=0)
    model, tokenizer = (
        each.from_pretrained(run.model_dir) for each in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer)
    )
    generated = model.generate(**tokenizer("ten", return_tensors="pt"), max_new_tokens=9)
    assert tokenizer.decode(generated[0], skip_special_tokens=True) == "ẹ̀wá"


def test_a_run_from_a_config_repeats_from_its_recipe(tmp_path):
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS))
    T5.save_pretrained(tmp_path / "shape")
    task = sl.Translation(
        hf.AutoConfig.from_pretrained(tmp_path / "shape"), tmp_path / "pairs.tsv", seed=3, **SIDES
    )
    run = sl.train(task, tmp_path / "run", **CALL)
    assert_identical(sl.run_recipe(run.folder, output_dir=tmp_path / "again"), run)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [(hf.LlamaConfig(), {}, "config of an encoder-decoder"), (T5, {"trim": True}, "for a pretrained model")],
)
def test_what_a_config_cannot_do_is_refused(config, options, message):
    with pytest.raises(InputError, match=message):
        sl.Translation(config, PAIRS, **SIDES, **options)


def test_the_shipped_recipe_runs_by_name_in_the_working_folder(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "ab\tɓɔŋɛ\n" * 30)
    with pytest.raises(InputError, match=r"new-language, line \d+: data.train is missing"):
        sl.run_recipe("new-language")
    corpora = {"train": "pairs.tsv", "valid": "pairs.tsv", "scored_rows": 2}
    run = sl.run_recipe("new-language", model=str(folders["t5"]), steps=2, **corpora, **SIDES)
    assert run.folder == tmp_path / "runs/new-language"
    assert "▁ɓɔŋɛ" in run.task_description["tokens added"]
