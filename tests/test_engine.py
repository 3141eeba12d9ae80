"""Greedy search, n-best lists, confidences, alignments, flags, streaming and export."""

import json
import math
import os
import sys
import threading
import tracemalloc
from functools import cache
from html.parser import HTMLParser
from types import SimpleNamespace

import ctranslate2
import numpy as np
import pytest
import torch
import transformers as hf
from tiny_models import FAMILIES, LANGUAGES, PAIRS
from tiny_tasks import assert_same_weights, translation, weights

import seqlab as sl
from seqlab.cli.main import main
from seqlab.inference import pipeline
from seqlab.inference.flags import loops
from seqlab.vocab.encoding import decode_texts, encode_texts, special_tokens

NEW_CODES = {"nllb": "new_Latn", "m2m100": "nc", "mbart": "nl_NS", "mbart50": "nl_NS"}
TAUGHT = [*PAIRS[:3], ("Thank you", "Ẹ ṣé, ɓa aɓa")]
SOURCES = [source for source, _ in TAUGHT + PAIRS[3:]]  # on most of which the model makes something up


@pytest.fixture(scope="module")
def taught(tiny_folder, tmp_path_factory):
    """A function from a family to the folder of a model that has learned new letters and a new code."""

    @cache
    def teach(family):
        task = translation(tiny_folder(family), family, pairs=TAUGHT, tgt_lang=NEW_CODES.get(family, "yo"))
        return sl.train(task, tmp_path_factory.mktemp("run"), steps=120, lr=1e-2, precision="fp32").model_dir

    return teach


def plain(folder, texts, **options):
    """What transformers alone gives for `texts`."""
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer = sl.Translator(folder).tokenizer
    rows = encode_texts(tokenizer, texts, prefix=model.config.seqlab["translation"]["prefix"])
    inputs = tokenizer.pad({"input_ids": rows}, return_tensors="pt")
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_attentions": True}
    found = model.generate(**inputs, **wanted, **options)
    return SimpleNamespace(**found, model=model, tokenizer=tokenizer, rows=rows)


def seqlab(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize("family", FAMILIES)
def test_dropping_ended_rows_changes_no_output(taught, family):
    folder, sizes = taught(family), []
    translator = sl.Translator(folder)
    translator.model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    for options in ({}, {"no_repeat_ngram_size": 2, "repetition_penalty": 1.3, "min_length": 12}):
        expected = plain(folder, SOURCES, max_length=30, **options)
        texts = translator.translate(SOURCES, max_length=30, **options)
        assert texts == decode_texts(expected.tokenizer, expected.sequences)
        assert len(set(texts)) >= len(TAUGHT)
    sizes.clear()
    translator.translate(SOURCES[: len(TAUGHT)], max_length=60)
    assert min(sizes) < max(sizes) == len(TAUGHT)


@pytest.mark.parametrize("option", [{"encoder_repetition_penalty": 2.0}, {"encoder_no_repeat_ngram_size": 1}])
def test_options_that_need_the_whole_batch_still_work(taught, option):
    expected = plain(taught("t5"), SOURCES, max_length=20, **option)
    texts = sl.Translator(taught("t5")).translate(SOURCES, max_length=20, **option)
    assert texts == decode_texts(expected.tokenizer, expected.sequences)


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in FAMILIES]
    + [("nllb", {"length_penalty": 0.5, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2})],
)
def test_candidates_are_what_beam_search_saw(taught, family, options):
    options, texts = {"num_beams": 3, "max_length": 24, **options}, SOURCES[2:7]
    seen = plain(taught(family), texts, num_return_sequences=2, **options)
    results = sl.Translator(taught(family)).inspect(texts, n=2, batch_size=3, **options)
    found = [candidate for candidates in results for candidate in candidates]
    assert [each.text for each in found] == decode_texts(seen.tokenizer, seen.sequences)
    assert [each.confidence for each in found] == pytest.approx(
        seen.sequences_scores.exp().tolist(), rel=1e-3
    )

    steps = seen.model.compute_transition_scores(seen.sequences, seen.scores, seen.beam_indices, True).exp()
    special, closing = special_tokens(seen.tokenizer), 2 if family == "mbart" else 1
    for row, each in enumerate(found):
        ids, beams = seen.sequences[row, 1:].tolist(), seen.beam_indices[row].tolist()
        kept = [at for at, beam in enumerate(beams) if beam >= 0 and ids[at] not in special]
        assert each.tokens == seen.tokenizer.convert_ids_to_tokens([ids[at] for at in kept])
        assert each.token_confidences == pytest.approx(steps[row, kept].tolist(), rel=1e-3)
        assert seen.tokenizer.convert_tokens_to_string(each.source_tokens).strip() == texts[row // 2]
        end = len(seen.rows[row // 2]) - closing
        own = slice(end - len(each.source_tokens), end)
        weights = torch.stack([seen.cross_attentions[at][1][beams[at], :, -1, own].mean(0) for at in kept])
        np.testing.assert_allclose(each.attention, weights / weights.sum(1, keepdim=True), atol=1e-3)
        assert [target for _, target in sorted(each.alignment, key=lambda pair: pair[1])] == [
            *range(len(kept))
        ]


def test_a_real_model_links_the_words_that_translate_each_other():
    translator = sl.Translator("google-t5/t5-small", src_lang="en", tgt_lang="fr")
    [[best]] = translator.inspect(["The red door is open."])
    links = {best.tokens[target]: best.source_tokens[source] for source, target in best.alignment}
    assert best.text == "La porte rouge est ouverte."
    assert (links["▁porte"], links["▁rouge"]) == ("▁door", "▁red")


def test_greedy_and_sampled_confidences(taught):
    translator = sl.Translator(taught("t5"))
    [[best]] = translator.inspect(SOURCES[5:6], max_length=20)
    seen = plain(taught("t5"), SOURCES[5:6], max_length=20)
    steps = seen.model.compute_transition_scores(seen.sequences, seen.scores, normalize_logits=True)
    assert best.confidence == pytest.approx(math.exp(steps.mean()), rel=1e-4)
    torch.manual_seed(0)
    [samples] = translator.inspect(SOURCES[5:6], n=4, do_sample=True, temperature=2.0, max_length=8)
    confidences = [each.confidence for each in samples]
    assert confidences == sorted(set(confidences), reverse=True)
    assert len(confidences) == 4


def test_inspection_leaves_a_loaded_model_as_it_was(taught):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(taught("nllb")).train()
    before = model.get_decoder().config._attn_implementation, model.generation_config.to_dict()
    sl.Translator(model).inspect(["Thank you"], n=2)
    assert (model.get_decoder().config._attn_implementation, model.generation_config.to_dict()) == before
    assert before[0] != "eager"
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ("Hello", {}, "brackets"),
        (["a"], {"n": 0}, "n must be"),
        (["a"], {"n": 3, "num_beams": 2}, "num_beams=3 or more"),
        (["a"], {"num_return_sequences": 2}, "inspect"),
    ],
)
def test_bad_inspections_are_refused(taught, texts, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.Translator(taught("t5")).inspect(texts, **options)


def test_flags_and_blanks(taught, capsys):
    translator, texts = sl.Translator(taught("nllb")), [PAIRS[2][0], " ", "ߒ dog", "dog " * 100_000]
    capsys.readouterr()
    clean, blank, unread, long = (best for [best] in translator.inspect(texts, max_new_tokens=40))
    assert (clean.text, clean.flags, blank.text, blank.flags, blank.alignment) == (
        PAIRS[2][1],
        [],
        "",
        [],
        [],
    )
    assert ("unknown_characters" in unread.flags, "source_cut" in long.flags) == (True, True)
    assert "1 text (number 4) had to be truncated to 512" in capsys.readouterr().err
    assert translator.inspect(texts[:1], max_new_tokens=3)[0][0].flags == ["hit_limit"]
    stuck = {"sequence_bias": [[translator.tokenizer.convert_tokens_to_ids(["a"]), 99.0]], "max_length": 40}
    assert translator.inspect(texts[:1], **stuck)[0][0].flags == ["hit_limit", "loops"]
    capsys.readouterr()
    translator.translate(["", *texts[:1] * 6], **stuck)
    assert "6 texts (number 2, 3, 4, 5, 6, ...) gave output that loops" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "source", "expected"),
    [
        ("Er ist der der der der der der", "He is the one.", True),
        ("我们的国家" * 4, "Our country", True),
        ("Ó sì wí fún wọn pé, ẹ máa lọ. " * 3, "And he told them to go.", True),
        ("Heilig, heilig, heilig ist der Herr", "Holy is the Lord", False),
        ("Es kostet 1 000 000 000 000 Euro", "It costs a trillion euros", False),
        ("Nein, nein, nein, nein, nein!", "No, no, no, no, no!", False),
        ("Nein, " * 40, "No, no, no, no, no!", True),
        ("", "", False),
    ],
)
def test_what_counts_as_a_loop(output, source, expected):
    assert loops(output, source) is expected


def test_peoples_translations_are_not_taken_for_loops(data):
    pairs = sl.read_parallel(data / "translation/mafand-en-yor/train.json", src_lang="en", tgt_lang="yor")
    assert sum(loops(row["yor"], row["en"]) for row in pairs["translation"]) <= 0.001 * len(pairs)


def test_results_show_users_text_as_text(taught):
    text = "<img src=x onerror=alert(1)> \x1b[31m $a$"
    results, tags = sl.Translator(taught("bart")).inspect([text, "dog " * 90], n=2, max_length=6), set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    for shown in (results, results[0], results[0][0]):
        parser.feed(shown._repr_html_())
        assert "&lt;img src=x" in shown._repr_html_()
        assert "<img src=x onerror=alert(1)> ⟨U+001B⟩" in repr(shown)
    assert tags == {"table", "thead", "tbody", "tr", "th", "td", "div", "bdi"}
    assert results[0][0]._repr_html_().count("•") == len(results[0][0].tokens) > 0
    assert "Only the first 80 tokens" in repr(results[1][0])


def test_the_batch_shrinks_when_the_memory_runs_out(taught, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "_CHUNK_TEXTS", 8)
    translator = sl.Translator(taught("nllb"))
    texts, results = translator.translate(SOURCES, max_length=20), translator.inspect(SOURCES, max_length=20)

    def at_most_three(_, inputs):
        if len(inputs[0]) > 3:
            raise torch.OutOfMemoryError

    translator.model.lm_head.register_forward_pre_hook(at_most_three)
    capsys.readouterr()
    assert translator.translate(SOURCES, max_length=20) == texts
    assert (
        capsys.readouterr().err.count("The memory ran out") == 2
    )  # 8 to 4 to 2, and not again for each chunk
    again = translator.inspect(SOURCES, max_length=20)
    assert [best.confidence for [best] in again] == pytest.approx(
        [best.confidence for [best] in results], 1e-4
    )


def test_the_command_keeps_lines_in_step_across_chunks(taught, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(pipeline, "_CHUNK_TEXTS", 3)
    pairs = [("", ""), TAUGHT[0], (" ", ""), ("", ""), ("", ""), ("\t", ""), TAUGHT[2], TAUGHT[3], ("", "")]
    lines = [source for source, _ in pairs] + ["Thank you ߒ\u2028"]
    (tmp_path / "in").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    files = [tmp_path / "in", "--output", tmp_path / "out", "--flags", tmp_path / "flags"]
    assert seqlab("translate", taught("nllb"), *files, "--max-new-tokens", 30) == 0
    *known, _, end = (tmp_path / "out").read_text(encoding="utf-8").split("\n")
    assert (known, end) == ([target for _, target in pairs], "")
    assert (tmp_path / "flags").read_text() == "10\tunknown_characters\n"
    assert "1 text (number 10) had characters" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["flags", "in", "out"]


def test_the_command_writes_before_its_input_ends(taught, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_CHUNK_TEXTS", 2)
    folder, partial, early = taught("nllb"), tmp_path / "out.partial", []
    os.mkfifo(tmp_path / "in")

    def feed():
        with (tmp_path / "in").open("w") as pipe:
            print("Thank you\n", file=pipe, flush=True)
            for _ in range(600):
                if (partial.exists() and partial.stat().st_size) or threading.Event().wait(0.1):
                    early.append(partial.read_text(encoding="utf-8"))
                    break
            print("Thank you", file=pipe)

    (feeder := threading.Thread(target=feed, daemon=True)).start()
    assert seqlab("translate", folder, tmp_path / "in", "--output", tmp_path / "out") == 0
    feeder.join()
    assert early == [f"{TAUGHT[3][1]}\n\n"]
    assert (tmp_path / "out").read_text(encoding="utf-8") == f"{TAUGHT[3][1]}\n\n{TAUGHT[3][1]}\n"


def test_the_commands_memory_does_not_grow_with_the_file(taught, tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_CHUNK_TEXTS", 200)
    folder, peaks = taught("t5"), []
    for count in (400, 8000):
        (tmp_path / "in").write_text(
            ("Thank you" + " " * 1000 + "\n" + (" " * 1000 + "\n") * 199) * (count // 200)
        )
        tracemalloc.start()
        seqlab("translate", folder, tmp_path / "in", "--output", tmp_path / str(count), "--max-new-tokens", 1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert (tmp_path / str(count)).read_text(encoding="utf-8").count("\n") == count
    assert peaks[1] < peaks[0] + 1e6  # the larger file has 8 MB


def test_a_bad_line_is_found_before_the_work_and_an_interrupt_leaves_no_finished_file(
    taught, tmp_path, monkeypatch, capsys
):
    command = ["translate", taught("t5"), tmp_path / "in", "--output", tmp_path / "out"]
    monkeypatch.setattr(pipeline, "_CHUNK_TEXTS", 1)
    (tmp_path / "in").write_bytes(b"Thank you\ncaf\xe9\n")
    assert seqlab(*command) == 2
    assert "line 2" in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]

    def interrupted(output, source):
        if source == "stop":
            raise KeyboardInterrupt

    monkeypatch.setattr(pipeline, "loops", interrupted)
    (tmp_path / "in").write_text("Thank you\nstop\n")
    assert seqlab(*command) == 130
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out.partial"]
    assert (tmp_path / "out.partial").read_text(encoding="utf-8").count("\n") == 1
    assert "out.partial" in capsys.readouterr().err


@pytest.mark.parametrize("family", FAMILIES)
def test_an_extended_models_export_writes_the_same(taught, tmp_path, family):
    translator, texts = sl.Translator(taught(family)), ["", *SOURCES, "“Hi” — ߒ you"]
    exported = sl.Translator(translator.export(tmp_path / "new"))
    for options in ({"max_length": 40}, {"max_length": 7}, {"max_length": 30, "min_length": 20}):
        assert list(exported.stream(texts, None, **options)) == list(
            translator.stream(texts, None, **options)
        )
    assert exported.translate(["Thank you"], num_beams=3) == [TAUGHT[3][1]]


@pytest.mark.parametrize("family", ["t5", "nllb", "mbart"])
def test_an_export_needs_no_seqlab_and_gives_the_same_probabilities(taught, tmp_path, family):
    folder = sl.Translator(taught(family)).export(tmp_path)
    tokenizer, engine = (
        hf.AutoTokenizer.from_pretrained(folder / "tokenizer"),
        ctranslate2.Translator(str(folder)),
    )
    usage = json.loads((folder / "tokenizer/config.json").read_text())["seqlab"]["translation"]
    source = tokenizer.convert_ids_to_tokens(tokenizer(usage["prefix"] + SOURCES[6]).input_ids)
    code = [[usage["tgt_lang"]]] if family in NEW_CODES else None
    steps = list(
        engine.generate_tokens(source, code and code[0], max_decoding_length=9, return_log_prob=True)
    )
    [[best]] = sl.Translator(taught(family)).inspect([SOURCES[6]], max_length=12)
    steps = [step for step in steps if step.token_id not in special_tokens(tokenizer)]
    assert [step.token for step in steps] == best.tokens[: len(steps)] != []
    assert [math.exp(step.log_prob) for step in steps] == pytest.approx(
        best.token_confidences[: len(steps)], 1e-3
    )


def test_the_export_command_stores_the_direction_and_quantizes(taught, tiny_folder, tmp_path, capsys):
    src_lang, tgt_lang = LANGUAGES["nllb"]
    languages = ["--src-lang", src_lang, "--tgt-lang", tgt_lang]
    assert seqlab("export", tiny_folder("nllb"), "--output-dir", tmp_path / "stock", *languages) == 0
    stock = sl.Translator(tiny_folder("nllb"), src_lang=src_lang, tgt_lang=tgt_lang)
    assert sl.Translator(tmp_path / "stock").direction == stock.direction

    (tmp_path / "in").write_text("Thank you\n\n")
    for kind in ("float32", "float16", "bfloat16", "int8"):
        assert (
            seqlab("export", taught("nllb").parent, "--output-dir", tmp_path / kind, "--quantization", kind)
            == 0
        )
        capsys.readouterr()
        assert seqlab("translate", tmp_path / kind, tmp_path / "in") == 0
        assert capsys.readouterr().out == f"{TAUGHT[3][1]}\n\n"
    assert (tmp_path / "int8/model.bin").stat().st_size < (tmp_path / "float32/model.bin").stat().st_size


@pytest.mark.parametrize("quantization", ["float32", "float16", "bfloat16", "int8"])
def test_an_export_leaves_the_model_as_it_was(taught, tmp_path, quantization):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(taught("t5"))
    before = weights(model)
    sl.Translator(model).export(tmp_path, quantization=quantization)
    assert_same_weights(weights(model), before)


def test_what_an_export_cannot_do_is_refused(taught, tiny_folder, tmp_path, monkeypatch):
    translator = sl.Translator(taught("t5"))
    exported = sl.Translator(translator.export(tmp_path / "good"))
    (tmp_path / "file").touch()
    for attempt, message in [
        (lambda: translator.export(tmp_path / "good"), "already exists"),
        (lambda: translator.export(tmp_path / "file/new"), "Cannot write"),
        (lambda: translator.export(tmp_path / "new", quantization="int9"), "Did you mean 'int8'"),
        (lambda: sl.Translator(tiny_folder("led")).export(tmp_path / "new"), "Cannot export a led"),
        (lambda: exported.export(tmp_path / "new"), "export already"),
        (lambda: exported.inspect(["a"]), "only translates"),
        (lambda: exported.translate(["a"], do_sample=True, typical_p=0.5), "has no typical_p"),
    ]:
        with pytest.raises(sl.InputError, match=message):
            attempt()
    (tmp_path / "good/model.bin").write_bytes(b"damaged")
    with pytest.raises(sl.InputError, match="cannot load"):
        sl.Translator(tmp_path / "good")
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    for attempt in (lambda: translator.export(tmp_path / "new"), lambda: sl.Translator(tmp_path / "good")):
        with pytest.raises(sl.InputError, match=r"pip install 'seqlab\[ctranslate2\]'"):
            attempt()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "good"]
