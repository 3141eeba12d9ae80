"""machine.py's trainer and engine: what its own tests assert, its options, and none of its twelve faults."""

import gc
import json
import math
import sys
import weakref
from pathlib import Path

import datasets
import pytest
import torch
import transformers as hf
from datasets import Dataset
from tiny_models import LANGUAGES, PAIRS
from tiny_tasks import assert_same_weights, weights

import seqlab as sl
from seqlab.compat import (
    HuggingFaceNmtEngine,
    HuggingFaceNmtModelTrainer,
    ProgressStatus,
    add_lang_code_to_tokenizer,
)

RARE = "Ḏ Ḻ ḻ Ṉ ॽ a\u200cb a\u200db"
SEGMENTS = ["This is a test string", "Hello, world!"]
NLLB = dict(zip(("src_lang", "tgt_lang"), LANGUAGES["nllb"], strict=True))


def dataset(pairs=PAIRS[:10], sides=("src", "tgt")):
    return Dataset.from_list([{"translation": dict(zip(sides, pair, strict=True))} for pair in pairs])


def arguments(folder, **options):
    return hf.Seq2SeqTrainingArguments(
        str(folder), **{"num_train_epochs": 1, "learning_rate": 0.01, **options}
    )


def load(folder):
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder)


@pytest.fixture
def train(tiny_folder, tmp_path):
    """Train a family's tiny model, save it in a folder of this name, and give that folder."""

    def train(family, name="out", corpus=None, *, model=None, args=None, callbacks=(), **options):
        options = dict(zip(("src_lang", "tgt_lang"), LANGUAGES[family], strict=True)) | options
        given = arguments(tmp_path / name, **args or {}), dataset() if corpus is None else corpus
        with HuggingFaceNmtModelTrainer(model or str(tiny_folder(family)), *given, **options) as trainer:
            trainer.train(*callbacks)
            trainer.save()
        train.stats = trainer.stats
        return tmp_path / name

    return train


def encoded(folder, text=RARE):
    with HuggingFaceNmtEngine(folder, **NLLB) as engine:
        return engine.tokenizer.encode(text)


# What upstream's tests assert


def test_one_epoch_changes_the_translation(train, tiny_folder):
    options = {"src_lang": "en", "tgt_lang": "de", "max_length": 20}
    with HuggingFaceNmtEngine(tiny_folder("m2m100"), **options) as engine:
        before = engine.translate(PAIRS[0][0]).translation
    folder = train("m2m100", corpus=dataset(sides=("en", "de")))
    with HuggingFaceNmtEngine(folder, **options) as engine:
        assert engine.translate(PAIRS[0][0]).translation != before


@pytest.mark.parametrize(("source", "target"), [(True, True), (True, False), (False, True)])
def test_missing_characters_and_joiners_are_learned_from_the_chosen_sides(train, tiny_folder, source, target):
    corpus = dataset([(RARE * source + " x" + "ɓ" * (not source), RARE * target + " y" + "ɓ" * (not target))])
    folder = train("nllb", corpus=corpus, add_unk_src_tokens=source, add_unk_tgt_tokens=target)
    stock, extended = (hf.AutoTokenizer.from_pretrained(each) for each in (tiny_folder("nllb"), folder))
    assert encoded(folder) != encoded(tiny_folder("nllb"))
    assert extended.decode(extended.encode(RARE), skip_special_tokens=True) == RARE
    assert extended.unk_token_id in extended.encode("ɓ")
    joined = "a\u200cb a\u200db"
    before, after = (each.backend_tokenizer.normalizer.normalize_str(joined) for each in (stock, extended))
    assert after == joined != before


def test_nothing_missing_or_both_flags_off_changes_no_encoding(train, tiny_folder):
    off = train("nllb", "off", dataset([(RARE, RARE)]), add_unk_tgt_tokens=False)
    whole = train("nllb", "whole", add_unk_src_tokens=True)
    for text in (RARE, *PAIRS[4]):
        assert encoded(off, text) == encoded(whole, text) == encoded(tiny_folder("nllb"), text)


@pytest.mark.parametrize(
    ("family", "code", "token"),
    [
        ("nllb", "new_lang", "new_lang"),
        ("mbart", "nl_NS", "nl_NS"),
        ("mbart50", "nl_NS", "nl_NS"),
        ("m2m100", "nc", "__nc__"),
    ],
)
def test_a_new_code_survives_saving(tiny_folder, tmp_path, family, code, token):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder(family))
    old, special = tokenizer.get_vocab(), set(tokenizer.all_special_tokens)
    assert token not in tokenizer.added_tokens_encoder
    for _ in range(2):
        add_lang_code_to_tokenizer(tokenizer, code)
    tokenizer.save_pretrained(tmp_path)
    reloaded = type(tokenizer).from_pretrained(tmp_path)
    for each in (tokenizer, reloaded):
        assert each.added_tokens_encoder[token] == len(old)
        assert each.get_vocab() == old | {token: len(old)}
        assert set(each.all_special_tokens) == special | {token}
    assert family == "nllb" or tokenizer.lang_code_to_id[code] == len(old)
    tokenizer.src_lang = code
    assert len(old) in tokenizer.encode("Hello")


def test_two_results_each_whose_confidences_agree(tiny_folder):
    options = {"src_lang": "en", "tgt_lang": "de", "num_beams": 2, "max_length": 10}
    codes = hf.AutoTokenizer.from_pretrained(tiny_folder("m2m100")).all_special_ids
    model = load(tiny_folder("m2m100"))
    model.lm_head.weight.data[codes] *= 0.01  # or random weights would write codes, which are not tokens
    with HuggingFaceNmtEngine(model, **options) as engine:
        results = engine.translate_n_batch(2, SEGMENTS)
        assert engine.translate_n(2, SEGMENTS[1]) == results[1]
        assert [each.translation for each in engine.translate_batch(SEGMENTS)] == [
            r[0].translation for r in results
        ]
    assert [len(each) for each in results] == [2, 2]
    for best, second in results:
        assert best.sequence_confidence >= second.sequence_confidence
        for each in (best, second):
            expected = math.exp(sum(map(math.log, each.confidences)) / (len(each.target_tokens) + 1))
            assert each.sequence_confidence == pytest.approx(expected, rel=0.01)


def test_an_unsupported_code_is_refused_at_construction(tiny_folder):
    with pytest.raises(ValueError, match="qaa"):
        HuggingFaceNmtEngine(tiny_folder("m2m100"), src_lang="qaa", tgt_lang="de")


# The trainer


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("t5", {"weight_decay": 0.3, "adam_beta2": 0.9, "lr_scheduler_type": "cosine", "warmup_steps": 0.25}),
        ("marian", {"label_smoothing_factor": 0.2, "max_grad_norm": 0.1, "dataloader_drop_last": True}),
        ("t5", {"optim": "adafactor", "per_device_train_batch_size": 2}),
    ],
)
def test_the_weights_are_those_that_seq2seqtrainer_reaches(train, tiny_folder, tmp_path, family, options):
    options = {"per_device_train_batch_size": 4, "num_train_epochs": 1.5, "learning_rate": 1e-3, **options}
    options |= {"train_sampling_strategy": "sequential", "adam_epsilon": 1e-4, "save_strategy": "no"}
    ours = load(train(family, args=options, add_unk_tgt_tokens=False))

    model, tokenizer = load(tiny_folder(family)), hf.AutoTokenizer.from_pretrained(tiny_folder(family))
    for name, table in model.named_parameters():
        table.requires_grad_("embed_positions" not in name)  # Marian's sinusoids are not saved
    prefix = "translate en to de: " * (family == "t5")
    rows = [tokenizer(prefix + source, text_target=target) for source, target in PAIRS[:10]]
    collator, args = hf.DataCollatorForSeq2Seq(tokenizer, model), arguments(tmp_path / "theirs", **options)
    result = hf.Seq2SeqTrainer(model, args, data_collator=collator, train_dataset=rows).train()
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == result.global_step
    torch.testing.assert_close(weights(ours), weights(model), atol=2e-5, rtol=1e-4)


def test_progress_is_reported_after_each_check(train):
    calls = []
    train("t5", args={"max_steps": 20}, callbacks=(calls.append, lambda: calls.append("check")))
    assert calls[::2] == ["check"] * 21
    assert [status.step for status in calls[1::2]] == list(range(21))
    assert calls[11] == ProgressStatus(5, 0.25, None, 20)


class Canceled(Exception):
    pass


def cancel_at(step):
    reports = []

    def check():
        if len(reports) == step:
            raise Canceled

    return reports.append, check


def test_cancelling_saves_nothing_more_and_the_run_resumes_exactly(train, tmp_path):
    args = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 3}
    whole = weights(load(train("t5", "whole", args=args)))
    for step in (0, 1, 5):
        with pytest.raises(Canceled):
            train("t5", args=args, callbacks=cancel_at(step))
        saved = {path.parent.name for path in tmp_path.glob("out/**/*.safetensors")}
        assert saved == ({"step-2", "step-4"} if step == 5 else set())

    def resumed(name, **options):
        reports = []
        assert_same_weights(
            weights(load(train("t5", name, args=args | options, callbacks=[reports.append]))), whole
        )
        return [status.step for status in reports]

    older = {"resume_from_checkpoint": str(tmp_path / "out/run/checkpoints/step-2")}
    assert resumed("elsewhere", **older) == [0, 3, 4, 5, 6]
    assert resumed("out") == [0, 5, 6]
    assert resumed("out", resume_from_checkpoint=str(tmp_path / "out/run/checkpoints/step-4")) == [0, 5, 6]
    assert len(list(tmp_path.glob("out/run.earlier/checkpoints/step-6"))) == 1


def test_save_writes_what_upstream_does_and_a_model_object_follows(tiny_folder, tmp_path):
    model = load(tiny_folder("nllb"))
    corpus = dataset([("Hello", "ɓa")], LANGUAGES["nllb"])
    with HuggingFaceNmtModelTrainer(model, arguments(tmp_path), corpus, *LANGUAGES["nllb"]) as trainer:
        with pytest.raises(RuntimeError, match="train"):
            trainer.save()
        trainer.train()
        trainer.save()
    assert model.name_or_path == str(tmp_path)
    assert_same_weights(weights(load(tmp_path)), weights(model))
    for name in ("train_results.json", "all_results.json"):
        assert json.loads((tmp_path / name).read_text()) == trainer.stats.metrics
    assert hf.TrainerState.load_from_json(tmp_path / "trainer_state.json").global_step == 1
    assert HuggingFaceNmtEngine(model, max_length=3).translate("ɓ").source_tokens[-1] == "ɓ"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"neftune_noise_alpha": 5.0, "optim": "sgd"}, r"optim='sgd'[\s\S]*neftune_noise_alpha"),
        ({"eval_strategy": "steps"}, "eval_strategy: .*valid="),
        ({"push_to_hub": True}, "push_to_hub"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"average_tokens_across_devices": False}, "average_tokens_across_devices"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"cycles": 2}}, "lr_scheduler_kwargs"),
        ({"lr_scheduler_type": "greedy"}, "lr_scheduler_type"),
        ({"resume_from_checkpoint": True}, "no checkpoint"),
        ({"resume_from_checkpoint": "checkpoint-500"}, "not a seqlab checkpoint"),
        ({"dataloader_drop_last": True, "per_device_train_batch_size": 11}, "dataloader_drop_last"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused_by_name(train, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        train("t5", args=options)
    assert not list(tmp_path.glob("out/*"))


def test_bad_calls_of_the_trainer_are_refused(train, tiny_folder, tmp_path):
    for options, message in [
        ({"tgt_lang": None}, "needs both"),
        ({"corpus": PAIRS}, "must be a Dataset"),
        ({"corpus": dataset(sides=("en", "de"))}, "sides are .*en.*languages are eng_Latn"),
        ({"corpus": Dataset.from_dict({"text": ["a"]})}, "column 'translation'"),
    ]:
        with pytest.raises(ValueError, match=message):
            train("nllb", **options)
    args = arguments(tmp_path)
    args.output_dir = None
    with pytest.raises(ValueError, match="output_dir"):
        HuggingFaceNmtModelTrainer(str(tiny_folder("t5")), args, dataset()).train()


def test_lengths_are_cut_and_sampling_follows_the_arguments(train, tiny_folder):
    def batches(name, **args):
        model, seen = load(tiny_folder("nllb")), []
        model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
        args |= {"per_device_train_batch_size": 2}
        train("nllb", name, model=model, args=args, max_src_length=17, max_tgt_length=6)
        assert {inputs["decoder_input_ids"].shape[1] for inputs in seen} == {6}
        return [inputs["input_ids"].tolist() for inputs in seen[-5:]]

    grouped = [len(rows[0]) for rows in batches("grouped", train_sampling_strategy="group_by_length")]
    assert grouped == sorted(grouped, reverse=True)
    assert grouped[-1] < grouped[0] == 17
    assert batches("a", seed=1, data_seed=7) == batches("b", seed=7) != batches("c", seed=1)


@pytest.fixture
def machine_corpus(monkeypatch, tmp_path):
    """A function from two files to the corpus that the real machine.py makes of them."""
    monkeypatch.syspath_prepend(Path(sys.prefix, "sil-machine"))  # where `make setup` puts it
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    corpora = pytest.importorskip("machine.corpora")
    yield lambda source, target: corpora.TextFileTextCorpus(source).align_rows(
        corpora.TextFileTextCorpus(target)
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "machine"]:
        del sys.modules[name]  # or later engines would give its types


def write_sides(folder, pairs):
    for name, texts in zip(("source.txt", "target.txt"), zip(*pairs, strict=True), strict=True):
        (folder / name).write_text("\n".join(texts) + "\n", encoding="utf-8")
    return folder / "source.txt", folder / "target.txt"


def test_a_corpus_of_machine_py_is_learned(train, machine_corpus, tmp_path):
    pairs = [("Good morning", "Ẹ káàárọ̀"), ("Not yet translated", ""), ("Thank you", "ɓa aɓa")]
    corpus = machine_corpus(*write_sides(tmp_path, pairs))
    folder = train("nllb", corpus=corpus, tgt_lang="new_Latn", args={"max_steps": 80})
    assert train.stats.train_corpus_size == 2
    with HuggingFaceNmtEngine(folder, src_lang="eng_Latn", tgt_lang="new_Latn") as engine:
        assert [engine.translate(source).translation for source, _ in pairs[::2]] == ["Ẹ káàárọ̀", "ɓa aɓa"]


# The engine


def test_tokens_in_greedy_confidence_and_attentions_off(tiny_folder):
    engine = HuggingFaceNmtEngine(tiny_folder("marian"), device=-1, max_length=6, truncation=True)
    result = engine.translate("The dog sleeps.")
    assert engine.translate(result.source_tokens) == result
    assert engine.translate(["▁", "T", "h", "e"]).source_tokens == ["▁", "T", "h", "e"]
    assert result.sequence_confidence == -1.0
    pairs = [tuple(map(int, pair.split("-"))) for pair in str(result.alignment).split()]
    assert pairs == sorted(pairs) == result.alignment.to_aligned_word_pairs()
    assert len(pairs) == result.alignment.column_count == len(result.target_tokens) > 0
    assert result.alignment[pairs[0]]
    assert result.alignment.get_column_aligned_indices(pairs[0][1]) == [pairs[0][0]]
    assert [each.translation for each in engine.translate_batch(["", []])] == ["", ""]
    quiet = HuggingFaceNmtEngine(tiny_folder("marian"), max_length=6, output_attentions=False)
    assert str(quiet.translate("The dog sleeps.").alignment) == ""
    with pytest.raises(ValueError, match="num_beams=2"):
        engine.translate_n(2, "Hello")
    with pytest.raises(ValueError, match="number 2"):
        engine.translate_batch(["Hello", None])


def test_closing_frees_only_a_model_that_the_engine_loaded(tiny_folder):
    with HuggingFaceNmtEngine(tiny_folder("marian")) as engine:
        loaded = weakref.ref(engine._decoder.translator.model.lm_head)
    assert loaded() is None
    with pytest.raises(RuntimeError, match="closed"):
        engine.translate("Hello")
    model = load(tiny_folder("marian"))
    HuggingFaceNmtEngine(model).close()
    gc.collect()
    assert_same_weights(weights(model), weights(load(tiny_folder("marian"))))


# The twelve faults


def test_fault_1_the_folder_guard_fires(train, tiny_folder, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"notes\.txt"):
        train("t5")
    (tmp_path / "out/checkpoint-500").mkdir()
    with pytest.raises(ValueError, match="checkpoint-500"):
        train("t5")
    for steps in (2, 1):
        args = arguments(tmp_path / "out", max_steps=steps)
        args.overwrite_output_dir = True
        HuggingFaceNmtModelTrainer(str(tiny_folder("t5")), args, dataset()).train()
        assert len(sl.load_run(tmp_path / "out/run").history) == steps
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


def first_tokens(folder):
    model, tokenizer = load(folder), hf.AutoTokenizer.from_pretrained(folder)
    return tokenizer.convert_ids_to_tokens(
        model.generate(**tokenizer("Hi", return_tensors="pt"), max_length=4)[0]
    )


def test_fault_2_m2m100_is_forced_to_the_codes_token(train):
    assert first_tokens(train("m2m100", tgt_lang="es"))[:2] == ["</s>", "__es__"]


def test_fault_3_mbart_starts_from_its_code_and_is_not_forced(train):
    folder = train("mbart")
    assert first_tokens(folder)[0] == "de_DE"
    assert hf.GenerationConfig.from_pretrained(folder).forced_bos_token_id is None


def test_fault_4_new_unigram_entries_score_no_higher_than_old_ones(train):
    folder = train("t5", corpus=dataset([("a", "ɓ")]))
    scores = dict(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"])
    assert scores["ɓ"] <= scores["a"] < 0


@pytest.mark.parametrize("family", ["t5", "nllb", "mbart50"])
def test_fault_5_old_ids_and_the_normalizer_survive_a_reload(train, tiny_folder, family):
    old = hf.AutoTokenizer.from_pretrained(tiny_folder(family)).get_vocab()
    new = hf.AutoTokenizer.from_pretrained(train(family, corpus=dataset([("a", RARE)]), tgt_lang="new_Latn"))
    assert old.items() < new.get_vocab().items()
    assert sorted(new.get_vocab().values()) == list(range(len(new)))
    assert new.decode(new.encode(RARE), skip_special_tokens=True) == RARE


def test_fault_6_a_reloaded_m2m100_accepts_its_new_code(train, tiny_folder, tmp_path):
    tokenizer, by_hand = hf.AutoTokenizer.from_pretrained(tiny_folder("m2m100")), tmp_path / "by hand"
    add_lang_code_to_tokenizer(tokenizer, "nc")
    tokenizer.save_pretrained(by_hand)
    load(tiny_folder("m2m100")).save_pretrained(by_hand)
    reloaded = hf.AutoTokenizer.from_pretrained(by_hand)
    add_lang_code_to_tokenizer(reloaded, "nc")
    assert reloaded.get_lang_id("nc") == tokenizer.get_lang_id("nc")

    trained = train("m2m100", "trained", tgt_lang="nc")
    further = train("m2m100", "further", dataset([("ɓa", "a")]), model=str(by_hand), src_lang="nc")
    for folder in (by_hand, trained, further):
        with HuggingFaceNmtEngine(folder, src_lang="nc", tgt_lang="nc", max_length=3) as engine:
            assert engine.tokenizer.convert_ids_to_tokens(engine.tokenizer.encode("Hi"))[0] == "__nc__"
            engine.translate("Hi")
    assert hf.AutoTokenizer.from_pretrained(further).encode("Hi")[0] == tokenizer.get_lang_id("nc")


def sources_read(model):
    """A list that gets the ids of each batch that the encoder reads."""
    read = []
    model.get_encoder().register_forward_pre_hook(
        lambda _, __, inputs: read.append(inputs["input_ids"]), with_kwargs=True
    )
    return read


@pytest.mark.parametrize(
    ("codes", "expected"), [(("en", "de"), "translate en to de: Hi"), ((None, None), "Hi")]
)
def test_fault_7_t5_gets_its_prefix_from_any_folder_and_never_one_of_none(
    train, tiny_folder, codes, expected
):
    languages, model = {"src_lang": codes[0], "tgt_lang": codes[1]}, load(tiny_folder("t5"))
    read = sources_read(model)
    HuggingFaceNmtEngine(model, max_length=2, **languages).translate("Hi")
    train("t5", corpus=dataset([("Hi", "Hallo")]), model=model, **languages)
    engine = HuggingFaceNmtEngine(model, max_length=2, **languages)
    engine.translate("Hi")
    assert {engine.tokenizer.decode(ids[0], skip_special_tokens=True) for ids in read} == {expected}


def test_fault_8_equal_codes_keep_two_sides(train, machine_corpus, tmp_path):
    corpus = machine_corpus(*write_sides(tmp_path, [("thou art", "you are")]))
    folder = train("nllb", corpus=corpus, tgt_lang="eng_Latn", args={"max_steps": 40})
    assert HuggingFaceNmtEngine(folder).translate("thou art").translation == "you are"
    with pytest.raises(ValueError, match="'src' and 'tgt'"):
        train("nllb", "other", dataset([("a", "b")], ("eng_Latn", "eng_Latn")), tgt_lang="eng_Latn")


def test_fault_9_metrics_a_total_no_empty_pairs_and_the_cache(train):
    reports, corpus = [], dataset([*PAIRS[:9], ("Alone", ""), (" ", "Allein")])
    args = {"num_train_epochs": 2, "gradient_checkpointing": True}
    folder = train("nllb", corpus=corpus, args=args, callbacks=[reports.append])
    assert train.stats.train_corpus_size == train.stats.metrics["train_samples"] == 9
    assert (train.stats.metrics["epoch"], train.stats.metrics["train_loss"] > 0) == (2, True)
    assert reports[-1] == ProgressStatus(4, 1.0, None, 4)
    assert sl.load_run(folder / "run").settings["gradient_checkpointing"]
    assert load(folder).config.use_cache
    assert load(folder).generation_config.use_cache is not False


def test_fault_10_backing_off_ends_and_keeps_moses(tiny_folder):
    model, tried = load(tiny_folder("nllb")), []

    def one_at_most(_, __, inputs):
        tried.append(len(inputs["input_ids"]))
        if tried[-1] > 1:
            raise torch.cuda.OutOfMemoryError

    model.get_encoder().register_forward_pre_hook(one_at_most, with_kwargs=True)
    options = {**NLLB, "batch_size": 4, "max_length": 3}
    engine = HuggingFaceNmtEngine(model, oom_batch_size_backoff_mult=0.8, **options)
    for _ in range(2):
        for result in engine.translate_batch(["“Hi” — you"] * 4):
            assert engine.tokenizer.convert_tokens_to_string(result.source_tokens) == '"Hi" - you'
    assert [size for size in tried if size > 1] == [4, 3, 2]
    with pytest.raises(torch.cuda.OutOfMemoryError):
        HuggingFaceNmtEngine(model, **options).translate_batch(["Hi"] * 4)
    assert tried[-1] == 4


def test_fault_11_an_unknown_source_token_shifts_no_link():
    result = HuggingFaceNmtEngine("google-t5/t5-small", prefix="translate English to French: ").translate(
        "The ߒ red door is open."
    )
    assert "<unk>" in result.source_tokens
    [linked] = result.alignment.get_column_aligned_indices(result.target_tokens.index("▁porte"))
    assert result.source_tokens[linked] == "▁door"


def test_fault_12_ranges_are_no_words_tabs_no_keys_and_unequal_files_refused(
    train, machine_corpus, tmp_path, capsys
):
    files = write_sides(tmp_path, [("a", "A B"), ("b", "<range>"), ("c", "C"), ("d", "D")])
    folder = train("nllb", corpus=machine_corpus(*files))
    assert train.stats.train_corpus_size == 2
    assert "Left out 2 pairs in verse ranges" in capsys.readouterr().err
    assert "<" not in hf.AutoTokenizer.from_pretrained(folder).get_vocab()

    files = write_sides(tmp_path, [("Price:\tten euros", "Preis:\tzehn Euro"), ("Thanks", "Danke")])
    pairs = sl.read_parallel(*files, src_lang="en", tgt_lang="de")
    assert pairs[0]["translation"] == {"en": "Price:\tten euros", "de": "Preis:\tzehn Euro"}
    files[1].write_text("Danke\n")
    with pytest.raises(ValueError, match=r"has 2 lines, but .* has 1"):
        sl.read_parallel(*files, src_lang="en", tgt_lang="de")


def test_trackers_are_told_and_a_changed_rate_is_refused(train):
    folder = train("t5", args={"max_steps": 2, "report_to": "tensorboard"})
    assert list(folder.rglob("events.out.tfevents.*"))
    with pytest.raises(ValueError, match="learning_rate: was"):
        train("t5", args={"max_steps": 4, "learning_rate": 0.5})


def test_training_twice_into_one_folder_with_added_characters(train, said):
    corpus = dataset([*PAIRS[:4], ("Hello", RARE)])
    before = hf.AutoTokenizer.from_pretrained(train("nllb", corpus=corpus, add_unk_tgt_tokens=False))
    folder = train("nllb", corpus=corpus)
    assert len(hf.AutoTokenizer.from_pretrained(folder)) > len(before)
    assert "differs from the finished run" in said() and not (folder / "model.earlier").exists()
    assert len(hf.AutoTokenizer.from_pretrained(sl.load_run(folder / "run.earlier").model_dir)) == len(before)


def test_an_unfinished_run_that_differs_is_refused_with_the_remedy(train):
    def cancel(status):
        if status.step == 2:
            raise TimeoutError

    args = {"max_steps": 4, "save_steps": 1}
    with pytest.raises(TimeoutError):
        train("t5", args=args, callbacks=[cancel])
    with pytest.raises(sl.InputError, match=r"(?s)learning_rate.*overwrite_output_dir = True"):
        train("t5", args=args | {"learning_rate": 0.5})


def test_overwriting_loses_no_file_of_the_users(train, tiny_folder, said):
    folder = train("t5")
    mine = [
        "config.json",
        "special_tokens_map.json",
        "notes.txt",
        "run/notes.txt",
        "run/model/best.safetensors",
    ]
    for name in mine:
        (folder / name).write_text(f"my {name}")
    args = arguments(folder)
    args.overwrite_output_dir = True
    with HuggingFaceNmtModelTrainer(str(tiny_folder("t5")), args, dataset()) as trainer:
        trainer.train()
        trainer.save()
    kept = {path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert all(f"my {name}".encode() in kept for name in mine)
    assert sorted(path.name for path in (folder / "model.earlier").iterdir()) == mine[:2]
    assert [path.name for path in (folder / "run.earlier").rglob("*.safetensors")] == ["best.safetensors"]
    assert "Moved 2 files" in said() and load(folder).config.model_type == "t5"


def test_with_machine_py_the_results_are_its_own(tiny_folder, machine_corpus, monkeypatch):
    machine = pytest.importorskip("machine.translation")
    options = {"num_beams": 2, "min_length": 4, "max_length": 6}
    result, blank = HuggingFaceNmtEngine(tiny_folder("marian"), **options).translate_batch([SEGMENTS[1], ""])
    assert type(result) is type(blank) is machine.TranslationResult
    assert type(result.alignment) is machine.WordAlignmentMatrix
    truecased = machine.UnigramTruecaser().truecase_translation_result(result)
    assert truecased.sources == [machine.TranslationSources.NMT] * len(result.target_tokens) != []
    assert [phrase.target_segment_cut for phrase in truecased.phrases] == [len(result.target_tokens)]
    monkeypatch.setitem(sys.modules, "machine.translation", None)
    plain = HuggingFaceNmtEngine(tiny_folder("marian"), **options).translate(SEGMENTS[1])
    assert type(plain) is not machine.TranslationResult and str(plain.alignment) == str(result.alignment)
    for name in ("translation", "source_tokens", "target_tokens", "confidences", "sequence_confidence"):
        assert getattr(plain, name) == getattr(result, name)
