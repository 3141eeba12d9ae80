"""Next-token pretraining: every token is predicted once, and documents do not see each other."""

import math
import pickle
import tracemalloc
from collections import Counter
from unicodedata import normalize

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chat import WORDS, chat, tiny_model, tiny_tokenizer
from tiny_tasks import losses_of
from widget_driver import Driver

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.cli.main import main
from seqlab.shards.token_writing import write_token_file
from seqlab.tasks.pretraining.sources import _occurrences
from seqlab.training.objective import Objective

BITS = "bits_per_character"
TEXTS = [" ".join(WORDS[start:] * (1 + start % 3)) for start in range(12)]
BEKWEL = [f"Zɛɛb nɛ mɛkɔŋ {word}: ɛlɛɛ náá, bɛ ghɛŋ ɛ́." for word in WORDS]
TOKENIZER = tiny_tokenizer()
MODEL = tiny_model(TOKENIZER)


def task_of(documents=TEXTS, model=None, **options):
    defaults = {"tokenizer": TOKENIZER, "max_length": 16, "extend": False}
    return sl.CausalLM(model or tiny_model(TOKENIZER), documents, **defaults | options)


def windows(task, **plan):
    """The line and ids of each window of an epoch."""
    for batch in task.updates(**{"batch_tokens": 64, "seed": 0, "epoch": 0} | plan):
        side = batch.sides["text"]
        ids, labels, lines = (
            each[side.real] for each in (side.ids, side.arrays["labels"], side.notes["lines"])
        )
        assert (side.arrays["labels"][~side.real] == NO_LOSS).all() and (labels == ids)[labels >= 0].all()
        starts = np.flatnonzero(labels == NO_LOSS)
        if side.is_packed:
            assert starts.tolist() == np.flatnonzero(side.arrays["position_ids"][side.real] == 0).tolist()
        yield from zip(
            lines[starts].tolist(), (each.tolist() for each in np.split(ids, starts[1:])), strict=True
        )


def expected_windows(ids, width):
    return [ids[start : start + width] for start in range(0, len(ids) - 1, width - 1)]


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 300), max_size=30), min_size=1, max_size=6).filter(any),
    st.integers(2, 12),
    st.booleans(),
    st.sampled_from(["<s>", None]),
)
def test_every_token_is_predicted_once_from_the_one_before(tmp_path_factory, documents, width, across, bos):
    tokenizer = tiny_tokenizer(bos_token=bos)
    end, start = tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids(bos or "</s>")
    file = write_token_file([[ids] for ids in documents], tmp_path_factory.mktemp("t") / "t", vocabulary=400)
    task = task_of(file, MODEL, tokenizer=tokenizer, max_length=width, across_documents=across)
    texts = [[start, *ids, end] for ids in documents if ids]
    if across:
        texts = [texts[0] + [index for ids in texts[1:] for index in ids[start == end :]]]
    assert sorted(ids for _, ids in windows(task)) == sorted(
        window for ids in texts for window in expected_windows(ids, width)
    )
    assert (
        task.report.dropped == Counter("empty" for ids in documents if not ids) and not task.report.truncated
    )


def test_text_keeps_its_white_space_and_spells_out_special_tokens():
    text = "def one():\n\n    return  '</s>'\té " + "two\n three " * 4000 + "."
    task = task_of(
        [normalize("NFD", text), " \n"],
        tiny_model(TOKENIZER, max_position_embeddings=40_000),
        max_length=40_000,
    )
    [(_, [start, *ids, end])] = windows(task)
    assert (start, end) == (TOKENIZER.bos_token_id, TOKENIZER.eos_token_id) and end not in ids
    assert TOKENIZER.decode(ids) == text
    assert task.report.dropped == {"empty": 1}


@pytest.mark.parametrize("by", ["paragraph", "file"])
def test_a_text_file_keeps_its_indentation(tmp_path, by):
    text = "  def one():\n\tif two:\n        return three"
    (tmp_path / "code.txt").write_text(f"\n{text}\n \n")
    [(_, ids)] = windows(task_of(sl.read_documents(tmp_path / "code.txt", by=by), max_length=64))
    assert TOKENIZER.decode(ids[1:-1]) == text


@pytest.mark.parametrize("append_eod", [False, True])
def test_token_files_give_the_windows_of_their_text(tmp_path, append_eod):
    texts = [text.replace(" ", "\n  ", 1) for text in TEXTS]
    sl.write_tokens(texts, tmp_path / "t", tokenizer=TOKENIZER, append_eod=append_eod, keep_whitespace=True)
    assert list(windows(task_of(tmp_path / "t"))) == list(windows(task_of(texts)))


def test_a_corpus_stays_on_disk(tmp_path):
    ids = np.random.default_rng(0).integers(300, size=100_000)
    file = write_token_file(([ids] for _ in range(200)), tmp_path / "t", vocabulary=400)
    task_of(max_length=1024)  # whatever is imported on first use
    tracemalloc.start()
    task = task_of(tmp_path / "t", MODEL, max_length=1024)
    next(task.batches())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < file.ids.nbytes / 8 and len(pickle.dumps(task)) < file.ids.nbytes / 8


def test_unknown_tokens_are_counted_in_little_memory():
    ids = np.broadcast_to(np.uint16(7), 20_000_001)
    tracemalloc.start()
    counts = [_occurrences(ids, unknown) for unknown in (7, 8, None)]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == [len(ids), 0, 0] and peak < len(ids) / 8


@pytest.mark.parametrize(("family", "packed"), [("llama", True), ("gpt2", True), ("bloom", False)])
def test_the_loss_is_that_of_each_window_alone(family, packed):
    task = task_of(model=tiny_model(TOKENIZER, family, initializer_range=0.3))
    [batch] = task.updates(batch_tokens=4096, seed=0, epoch=0)
    alone = sum(
        task.model(torch.tensor([ids]), labels=torch.tensor([ids])).loss * (len(ids) - 1)
        for _, ids in windows(task)
    )
    torch.testing.assert_close(losses_of(Objective(task).eval(), batch)["token"].total, alone)
    [inputs] = task.batches(batch_tokens=4096)
    torch.testing.assert_close(task.model(**inputs).loss * (inputs["labels"] >= 0).sum(), alone)
    assert task.describe()["packed"] == packed != ("padded, not packed" in str(task.report))


def test_weights_are_shares_of_the_tokens_and_a_large_corpus_is_read_through_in_time():
    short, long = ["one"] * 60, [f"two {number:03} " + "three " * 5 for number in range(40)]
    task = task_of([3, short, 1, long], max_length=64)
    epochs = [[TOKENIZER.decode(ids) for _, ids in windows(task, epoch=epoch)] for epoch in range(4)]
    tokens = Counter()
    for _, ids in windows(task):
        tokens[len(ids) > 3] += len(ids)
    assert tokens[False] / tokens.total() == pytest.approx(0.75, abs=0.02) and "75% of the tokens" in str(
        task
    )
    seen = Counter(text for texts in epochs for text in texts if "two" in text)
    assert len(seen) == 40 and max(seen.values()) <= 2


def test_a_corpus_object_says_how_often_and_for_how_long_it_is_read():
    task = task_of(
        [sl.Corpus(["one"] * 3, weight=2), sl.Corpus(["two"] * 8, weight=0.5, epochs=2, name="old")]
    )
    counts = [
        Counter(TOKENIZER.decode(ids[1:-1]) for _, ids in windows(task, epoch=epoch)) for epoch in range(3)
    ]
    assert counts == [{"one": 6, "two": 4}, {"one": 6, "two": 4}, {"one": 6}]
    assert "old gives 40% of the tokens" in str(task) and "left out after epoch 2" in str(task)
    assert task.describe() != task_of([sl.Corpus(["one"] * 3), sl.Corpus(["two"] * 8)]).describe()


def test_updates_depend_only_on_seed_epoch_and_position():
    task = task_of([2, TEXTS, 1, WORDS])
    first = list(windows(task))
    assert list(windows(task, seed=1)) != first != list(windows(task, epoch=1))
    assert list(windows(pickle.loads(pickle.dumps(task)))) == first
    later = list(windows(task, start=2))
    assert 0 < len(later) < len(first) and later == first[-len(later) :]


def test_bits_per_character_are_exact_in_validation_and_evaluation(tmp_path):
    task = task_of(valid=[1, BEKWEL[:3], 1, TEXTS[:2]], max_length=7)  # windows end within characters
    run = sl.train(task, tmp_path, steps=1, precision="fp32")
    model, nats = hf.AutoModelForCausalLM.from_pretrained(run.model_dir), []
    for text in (texts := BEKWEL[:3] + TEXTS[:2]):
        ids = [TOKENIZER.bos_token_id, *TOKENIZER(text).input_ids, TOKENIZER.eos_token_id]
        parts = [torch.tensor([each]) for each in expected_windows(ids, 7)]
        nats.append(
            (sum(model(each, labels=each).loss.item() * (each.numel() - 1) for each in parts), len(ids) - 1)
        )
    bits = sum(each for each, _ in nats) / math.log(2) / sum(map(len, texts))
    assert run.metrics[BITS] == pytest.approx(bits, rel=1e-4)
    assert sl.evaluate(run.model_dir, texts).scores[BITS] == pytest.approx(bits, rel=1e-4)
    assert run.metrics["loss_source 1"] == pytest.approx(np.divide(*np.sum(nats[:3], axis=0)), rel=1e-4)


def test_a_test_set_of_another_job_is_pointed_to_job(tmp_path):
    run, pairs = sl.train(task_of(), tmp_path / "run", steps=1), [("one", "two")]
    languages = {"src_lang": "en", "tgt_lang": "yo"}
    with pytest.raises(sl.InputError, match=r"read for the job causal-lm\. For another, pass job="):
        sl.evaluate(run, sl.read_parallel(pairs, **languages))
    with pytest.raises(sl.InputError, match="name another job with job="):
        sl.evaluate(run, pairs, **languages)
    assert "chrf" in sl.evaluate(run, pairs, job="translation", max_new_tokens=2, **languages).scores


def test_a_config_gets_seeded_weights_and_learns_to_continue_and_stop(tmp_path):
    config = hf.LlamaConfig(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
    one, same, other = (task_of(["one two three four"] * 4, config, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(one.model.lm_head.weight, same.model.lm_head.weight)
    assert not torch.equal(one.model.lm_head.weight, other.model.lm_head.weight)
    assert len(one.model.lm_head.weight) == len(TOKENIZER) and config.vocab_size == 32_000
    sl.train(one, tmp_path, steps=30, lr=1e-2)
    assert one.respond("one two ") == "one two[ three four]"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": hf.T5Config()}, "needs a decoder-only model"),
        (
            {
                "model": hf.BertConfig(
                    hidden_size=12, num_hidden_layers=1, intermediate_size=8, initializer_range=1.0
                )
            },
            "left to right",
        ),
        ({"model": hf.LlamaConfig(), "trim": True}, "trim= is for a pretrained model"),
        ({"model": hf.LlamaConfig(), "quantize": "4bit"}, "quantize= is for a pretrained model"),
        ({"documents": [sl.Corpus(WORDS, tag="<bt>")]}, "Leave out tag="),
        ({"valid": sl.Corpus(WORDS, weight=2)}, "Validation reads each document once"),
        ({"max_length": 1}, "max_length"),
        ({"max_length": 10**6}, "positions"),
        ({"documents": ["", " "]}, "has no text, in 2 documents"),
        ({"valid": WORDS, "split": "8,1,1"}, "Give one of them"),
        ({"tokenizer": tiny_tokenizer(eos_token=None)}, "no token to end a document"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sl.InputError, match=message):
        task_of(**options)


def test_token_files_of_another_tokenizer_are_refused(tmp_path):
    write_token_file([[[5, 9000]]], tmp_path / "t", vocabulary=10_000)
    with pytest.raises(sl.InputError, match="holds the id 9000"):
        task_of(tmp_path / "t")
    with pytest.raises(sl.InputError, match="need text"):
        task_of(tmp_path / "t", subwords=5, extend=True)


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def real_words(request, tmp_path_factory):
    """The folder of a tiny model with a real byte-level tokenizer."""
    folder, tokenizer = tmp_path_factory.mktemp("real"), hf.AutoTokenizer.from_pretrained(request.param)
    for part in (tokenizer, tiny_model(tokenizer, tie_word_embeddings=True)):
        part.save_pretrained(folder)
    return folder


def embeddings(folder, tokens):
    tokenizer, model = (auto.from_pretrained(folder) for auto in (hf.AutoTokenizer, hf.AutoModelForCausalLM))
    return model.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(tokens)]


def test_subwords_train_under_lora_and_carry_over_from_pretraining_to_chat(real_words, tmp_path):
    stock, call = (
        hf.AutoTokenizer.from_pretrained(real_words),
        {"steps": 2, "lora": 2, "lr": 1e-2, "warmup": 0},
    )
    task = sl.CausalLM(real_words, BEKWEL, subwords=12, trim=True)
    added = task.report.tokens_added
    initial = (
        task.current_model.get_input_embeddings().weight[task.tokenizer.convert_tokens_to_ids(added)].clone()
    )
    first = sl.train(task, tmp_path / "first", **call)
    learned, saved = embeddings(first.model_dir, added), hf.AutoTokenizer.from_pretrained(first.model_dir)
    assert added and len(saved) < 1000 and (learned != initial).any(dim=1).all()
    assert len(saved(BEKWEL[0]).input_ids) < 0.75 * len(stock(BEKWEL[0]).input_ids)
    assert saved.decode(saved("ɓ 世界\n\tOK").input_ids) == "ɓ 世界\n\tOK"
    if stock.chat_template:
        ids = (
            each.apply_chat_template(chat("A"), add_generation_prompt=True).input_ids
            for each in (saved, stock)
        )
        assert saved.convert_ids_to_tokens(next(ids)) == stock.convert_ids_to_tokens(next(ids))

    talks, template = [chat("Say", text) for text in BEKWEL], None if stock.chat_template else "chatml"
    tuning = sl.Chat(first.model_dir, talks, template=template, cache=False)
    table = tuning.current_model.get_input_embeddings().weight
    assert torch.equal(table[tuning.tokenizer.convert_tokens_to_ids(added)], learned)
    second = sl.train(tuning, tmp_path / "second", **call)
    assert (embeddings(second.model_dir, added) != learned).any(dim=1).all()


def test_chat_learns_subwords_and_is_trimmed_with_its_template_intact(real_words, tmp_path):
    talks = [chat("Translate:\n\n    river", text) for text in BEKWEL]
    options = {"template": "chatml", "cache": False, "valid": talks[:1], "generation": {"max_new_tokens": 2}}
    plain, small = (
        sl.Chat(real_words, talks, **options | more) for more in ({}, {"subwords": 12, "trim": True})
    )

    def tokens(task, role):
        [batch] = task.validation_batches(batch_tokens=512)
        ids = batch.sides["text"].ids[np.isin(task.roles(batch)["text"], role)]
        return task.tokenizer.convert_ids_to_tokens(ids.tolist())

    assert tokens(small, ["prompt", "user"]) == tokens(plain, ["prompt", "user"])
    assert len(tokens(small, "target")) < 0.75 * len(tokens(plain, "target")) and len(small.tokenizer) < 1000
    assert small.tokenizer.convert_tokens_to_string(tokens(small, "target")) == BEKWEL[0] + "<|im_end|>"
    run = sl.train(small, tmp_path, steps=1)
    stops = hf.GenerationConfig.from_pretrained(run.model_dir).eos_token_id
    assert "<|im_end|>" in hf.AutoTokenizer.from_pretrained(run.model_dir).convert_ids_to_tokens(stops)


def test_four_bits_and_an_estimate(tmp_path):
    for part in (TOKENIZER, tiny_model(TOKENIZER, hidden_size=64, head_dim=16)):
        part.save_pretrained(tmp_path / "base")
    task = sl.CausalLM(tmp_path / "base", BEKWEL, valid=BEKWEL[:2], subwords=5, quantize="4bit")
    assert sl.estimate(task, lora=2).disk > 0
    run = sl.train(task, tmp_path / "run", steps=4, lora=2, lr=1e-2, warmup=0)
    assert run.settings["quantize"] == "4bit" and run.validation[BITS].is_monotonic_decreasing
    found = sl.evaluate(run, BEKWEL[:2], quantize="4bit").scores[BITS]
    assert found == pytest.approx(run.metrics[BITS], rel=0.02)


def test_the_viewer_shows_each_document_with_its_line():
    page = Driver(sl.BatchViewer(task_of(WORDS[:3])))
    assert all(word in page.text for word in WORDS[:3]) and "line 2" in page.text


def test_the_command_line_trains_a_blend_from_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (TOKENIZER, MODEL.config):
        part.save_pretrained("base")
    (tmp_path / "new.txt").write_text("\n".join(BEKWEL), encoding="utf-8")
    (tmp_path / "old.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    assert main("tokenize old.txt --output-prefix old --tokenizer base --keep-whitespace".split()) == 0  # noqa: SIM905
    command = "train causal-lm --model base --from-config --train 3 new.txt 1 old --split 8,2,0"
    assert main(f"{command} --max-length 32 --across-documents --steps 2 --output-dir run".split()) == 0
    run = sl.load_run("run")
    assert run.task_description["across documents"] and {BITS, "loss_old"} <= run.metrics.keys()


def test_coverage_says_what_bytes_cost(tiny_folder):
    found = sl.coverage(TOKENIZER, BEKWEL)
    warning = (
        f"may need several times as many tokens. This text needs {found.tokens_per_word:.1f} tokens a word"
    )
    assert warning in repr(found) and warning in Driver(sl.CoverageExplorer(TOKENIZER, BEKWEL)).text
    assert "bytes" not in repr(sl.coverage(tiny_folder("t5"), WORDS))
