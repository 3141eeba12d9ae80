"""A saved model behaves as it was scored: in use, in an export, in a later task and in plain transformers."""

import json

import ctranslate2
import pytest
import transformers as hf
from tiny_chat import counting, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_models import PAIRS

import seqlab as sl

DIRECTION = {"src_lang": "en", "tgt_lang": "de"}
DECODING = {"num_beams": 4, "max_new_tokens": 6, "no_repeat_ngram_size": 2}
CALL = {"steps": 8, "lr": 1e-2, "precision": "fp32"}


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    options = {"prefix": "<2de> ", "max_length": 12, "max_target_length": 30, "generation": DECODING}
    task = sl.Translation(tiny_folder("t5"), PAIRS, valid=PAIRS, **DIRECTION, **options)
    return sl.train(task, tmp_path_factory.mktemp("run"), **CALL)


def test_a_translator_gives_the_outputs_that_were_scored(run):
    sources, translator = list(run.outputs.source), sl.Translator(run.model_dir)
    assert translator.translate(sources) == list(run.outputs.prediction)
    assert translator.translate(sources, num_beams=1) != list(run.outputs.prediction)


def test_so_does_plain_transformers(run):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model_dir)
    prefix = model.config.task_specific_params["translation_en_to_de"]["prefix"]
    texts = [prefix + text for text in run.outputs.source]
    ids = model.generate(**tokenizer(texts, truncation=True, padding=True, return_tensors="pt"))
    assert [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)] == list(
        run.outputs.prediction
    )


def test_an_export_keeps_the_decoding_and_the_length(run, tmp_path, said):
    export = sl.Translator(run.model_dir).export(tmp_path / "export")
    assert hf.GenerationConfig.from_pretrained(export / "tokenizer").num_beams == 4
    sl.Translator(export, max_length=400).translate(["word " * 30])
    assert "truncated" not in said()
    sl.Translator(export).translate(["word " * 30])
    assert "truncated to 12 tokens" in said()


@pytest.mark.parametrize("device", [None, "cuda"])
def test_an_export_on_a_gpu_without_its_libraries(run, tmp_path, monkeypatch, said, device):
    class WithoutCublas:
        def translate_batch(self, *_, **__):
            raise RuntimeError("Library libcublas.so.12 is not found or cannot be loaded")

    export, real = sl.Translator(run.model_dir).export(tmp_path / "export"), ctranslate2.Translator
    expected = sl.Translator(export).translate(["Hello"])
    monkeypatch.setattr(ctranslate2, "get_cuda_device_count", lambda: 1)
    monkeypatch.setattr(
        ctranslate2,
        "Translator",
        lambda path, kind, **rest: WithoutCublas() if kind == "cuda" else real(path, kind, **rest),
    )
    if device:
        with pytest.raises(sl.InputError, match="device='cpu'"):
            sl.Translator(export, device=device)
    else:
        assert sl.Translator(export).translate(["Hello"]) == expected
        assert "runs on the CPU" in said()


def test_a_later_task_takes_its_defaults_from_the_model(run):
    task = sl.Translation(run.model_dir, PAIRS, valid=PAIRS, **DIRECTION)
    assert (task.describe()["prefix"], task.report.limits) == ("<2de> ", {"source": 12, "target": 30})
    assert task.model.generation_config.num_beams == 4
    other = sl.Translation(run.model_dir, PAIRS, src_lang="en", tgt_lang="fr", max_length=50)
    assert (other.describe()["prefix"], other.report.limits["source"]) == ("translate en to fr: ", 50)


def test_a_task_that_was_never_trained_leaves_no_defaults(tiny_folder):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5"))
    sl.Translation(model, PAIRS, prefix="<2de> ", max_length=12, generation=DECODING, **DIRECTION)
    task = sl.Translation(model, PAIRS, **DIRECTION)
    assert (task.describe()["prefix"], task.report.limits["source"]) == ("translate en to de: ", 512)
    assert model.generation_config.num_beams in (None, 1)


def test_a_model_of_the_first_release_keeps_the_old_defaults_with_a_notice(run, tmp_path, said):
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    del model.config.seqlab_trained
    for name in ("max_length", "max_target_length"):
        del model.config.seqlab["translation"][name]
    assert sl.Translation(model, PAIRS, **DIRECTION).describe()["prefix"] == "translate en to de: "
    assert "trained with prefix='<2de> '" in said()


def test_an_option_with_no_effect_is_named_and_the_model_still_saves(tiny_folder, tmp_path, said):
    task = sl.Translation(tiny_folder("t5"), PAIRS, generation={"length_penalty": 2.0}, **DIRECTION)
    saved = sl.train(task, tmp_path, steps=1).model_dir / "generation_config.json"
    assert "length_penalty in generation= has no effect" in said()
    assert "length_penalty" not in json.loads(saved.read_text())


def test_a_summariser_keeps_its_lengths_and_decoding(tiny_folder, tmp_path):
    decoding = {"num_beams": 2, "length_penalty": 2.0, "min_length": 3}
    first = sl.Summarization(tiny_folder("t5"), PAIRS, max_length=900, prefix="tl;dr: ", generation=decoding)
    later = sl.Summarization(sl.train(first, tmp_path, steps=1).model_dir, PAIRS)
    assert later.describe() | {"tokens added": []} == first.describe() | {"tokens added": []}


def test_a_chat_model_can_be_made_greedy_and_keeps_its_options(tmp_path):
    model = tiny_model(tokenizer := tiny_tokenizer())
    model.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9)
    options = {"generation": {"do_sample": False}, "template_options": {"thinks": False}, "max_length": 40}
    run = sl.train(
        tiny_chat_task(counting(8), tokenizer=tokenizer, model=model, **options), tmp_path, steps=1
    )
    saved = hf.GenerationConfig.from_pretrained(run.model_dir)
    assert (saved.do_sample, saved.temperature) == (False, None)
    later = sl.Chat(run.model_dir, counting(8), cache=False).describe()
    assert (later["template options"], later["length limits"]) == ({"thinks": False}, {"text": 40})
