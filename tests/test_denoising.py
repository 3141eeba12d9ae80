import copy
import pickle
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers as hf
from denoising_rows import TEXTS, rows_of, sentinel_ids
from tiny_models import FAMILIES, PAIRS

import seqlab as sl
from seqlab.cli.main import main
from seqlab.objectives.denoisers import Denoiser
from seqlab.shards.token_writing import write_token_file, write_tokens
from seqlab.vocab.saving import save_tokenizer

OBJECTIVES = ["t5", "t5_prefix_lm", "ul2"]
SMALL = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return hf.AutoTokenizer.from_pretrained(tiny_folder("t5"))


@pytest.fixture(scope="module")
def build(tiny_folder, tokenizer):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5"))

    def task(documents=TEXTS, **options):
        return sl.Denoising(
            copy.deepcopy(model), documents, **{"tokenizer": tokenizer, "max_length": 48} | options
        )

    return task


def ids_of(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False).input_ids


def numbered(folder, name, first, documents=20, length=50):
    """A token file in which document `i` is the id `first + i`, many times over."""
    rows = [[[first + number] * length] for number in range(documents)]
    return write_token_file(rows, folder / name, vocabulary=200).path.with_suffix("")


def ids_seen(task, batches=None):
    return Counter(index for _, text, _ in rows_of(task, batches) for index in text)


@pytest.mark.parametrize("across", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        *({"objective": objective} for objective in OBJECTIVES),
        {"objective": "ul2", "denoisers": "nemo"},
        {"sampling": "favor_long", "whole_words": True},
    ],
    ids=str,
)
def test_an_epoch_holds_every_token_once_within_the_limits(build, tokenizer, options, across):
    task, documents = build(across_documents=across, **options), ids_of(tokenizer, TEXTS)
    batches = list(task.updates(batch_tokens=400, seed=1, epoch=2))
    assert len(batches) == task.count_updates(batch_tokens=400, seed=1, epoch=2)
    assert max(batch.tokens for batch in batches) <= 400 and task.report.truncated == 0
    for side, limit in task.report.limits.items():
        assert max(batch.sides[side].ids.shape[1] for batch in batches) <= limit
    assert ids_seen(task, batches) == Counter(index for ids in documents for index in ids)
    lines = np.concatenate([batch.lines for batch in batches])
    for line, (_, text, _) in zip(lines, rows_of(task, batches), strict=True):
        source = [index for ids in documents[line - 1 : None if across else line] for index in ids]
        assert "".join(map(chr, text)) in "".join(map(chr, source))


def test_t5_inputs_fill_the_length_as_googles_do(build):
    task = build(TEXTS * 3, max_length=512)
    sizes = Counter()
    for batch in task.batches():
        sizes.update(
            zip(batch["attention_mask"].sum(1).tolist(), (batch["labels"] >= 0).sum(1).tolist(), strict=True)
        )
    assert sizes.most_common(1) == [((512, 114), sizes.total() - 1)]
    assert task.report.limits == {"input": 512, "target": 114} and task.report.tokens_added == []


def test_noise_follows_seed_and_epoch_and_any_update_can_be_first(build):
    task = build(TEXTS * 40, valid=TEXTS[:6], objective="ul2")

    def labels(start=0, **plan):
        updates = task.updates(**{"batch_tokens": 9000, "seed": 0, "epoch": 0} | plan, start=start)
        return [batch.arrays["labels"].tolist() for batch in updates]

    whole = labels()
    assert len(whole) > 9 and all(labels(start) == whole[start:] for start in (3, 7, 8, len(whole)))
    assert labels(seed=1)[0] != whole[0] != labels(epoch=1)[0]
    small, large = (sorted(rows_of(task, task.validation_batches(batch_tokens=size))) for size in (100, 5000))
    assert small == large


def test_a_mixture_has_its_weights_rates_and_mode_tokens(build):
    mixture = [
        replace(Denoiser.preset("paper")[0], weight=3, mode="[NLU]"),
        {"span": 6, "rate": 0.5, "mode": "[NLG]"},
        {"sampling": "prefix", "name": "never", "weight": 0},
    ]
    task = build(TEXTS * 20, objective="ul2", denoisers=mixture)
    rows = list(rows_of(task))
    assert task.report.tokens_added == ["[NLU]", "[NLG]"]
    assert {group for group, *_ in rows} == {"R1", "span6_rate0.5"}
    for name, share, rate in [("R1", 0.75, 0.15), ("span6_rate0.5", 0.25, 0.5)]:
        hidden = [flags for group, _, flags in rows if group == name]
        assert len(hidden) / len(rows) == pytest.approx(share, abs=0.04)
        assert np.concatenate(hidden).mean() == pytest.approx(rate, abs=0.01)


def test_sentinels_are_found_by_name_after_tokens_are_added(build, tokenizer):
    task = build([*TEXTS, "ɓaɗa ƙaƴa ŋa"])
    assert len(task.report.tokens_added) == 5
    labels = next(task.batches())["labels"]
    assert set(labels[:, 0].tolist()) == {tokenizer.convert_tokens_to_ids("<extra_id_0>")}


def test_the_101st_sentinel_is_added_before_training(build, tokenizer, tmp_path):
    assert build(max_length=1808).report.tokens_added == []
    task = build(TEXTS * 2, max_length=1810)
    assert task.report.tokens_added == ["<extra_id_100>"] and "<extra_id_100>" not in tokenizer.get_vocab()
    assert any(len(tokenizer) in batch["labels"] for batch in task.batches())
    assert task.model.config.seqlab_tokens == len(tokenizer) + 1
    save_tokenizer(task.tokenizer, tmp_path)


@pytest.mark.parametrize("family", [*FAMILIES, "pegasus", "led"])
def test_every_family_gets_sentinels_with_rows_and_keeps_its_old_logits(tiny_folder, tmp_path, family):
    stock = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder(family))
    task = sl.Denoising(tiny_folder(family), TEXTS[:6], objective="ul2", max_length=30, extend=False)
    assert task.report.tokens_added[-3:] == ["<extra_id_r>", "<extra_id_s>", "<extra_id_x>"]
    assert ids_seen(task).total() == sum(map(len, ids_of(task.tokenizer, TEXTS[:6])))
    batch = next(task.batches(batch_tokens=200))
    without = {name: value for name, value in batch.items() if name != "decoder_input_ids"}
    assert task.model(**batch).loss == task.model(**without).loss < 20
    probe, old = {"input_ids": torch.arange(5, 21)[None], "decoder_input_ids": torch.arange(5, 9)[None]}, 150
    torch.testing.assert_close(task.model(**probe).logits[..., :old], stock(**probe).logits[..., :old])
    save_tokenizer(task.tokenizer, tmp_path)
    assert sentinel_ids(hf.AutoTokenizer.from_pretrained(tmp_path)) == sentinel_ids(task.tokenizer)
    assert re.fullmatch(r"The \[.*\] sleeps\.", task.respond("The ___ sleeps."), re.DOTALL)


def test_a_config_takes_its_vocabulary_from_any_tokenizer_and_its_weights_from_the_seed(tiny_folder):
    config, options = hf.T5Config(**SMALL), {"tokenizer": tiny_folder("bart"), "max_length": 32}
    first, again, other = (sl.Denoising(config, TEXTS, seed=seed, **options) for seed in (0, 0, 1))
    assert first.model.config.vocab_size == len(first.tokenizer) and config.vocab_size == 32128
    assert first.model.config.pad_token_id == first.model.config.decoder_start_token_id == 1
    losses = [task.model(**next(first.batches())).loss for task in (first, again, other)]
    assert losses[0] == losses[1] != losses[2]


def test_a_target_that_cannot_fit_is_refused_with_both_values_that_would(build):
    with pytest.raises(sl.InputError, match="t5 can have 114 tokens, and the limit is 100") as refusal:
        build(max_length=512, max_target_length=100)
    target, source = map(
        int, re.search(r"max_target_length=(\d+), or with max_length=(\d+)", str(refusal.value)).groups()
    )
    assert build(max_length=512, max_target_length=target).report.limits["target"] == 114
    assert build(max_length=source, max_target_length=100).report.limits["target"] <= 100
    with pytest.raises(sl.InputError, match="would fit"):
        build(max_length=source + 1, max_target_length=100)


def test_the_models_positions_limit_a_target_and_a_refusal_leaves_it_unchanged(tiny_folder):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("bart"))
    rows = model.config.vocab_size
    with pytest.raises(sl.InputError, match=r"limit is 512\. It would fit with max_length=\d+\.$"):
        sl.Denoising(model, TEXTS, rate=0.7)
    assert model.config.vocab_size == rows


def test_prefix_lm_keeps_within_a_short_target_and_says_so(build, tokenizer):
    task = build(objective="t5_prefix_lm", max_target_length=9)
    assert max(batch["labels"].shape[1] for batch in task.batches()) == 9 and "below its rate" in repr(task)
    assert ids_seen(task).total() == sum(map(len, ids_of(tokenizer, TEXTS)))


def test_empty_and_single_token_documents_are_counted(build):
    texts = ["", TEXTS[0], "a", "  "]
    assert build(texts).report.dropped == {"empty": 2}
    within = build(texts, across_documents=False).report
    assert [row[:2] for row in within.dropped_rows] == [(1, "empty"), (4, "empty"), (3, "only one token")]


def test_a_typed_sentinel_is_text(build):
    task = build(["The dog <extra_id_0> sleeps </s> in the garden."])
    [(_, text, _)] = rows_of(task)
    assert not set(text) & set(task.tokenizer.all_special_ids)


def test_token_files_give_the_batches_of_their_text_and_pickle_as_paths(build, tokenizer, tmp_path):
    file = write_tokens(TEXTS * 100, tmp_path / "tokens", tokenizer=tokenizer, split_sentences=True)
    from_text, from_file = build(TEXTS * 100), build(tmp_path / "tokens")
    sent = pickle.loads(pickle.dumps(from_file))
    assert len({str(next(task.batches())["labels"].tolist()) for task in (from_text, from_file, sent)}) == 1
    assert all(len(pickle.dumps(task._train)) < file.ids.nbytes / 5 for task in (from_text, from_file))


def test_a_split_string_parts_the_documents_and_accounts_for_the_test_split(build, tmp_path):
    task = build(numbered(tmp_path, "a", 10), split="80,15,5")
    assert ids_seen(task) == dict.fromkeys(range(10, 26), 50)
    assert ids_seen(task, task.validation_batches(batch_tokens=99)) == dict.fromkeys(range(26, 29), 50)
    assert "held back, and not used: the last 1 of the 20 documents" in repr(task)


def test_an_empty_split_is_reported(build, tmp_path, capsys):
    prefix = numbered(tmp_path, "a", 10, documents=10)
    assert build(prefix, split="90/5/5").report.valid is None
    assert "The validation split is empty: '90/5/5' gives it none of the 10" in capsys.readouterr().err
    with pytest.raises(sl.InputError, match="training split is empty"):
        build(prefix, split="1,50,50")


def test_a_blend_has_its_weights_and_sources_may_be_given_by_split(build, tmp_path):
    small, large, held = (
        numbered(tmp_path, *each) for each in [("small", 10, 10), ("large", 50, 70), ("held", 30)]
    )
    task = build({"train": ["3", str(small), "1", str(large)], "validation": [held], "test": "unused"})
    firsts = [text[0] for _, text, _ in rows_of(task)]
    assert np.mean(np.less(firsts, 50)) == pytest.approx(0.75, abs=0.01)
    assert re.search(r"small gives 7[45]% of the examples, so an epoch reads it [56]\.\d\d times", repr(task))
    assert set(ids_seen(task, task.validation_batches(batch_tokens=99))) == set(range(30, 50))
    assert ids_seen(build([str(small), str(large)])).total() == 80 * 50
    assert build([1, TEXTS, 1, small]).report.read == len(TEXTS) + 10
    assert build(["1", "The dog sleeps.", "2", "The cat drinks."]).report.read == 4


def test_ids_of_another_tokenizer_are_refused_by_name(build, tmp_path):
    write_token_file([[[5, 6, 9999]]], tmp_path / "other", vocabulary=10_000)
    with pytest.raises(sl.InputError, match=r"other\.bin holds the id 9999.*tokenizer="):
        build(tmp_path / "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "UL2"}, "Did you mean 'ul2'"),
        ({"objective": "ul2", "rate": 0.3}, "has its own rate"),
        ({"objective": "ul2", "denoisers": "NeMo"}, "Did you mean 'nemo'"),
        ({"objective": "ul2", "denoisers": []}, "at least one"),
        ({"objective": "ul2", "denoisers": [(3, 0.15)]}, "or a dict"),
        ({"objective": "ul2", "denoisers": [{"rates": 0.1}]}, "Did you mean 'rate'"),
        ({"objective": "ul2", "denoisers": [{}, {}]}, "Two denoisers"),
        ({"objective": "ul2", "denoisers": [{"mode": "<extra_id_0>"}]}, "is a sentinel"),
        ({"denoisers": "nemo"}, 'needs objective="ul2"'),
        ({"objective": "t5_prefix_lm", "span": 3}, "no mean span"),
        ({"sampling": "prefix"}, "does not go with"),
        ({"sampling": "geometric", "span": 20}, "max_span=10"),
        ({"max_length": 2}, "It must be 4 or more"),
        ({"max_length": 10**9}, "limit of 65,536"),
        ({"max_length": 0}, "whole number"),
        ({"split": "90,10"}, "three numbers"),
        ({"split": "8,1,1", "valid": TEXTS}, "Give one of them"),
        ({"valid": ["", ""]}, "validation corpus has no text"),
        ({"documents": ["a"]}, "training corpus has no text of two tokens"),
        ({"documents": {"train": TEXTS, "validate": TEXTS}}, "Did you mean 'validation'"),
        ({"documents": [-1, TEXTS]}, "No weight may be negative"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(sl.InputError, match=message):
        build(**options)


def test_other_kinds_of_model_are_refused(tokenizer):
    with pytest.raises(sl.InputError, match="needs an encoder-decoder"):
        sl.Denoising(hf.BertConfig(), TEXTS, tokenizer=tokenizer)
    with pytest.raises(sl.InputError, match="tokenizer="):
        sl.Denoising(hf.T5Config(**SMALL), TEXTS)


def test_a_typed_text_is_filled_or_continued(build):
    assert build(objective="t5_prefix_lm").respond("The dog").startswith("The dog [")
    with pytest.raises(sl.InputError, match="no gaps"):
        build(objective="t5_prefix_lm").respond("The ___")
    with pytest.raises(sl.InputError, match="The sky is ___"):
        build().respond("The dog")


def test_ul2_logs_each_denoiser_and_its_model_goes_on_to_translation(build, tmp_path):
    task = build(objective="ul2", valid=TEXTS * 2)
    run = sl.train(task, tmp_path / "run", steps=3, batch_tokens=2000)
    names = {f"loss_{each.label}" for each in task.denoisers}
    assert len(names) == 7 and names <= set(run.history.columns) & set(run.metrics)
    assert (
        min(run.metrics[name] for name in names)
        < run.metrics["loss"]
        < max(run.metrics[name] for name in names)
    )
    following = sl.Translation(run.model_dir, PAIRS, src_lang="en", tgt_lang="de")
    assert following.tokenizer.get_vocab() == task.tokenizer.get_vocab()
    with pytest.raises(sl.InputError, match="denoisers"):
        sl.train(
            build(objective="ul2", denoisers="nemo", valid=TEXTS * 2),
            tmp_path / "run",
            steps=3,
            batch_tokens=2000,
        )


def test_the_commands_tokenize_and_train_on_a_blend(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(TEXTS)).encode())
    (tmp_path / "mix.json").write_text(
        '\ufeff[{"name": "long", "span": 8}, {"sampling": "prefix"}]', encoding="utf-8"
    )
    tokenize = (
        f"tokenize text.txt --output-prefix out/text --tokenizer {tiny_folder('t5')} --append-eod".split()
    )
    assert main(tokenize) == 0 and "24 documents" in capsys.readouterr().err
    assert main(tokenize) == 2 and "exists already" in capsys.readouterr().err
    command = f"train denoising --model {tiny_folder('t5')} --from-config"
    command += " --train 3 out/text 1 text.txt --split 8,2,0"
    command += " --objective ul2 --denoisers mix.json --max-length 32 --steps 2 --output-dir run"
    assert main(command.split()) == 0
    assert {"loss_long", "loss_prefix_rate0.15"} <= set(sl.load_run("run").metrics)


def wikitext(data, split):
    text = (data / f"text/wikitext-2/{split}.txt").read_text(encoding="utf-8")
    return re.sub(r" @(.)@ ", r"\1", text).replace("<unk>", "unk").splitlines()


def googles_row(ids, tokenizer, random):
    noise = round(0.15 * len(ids))
    spans = round(noise / 3)

    def parts(total):
        return np.diff([0, *np.sort(random.permutation(total - 1)[: spans - 1]) + 1, total])

    source, target, rest = [], [], iter(ids)
    for number, (kept, hidden) in enumerate(zip(parts(len(ids) - noise), parts(noise), strict=True)):
        sentinel = tokenizer.convert_tokens_to_ids(f"<extra_id_{number}>")
        source += [*(next(rest) for _ in range(kept)), sentinel]
        target += [sentinel, *(next(rest) for _ in range(hidden))]
    return [*source, 1], [*target, 1]


@torch.no_grad()
def test_stock_t5_does_as_well_on_our_batches_as_on_googles(data):
    texts = (data / "text/wikipedia/articles.txt").read_text(encoding="utf-8").splitlines()
    task = sl.Denoising("google-t5/t5-small", [text[:600] for text in texts], max_length=128, extend=False)
    (update,) = task.updates(batch_tokens=10**5, seed=0, epoch=0)
    ours = update.take(np.flatnonzero(update.sides["input"].lengths == 128))
    random = np.random.default_rng(0)
    source, target = zip(
        *(googles_row(text, task.tokenizer, random) for _, text, _ in rows_of(task, [ours])), strict=True
    )
    theirs = {"input_ids": torch.tensor(source), "labels": torch.tensor(target)}
    assert all(ours.arrays[name].shape == value.shape for name, value in theirs.items())
    our_loss, their_loss = (float(task.model(**inputs).loss) for inputs in (ours.tensors(), theirs))
    assert our_loss < their_loss + 0.2  # the two draws of spans differ by chance, by about 0.1


@pytest.fixture(scope="module")
def wikitext_tokens(data, tmp_path_factory):
    lines = wikitext(data, "valid")
    tokenizer = hf.T5Tokenizer(extra_ids=0).train_new_from_iterator(lines[:600], 400, show_progress=False)
    return tokenizer, write_tokens(
        lines[:1500], tmp_path_factory.mktemp("wiki") / "wiki", tokenizer=tokenizer
    )


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_small_t5_from_a_config_learns_on_wikitext(wikitext_tokens, tmp_path, objective):
    tokenizer, file = wikitext_tokens
    options = {"objective": objective, "split": "97,3,0", "tokenizer": tokenizer, "max_length": 16}
    task = sl.Denoising(hf.T5Config(**SMALL), file, **options)
    sl.train(task, tmp_path, steps=250, batch_tokens=900, lr=2e-2, eval_every=250, precision="fp32")
    (batch,) = task.validation_batches(batch_tokens=10**5)
    # Sentinels and EOS are easy, so the model is judged on text, against knowing only each piece's frequency.
    is_text, counts = (
        task.roles(batch)["target"] == "target",
        np.bincount(file.ids, minlength=len(tokenizer)) + 1,
    )
    is_text &= batch.arrays["labels"] != tokenizer.eos_token_id
    labels = batch.arrays["labels"][is_text]
    with torch.no_grad():
        logits = task.model(**batch.tensors()).logits[torch.tensor(is_text)][:, : len(tokenizer)]
    logits[:, tokenizer.eos_token_id] = -torch.inf
    by_model = float(torch.nn.functional.cross_entropy(logits, torch.tensor(labels)))
    assert by_model < -np.log(counts[labels] / counts.sum()).mean() - 0.1


@pytest.mark.parametrize("source", [["tokens/wikki", "tokens/newz"], ["3", "aa.txt", "1", "bb.txt"]])
def test_mistyped_paths_are_not_trained_on(tiny_folder, source):
    with pytest.raises(sl.InputError, match="looks like a path"):
        sl.Denoising(tiny_folder("t5"), source)


@pytest.mark.parametrize("name", ["seed", "epoch"])
def test_the_spans_of_one_row_move(build, name):
    task = build([PAIRS[13][0]], rate=0.5)
    rows = [row for number in range(8) for row in rows_of(task, **{name: number})]
    assert len(rows) == 8 and len({tuple(hidden) for *_, hidden in rows}) > 1


def test_it_takes_the_parts_that_split_gives(build):
    parts = sl.split(sl.read_documents([f"{number} {PAIRS[0][0]}" for number in range(20)]), valid=3)
    report = build(parts).report
    assert (report.read, report.valid.read) == (len(parts["train"]), 3)


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"quantize": "4bit"}])
@pytest.mark.parametrize(("job", "config"), [(sl.Denoising, hf.T5Config), (sl.MaskedLM, hf.BertConfig)])
def test_a_config_refuses_the_options_for_loading(tiny_folder, job, config, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))}= is for a pretrained model"):
        job(config(), TEXTS, tokenizer=tiny_folder("t5"), **option)
