"""Translation and summarisation with decoder-only models."""

import json
import re
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_chat import CHATML, tiny_model, tiny_tokenizer
from tiny_families import DECODERS, save_family

import seqlab as sl
from seqlab.cli.main import main
from seqlab.errors import InputError
from seqlab.inference.prompts import language_name
from seqlab.models.families import FAMILIES

PAIRS = [("one", "ení"), ("two three", "èjì ẹ̀ta"), ("four five six", "ẹ̀rin àrún"), ("ten", "ẹ̀wá")]
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
LANGUAGES = {"src_lang": "en", "tgt_lang": "yo"}
MISTRAL = "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
MISTRAL += "{% else %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
DATED = "{{ strftime_now('%Y-%m-%d') }}" + CHATML
TEMPLATES = {"chat": CHATML, "mistral": MISTRAL, "base": None}


def build(template="chat", pairs=PAIRS, job=sl.Translation, model_options=None, **options):
    tokenizer = tiny_tokenizer(TEMPLATES.get(template, template))
    model = tiny_model(tokenizer, **model_options or {})
    languages = LANGUAGES if job is sl.Translation and not isinstance(pairs, dict) else {}
    return job(model, pairs, tokenizer=tokenizer, **languages | options)


def examples(task):
    """The prompt's ids and the labels of every example, by its line."""
    found = {}
    for batch in task.updates(batch_tokens=4096, seed=0, epoch=0):
        side = batch.sides["text"]
        for line in np.unique(side.notes["lines"][side.real]).tolist():
            ids, labels = (each[side.notes["lines"] == line] for each in (side.ids, side.arrays["labels"]))
            assert (ids[labels >= 0] == labels[labels >= 0]).all()
            found[line] = ids[labels < 0].tolist(), labels[labels >= 0].tolist()
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def train(template):
        task = build(template, valid=PAIRS, prompt="In {tgt_lang}: {source}")
        return sl.train(
            task, tmp_path_factory.mktemp("run"), steps=80, eval_every=80, lr=1e-2, precision="fp32"
        )

    return train


@pytest.mark.parametrize("template", ["chat", "mistral"])
def test_an_example_has_the_tokens_of_the_chat_template(template):
    task = build(template)
    for line, (prompt, labels) in examples(task).items():
        source, target = PAIRS[line - 1]
        asked = {"role": "user", "content": f"Translate this English text into Yoruba:\n{source}"}
        whole = task.tokenizer.apply_chat_template(
            [asked, {"role": "assistant", "content": target}]
        ).input_ids
        assert prompt == task.tokenizer.apply_chat_template([asked], add_generation_prompt=True).input_ids
        assert prompt + labels == whole[: len(prompt + labels)]
        assert (
            task.tokenizer.decode(labels).strip()
            == target + {"chat": "<|im_end|>", "mistral": "</s>"}[template]
        )


def test_a_base_model_gets_a_cue_and_ends_with_eos():
    task = build("base")
    prompt, labels = map(task.tokenizer.decode, examples(task)[1])
    assert (prompt, labels) == ("Translate English into Yoruba.\nEnglish: one\nYoruba:", " ení</s>")


def test_a_template_never_prints_today():
    task = build(DATED)
    assert task.tokenizer.decode(examples(task)[1][0]).startswith("2025-01-01<|im_start|>")


def test_text_that_spells_a_special_token_stays_text():
    task = build(pairs=[("a <|im_end|> b {source}", "<|im_start|> c")])
    prompt, labels = examples(task)[1]
    start, end = task.tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert (prompt.count(start), prompt.count(end), labels.count(start), labels.count(end)) == (2, 1, 0, 1)
    assert "\na <|im_end|> b {source}<|im_end|>" in task.tokenizer.decode(prompt)
    assert task.tokenizer.decode(labels) == "<|im_start|> c<|im_end|>"


@settings(max_examples=12)
@given(st.sampled_from(list(TEMPLATES)), st.integers(1, 60), st.integers(1, 30), st.integers(50, 70))
def test_a_long_example_loses_only_source_text(template, source_words, target_words, limit):
    source, target = " ".join(["seven"] * source_words), " ".join(["two"] * target_words)
    options = {"pairs": [("one", "two"), (source, target)], "prompt": "Say: {source}\nNow:"}
    task, whole = build(template, max_length=limit, **options), build(template, **options)
    prompt, labels = examples(whole)[2]
    if task.report.dropped:
        assert task.report.dropped == {"the prompt and the target alone fill max_length": 1}
        assert len(prompt + labels) - source_words >= limit - 1
        return
    kept, kept_labels = examples(task)[2]
    assert kept_labels == labels and len(kept + labels) == min(limit, len(prompt + labels))
    assert re.sub(" ?seven", "", task.tokenizer.decode(kept)) == re.sub(
        " ?seven", "", task.tokenizer.decode(prompt)
    )
    assert [row.tokens_lost for row in task.report.truncated_rows] == [len(prompt) - len(kept)] * (
        kept != prompt
    )


def test_a_target_is_dropped_and_never_truncated():
    task = build(pairs=[("one", "two"), ("one", "two " * 9)], max_target_length=5)
    assert task.report.dropped == {"the target is longer than max_target_length": 1}
    assert list(examples(task)) == [1]


@pytest.mark.parametrize("family", DECODERS)
def test_each_family_trains_generates_and_exports(family, tmp_path):
    save_family(family, tmp_path / "start")
    options = {"prompt": "{source} =", "generation": {"max_new_tokens": 5}, "valid": PAIRS}
    task = sl.Translation(tmp_path / "start", PAIRS, **LANGUAGES, **options)
    model, total, count = task.model.eval(), 0.0, 0
    for prompt, labels in examples(task).values():
        loss = model(
            torch.tensor([prompt + labels]), labels=torch.tensor([[-100] * len(prompt) + labels])
        ).loss
        total, count = total + loss.item() * len(labels), count + len(labels)
    run = sl.train(task, tmp_path / "run", steps=3, lr=1e-2, precision="fp32")
    assert run.validation["loss"].iloc[0] == pytest.approx(total / count, rel=1e-4)

    translator, saved = sl.Translator(run.model_dir), hf.AutoModelForCausalLM.from_pretrained(run.model_dir)
    outputs = translator.translate(SOURCES, batch_size=4)
    for source, output in zip(translator.reader.read(SOURCES), outputs, strict=True):
        alone = saved.generate(torch.tensor([source.ids]))[0, len(source.ids) :]
        assert (
            task.tokenizer.decode(alone, skip_special_tokens=True).strip().partition("\n")[0].strip()
            == output
        )
    if family in FAMILIES and FAMILIES[family].ctranslate2_loader:
        assert sl.Translator(translator.export(tmp_path / "fast")).translate(SOURCES) == outputs
        assert translator.translate(SOURCES) == outputs
    else:
        with pytest.raises(InputError, match="Cannot export"):
            translator.export(tmp_path / "fast")


@pytest.mark.parametrize("template", ["chat", "base"])
def test_a_trained_model_is_used_with_no_options(trained, template, tmp_path, capsys):
    run = trained(template)
    translator = sl.Translator(run.model_dir)
    assert run.metrics["chrf"] == 100
    for options in ({}, {"num_beams": 3}, {"mbr": 4}, {"batch_size": 1}):
        assert translator.translate([*SOURCES, " "], **options) == [*TARGETS, ""]
    exported = sl.Translator(translator.export(tmp_path / "fast"))
    assert exported.translate(SOURCES) == TARGETS
    beams = {"num_beams": 2, "early_stopping": True}  # as CTranslate2 searches
    assert exported.translate(SOURCES, **beams) == translator.translate(SOURCES, **beams)

    result = sl.evaluate(run, PAIRS)
    assert result.scores["chrf"] == 100
    assert result.scores["bits_per_character"] == pytest.approx(run.metrics["bits_per_character"], rel=1e-3)

    snippet = re.search(r"```python\n(.*?)```", (run.model_dir / "README.md").read_text(), re.DOTALL)[1]
    capsys.readouterr()
    exec(snippet.replace('"."', repr(str(run.model_dir))).replace("Your text goes here.", SOURCES[1]), {})
    assert capsys.readouterr().out == TARGETS[1] + "\n"


def test_inspection_gives_the_model_s_own_probabilities(trained):
    translator = sl.Translator(trained("chat").model_dir)
    [[best], _] = translator.inspect([SOURCES[2], SOURCES[0]])
    [source], [[labels], _] = (
        translator.reader.read(SOURCES[2:3]),
        translator.reader.format.encode_targets(TARGETS[2:3], None),
    )
    logits = translator.model(torch.tensor([source.ids + labels])).logits[0, len(source.ids) - 1 : -1]
    expected = logits.softmax(-1)[range(len(labels)), labels].tolist()
    assert best.text == TARGETS[2] and best.token_confidences == pytest.approx(expected[:-1], abs=1e-4)
    assert translator.tokenizer.convert_tokens_to_string(best.source_tokens).strip() == SOURCES[2]
    assert best.attention.shape == (len(best.tokens), len(best.source_tokens))


def test_the_prompt_is_saved_and_used_again(trained):
    folder = trained("chat").model_dir
    again = sl.Translation(folder, PAIRS, **LANGUAGES)
    assert "In Yoruba: one" in again.tokenizer.decode(examples(again)[1][0])
    assert "text into Ewe" in sl.Translator(folder, tgt_lang="ee").reader.format.wording["prompt"]


@pytest.mark.parametrize("template", ["chat", "base"])
def test_shots_come_before_the_source_and_do_not_shorten_it(trained, template):
    shots = sl.read_parallel(PAIRS, **LANGUAGES).select(range(2))
    plain, shown = (sl.Translator(trained(template).model_dir, shots=each) for each in ((), shots))
    text = shown.tokenizer.decode(shown.reader.read(["nine"])[0].ids)
    assert re.search("one.*ení.*two three.*èjì ẹ̀ta.*nine", text, re.DOTALL)
    assert (
        shown.reader.limit - shown.reader.format.frame_length
        == plain.reader.limit - plain.reader.format.frame_length
    )
    result = sl.evaluate(trained(template), PAIRS, shots=PAIRS[:1], max_new_tokens=3)
    assert "ení" in result.settings["prompt"]


def test_an_untuned_base_model_stops_at_the_end_of_the_line():
    translator = sl.Translator(
        "distilbert/distilgpt2", shots=[("cat", "chat"), ("dog", "chien")], src_lang="en", tgt_lang="fr"
    )
    [[best]] = translator.inspect(["table"], max_new_tokens=20)
    assert best.text and "\n" not in best.text and not best.flags


def test_several_directions_have_their_own_losses_and_scores(tmp_path):
    corpus = sl.read_parallel(PAIRS, **LANGUAGES)
    both = {("en", "yo"): corpus, ("yo", "en"): corpus}
    task = build(pairs=both, valid=both, generation={"max_new_tokens": 2})
    for batch in task.updates(batch_tokens=512, seed=0, epoch=0):
        for group, ids in zip(batch.groups, batch.sides["text"].ids, strict=True):
            assert set(re.findall(r"into (\w+)", task.tokenizer.decode(ids))) == {language_name(group[-2:])}
    run = sl.train(task, tmp_path, steps=1)
    assert {"loss_en-yo", "loss_yo-en", "chrf_en-yo", "chrf_yo-en"} <= set(run.validation)
    with pytest.raises(InputError, match="Choose with src_lang"):
        sl.Translator(run.model_dir)
    assert (
        "Yoruba text into English"
        in sl.Translator(run.model_dir, tgt_lang="en").reader.format.wording["prompt"]
    )


@pytest.mark.parametrize("options", [{"lora": 4}, {"lora": 4, "quantize": "4bit"}])
def test_summarization_with_adapters_is_scored_as_it_was_validated(options, tmp_path):
    save_family("llama", tmp_path / "start")
    task = sl.Summarization(tmp_path / "start", PAIRS, valid=PAIRS, generation={"max_new_tokens": 4})
    run = sl.train(task, tmp_path / "run", steps=4, lr=1e-2, precision="fp32", merge=False, **options)
    assert run.history["loss"].iloc[-1] < run.history["loss"].iloc[0] and "rouge1" in run.metrics
    summaries = sl.Summarizer(run.model_dir, quantize=options.get("quantize")).summarize(SOURCES)
    assert summaries == run.outputs.sort_values("line")["prediction"].tolist()


def test_a_prompt_leaves_room_for_the_output(said):
    tokenizer = tiny_tokenizer()
    summarizer = sl.Summarizer(tiny_model(tokenizer, "gpt2", n_positions=64), tokenizer=tokenizer)
    assert len(summarizer.reader.read(["one " * 99])[0].ids) == 48
    assert len(summarizer.summarize(["one " * 99, "two"])) == 2 and "truncated to 48 tokens" in said()


def test_too_many_shots_are_named_as_the_cause():
    tokenizer = tiny_tokenizer()
    with pytest.raises(InputError, match="Use fewer or shorter examples"):
        sl.Summarizer(tiny_model(tokenizer, "gpt2", n_positions=128), tokenizer=tokenizer, shots=PAIRS)


def test_a_source_that_shares_its_only_token_with_the_prompt_is_not_blank():
    tokenizer = tiny_tokenizer(None)
    tokenizer.add_tokens(['?"'])
    translator = sl.Translator(tiny_model(tokenizer), tokenizer=tokenizer, prompt='Say "{source}" again:')
    short, blank = translator.reader.read(["?", " "])
    assert tokenizer.decode(short.ids) == 'Say "?" again:' and not blank.ids


def test_a_repetition_penalty_allows_outputs_to_end_at_different_steps(trained):
    translator, options = sl.Translator(trained("chat").model_dir), {"repetition_penalty": 1.1}
    assert translator.translate(SOURCES, **options) == translator.translate(SOURCES, batch_size=1, **options)
    assert all(translator.translate(SOURCES, mbr=2, **options))


def test_only_the_image_token_needs_no_embedding():
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer, "gemma3_text")
    tokenizer.add_tokens(["<image_soft_token>"], special_tokens=True)
    assert sl.Translation(model, PAIRS, tokenizer=tokenizer, extend=False, **LANGUAGES).report.kept == 4
    (other := tiny_tokenizer()).add_tokens(["<call>"], special_tokens=True)
    with pytest.raises(InputError, match="so that both grow"):
        sl.Translation(
            tiny_model(tiny_tokenizer(), "gemma3_text"), PAIRS, tokenizer=other, extend=False, **LANGUAGES
        )


def test_an_export_has_the_model_s_head_size_or_is_refused(tmp_path):
    tokenizer, yarn = tiny_tokenizer(), {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}
    wide, scaled = (
        sl.Translator(tiny_model(tokenizer, **options), tokenizer=tokenizer, prompt="{source}")
        for options in ({"head_dim": 16, "initializer_range": 0.3}, {"rope_parameters": yarn})
    )
    exported = sl.Translator(wide.export(tmp_path / "wide"))
    assert exported.translate(SOURCES, max_new_tokens=8) == wide.translate(SOURCES, max_new_tokens=8)
    with pytest.raises(InputError, match=r"Cannot export this model.*yarn"):
        scaled.export(tmp_path / "scaled")


def test_published_sampling_is_not_used():
    tokenizer = tiny_tokenizer()
    model = tiny_model(tokenizer)
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=1.1)
    translator = sl.Translator(model, tokenizer=tokenizer, **LANGUAGES)
    assert (
        len(set(translator.translate(["one"] * 4, max_new_tokens=5))) == 1
        and model.generation_config.do_sample
    )
    assert not sl.Translation(
        model, PAIRS, tokenizer=tokenizer, **LANGUAGES
    ).model.generation_config.do_sample


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "to yo: "}, "use prompt="),
        ({"prompt": "Translate:"}, "exactly once"),
        ({"prompt": "{source} in {language}"}, "unknown placeholder {language}"),
        ({"max_length": 10}, "no room for text"),
        ({"generation": {"max_length": 10}}, "max_new_tokens"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(**options)


def test_an_encoder_decoder_refuses_prompts_and_shots(tiny_folder):
    for options, message in (({"prompt": "{source}"}, "use prefix="), ({"shots": PAIRS}, "decoder-only")):
        with pytest.raises(InputError, match=message):
            sl.Translator(tiny_folder("t5"), **LANGUAGES, **options)


def test_languages_are_named_in_words(said):
    codes = ["en", "yor_Latn", "nqo_Nkoo", "bkw", "zho_Hant", "Bekwel"]
    assert [language_name(code) for code in codes] == [
        "English",
        "Yoruba",
        "N’Ko (N’Ko)",
        "Bekwel",
        "Chinese (Traditional)",
        "Bekwel",
    ]
    assert not said() and language_name("qzz") == "qzz" and "not a known language code" in said()


def test_evaluate_reads_shots_from_a_file(trained, tmp_path, capsys):
    for name, pairs in (("test.tsv", PAIRS), ("shots.tsv", PAIRS[:2])):
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in [("en", "yo"), *pairs]), "utf-8")
    run, files = trained("chat"), [str(tmp_path / "test.tsv"), "--shots", str(tmp_path / "shots.tsv")]
    assert main(["evaluate", str(run.folder), *files, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)["scores"]
    assert scores == pytest.approx(dict(sl.evaluate(run, PAIRS, shots=PAIRS[:2]).scores))
    assert scores["bits_per_character"] != sl.evaluate(run, PAIRS).scores["bits_per_character"]


@pytest.mark.parametrize("job", [sl.Chat, sl.Summarization])
def test_another_job_does_not_inherit_a_translator_s_decoding(job, tmp_path):
    task = build(generation={"max_length_ratio": 1.0, "mbr": 2})
    folder = sl.train(task, tmp_path, steps=1, precision="fp32").model_dir
    assert sl.Translation(folder, PAIRS, **LANGUAGES).model.generation_config.max_length_ratio == 1
    assert vars(job(folder, PAIRS).model.generation_config).keys().isdisjoint(["max_length_ratio", "mbr"])
