"""The options of `Translation` for a language with little data."""

from collections import Counter, defaultdict
from itertools import permutations

import numpy as np
import pytest
import torch
import transformers as hf
from test_prompted import build as prompted
from tiny_jobs import assert_identical
from tiny_models import PAIRS
from tiny_tasks import interrupt_at, translation

import seqlab as sl
from seqlab.errors import InputError
from seqlab.vocab.alignment import count_links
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


WORDS = {"ɓɔŋɛ": "house", "ɗɨʃʉ": "water", "ʒɣʔɲ": "child", "ɸɵʂɯ": "river", "ɱɒɮʊ": "stone"}


def word_pairs():
    """Sentences of three words, in opposite orders in the two languages."""
    return [(" ".join(map(WORDS.get, each)), " ".join(each[::-1])) for each in permutations(WORDS, 3)]


@pytest.mark.parametrize("is_new_target", [True, False])
def test_a_new_word_starts_near_its_translation_and_old_embeddings_stay(is_new_target):
    pairs = [pair if is_new_target else pair[::-1] for pair in word_pairs()]
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    torch.manual_seed(0)
    model = hf.T5ForConditionalGeneration(
        hf.T5Config(d_model=64, d_ff=8, num_layers=1, decoder_start_token_id=0)
    )
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    before = [layer.weight.detach()[:32100].clone() for layer in (model.shared, model.lm_head)]
    task = sl.Translation(model, pairs, tokenizer=tokenizer, subwords="auto", **SIDES)
    for old, layer in zip(before, (model.shared, model.lm_head), strict=True):
        assert torch.equal(layer.weight[:32100], old)
        for word, meaning in WORDS.items():
            new = layer.weight[task.tokenizer.convert_tokens_to_ids(f"▁{word}")]
            assert tokenizer.decode(torch.cosine_similarity(new, old).argmax()).strip() == meaning


def test_alignment_counts_are_those_of_a_plain_ibm_model_1():
    random = np.random.default_rng(0)
    new, known = (
        [random.integers(0, 6, random.integers(1, 7)).tolist() for _ in range(30)] for _ in range(2)
    )
    probability = defaultdict(lambda: 1.0)
    for _ in range(5):
        counts = Counter()
        for one, other in zip(new, known, strict=True):
            for i, f in enumerate(one):
                gaps = (abs((i + 0.5) / len(one) - (j + 0.5) / len(other)) for j in range(len(other)))
                weights = [probability[f, e] * np.exp(-2 * gap) for e, gap in zip(other, gaps, strict=True)]
                for e, weight in zip(other, weights, strict=True):
                    counts[f, e] += weight / sum(weights)
        totals = {e: 3 + sum(count for (_, each), count in counts.items() if each == e) for _, e in counts}
        probability = {(f, e): count / totals[e] for (f, e), count in counts.items()}
    found = {(f, e): count for f, e, count in zip(*count_links(new, known), strict=True)}
    assert found == pytest.approx(dict(counts), rel=1e-4)


def test_a_number_of_subwords_keeps_the_released_settings(folders):
    plain, aligned = (
        translation(folders["t5"], pairs=word_pairs(), valid=PAIRS, subwords=5, **more)
        for more in ({}, {"align_embeddings": True})
    )
    assert not (plain.training_defaults or plain.tunes_generation or "embeddings" in plain.describe())
    assert not torch.equal(plain.model.shared.weight, aligned.model.shared.weight)


def test_auto_turns_the_recipe_on_unless_the_caller_chooses(folders, tmp_path):
    def task(**options):
        return translation(folders["t5"], pairs=word_pairs(), subwords="auto", **options)

    assert task(valid=PAIRS).tunes_generation and not task().tunes_generation
    assert not task(valid=PAIRS, scored_rows=0).tunes_generation
    assert not task(valid=PAIRS, generation={"num_beams": 2}).tunes_generation
    assert sl.train(task(), tmp_path / "default", steps=1).settings["dropout"] == 0
    assert sl.train(task(), tmp_path / "own", steps=1, dropout=0.2).settings["dropout"] == 0.2


def test_aligned_embeddings_are_saved_with_an_adapter(tmp_path):
    task = prompted(pairs=word_pairs(), subwords="auto")
    start = task.model.get_input_embeddings().weight.detach().clone()
    run = sl.train(task, tmp_path, steps=1, lora=2, lr=1e-9)
    torch.testing.assert_close(
        hf.AutoModelForCausalLM.from_pretrained(run.model_dir).get_input_embeddings().weight, start
    )
