from copy import deepcopy

import pytest
import torch
import transformers as hf
from tiny_chat import tiny_model, tiny_tokenizer
from tiny_encoders import ENCODERS, config_of, documents, tokenizer_of
from tiny_models import FAMILIES, LANGUAGES, PAIRS
from tiny_tasks import assert_same_weights, translation, weights

import seqlab as sl
from seqlab.vocab.encoding import decode_texts, encode_texts

USED, UNSEEN = list(PAIRS[1]), list(PAIRS[13])
NEW_CODES = {"nllb": "new_Latn", "m2m100": "nc", "mbart": "nl_NS", "mbart50": "nl_NS"}
TAUGHT = [PAIRS[2], ("Thank you", "ɓa aɓa ɓa")]


def stock(family, tiny_folder):
    if family in ENCODERS:
        task = sl.MaskedLM(config_of(family), documents(2), tokenizer=tokenizer_of(family), extend=False)
        return task.model, task.tokenizer
    if family == "llama":
        return tiny_model(tokenizer := tiny_tokenizer()), tokenizer
    if family in FAMILIES:
        task = translation(tiny_folder(family), family, extend=False)
        return task.model, task.tokenizer
    return (
        each.from_pretrained(tiny_folder(family)) for each in (hf.AutoModelForSeq2SeqLM, hf.AutoTokenizer)
    )


def pieces(tokenizer, texts):
    rows = encode_texts(tokenizer, texts) + encode_texts(tokenizer, texts, target=True)
    return [tokenizer.convert_ids_to_tokens(row) for row in rows]


@torch.no_grad()
def logits(model, tokenizer, tokens):
    """Of these tokens, for two rows of which one is padded."""
    rows = encode_texts(tokenizer, [USED[0], "The dog"])
    inputs = {"input_ids": torch.tensor(rows[:1])}
    if model.config.is_encoder_decoder:
        inputs = dict(tokenizer.pad({"input_ids": rows}, return_tensors="pt"))
        inputs["labels"] = torch.tensor(encode_texts(tokenizer, USED[1:] * 2, target=True))
    return model(**inputs).logits[..., tokenizer.convert_tokens_to_ids(tokens)]


def reloaded(model, tokenizer, folder):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return type(model).from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("family", [*FAMILIES, "pegasus", "led", *ENCODERS, "llama"])
def test_kept_tokens_keep_their_logits_and_restoring_undoes_it_all(tiny_folder, tmp_path, family):
    model, tokenizer = stock(family, tiny_folder)
    before = weights(model)
    small, few = reloaded(*sl.trim_vocabulary(model, tokenizer, USED), tmp_path / "small")
    assert_same_weights(weights(model), before)
    assert len(few) == small.config.vocab_size < len(tokenizer) - 20
    assert pieces(few, USED) == pieces(tokenizer, USED)
    assert decode_texts(few, encode_texts(few, UNSEEN)) == decode_texts(
        tokenizer, encode_texts(tokenizer, UNSEEN)
    )
    assert small.config.pad_token_id == few.pad_token_id
    tokens = few.convert_ids_to_tokens(list(range(len(few))))
    torch.testing.assert_close(logits(small, few, tokens), logits(model, tokenizer, tokens))

    restored = sl.restore_vocabulary(tmp_path / "small", model, full_tokenizer=tokenizer)
    back, every = reloaded(*restored, tmp_path / "back")
    assert every.get_vocab() == tokenizer.get_vocab()
    assert pieces(every, USED + UNSEEN) == pieces(tokenizer, USED + UNSEEN)
    assert_same_weights(weights(back), before)
    assert back.config.pad_token_id == model.config.pad_token_id


@pytest.mark.parametrize("family", FAMILIES)
def test_a_trimmed_run_translates_plainly_when_exported_and_when_restored(tiny_folder, tmp_path, family):
    options = {"tgt_lang": NEW_CODES.get(family, "yo"), "trim": True, "subwords": 2}
    related = {NEW_CODES[family]: LANGUAGES[family][1]} if family in NEW_CODES else None
    task = translation(tiny_folder(family), family, pairs=TAUGHT, related=related, **options)
    run = sl.train(task, tmp_path / "run", steps=80, lr=1e-2, precision="fp32")
    sources, targets = map(list, zip(*TAUGHT, strict=True))
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)
    tokenizer = hf.AutoTokenizer.from_pretrained(run.model_dir)
    prefix = model.config.seqlab["translation"]["prefix"]
    ids = model.generate(**tokenizer([prefix + each for each in sources], padding=True, return_tensors="pt"))
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == targets
    assert sl.Translator(sl.Translator(run.folder).export(tmp_path / "export")).translate(sources) == targets

    back, every = reloaded(*sl.restore_vocabulary(run.folder, tiny_folder(family)), tmp_path / "back")
    assert (
        hf.AutoTokenizer.from_pretrained(tiny_folder(family)).get_vocab().items() <= every.get_vocab().items()
    )
    assert pieces(every, targets) == pieces(tokenizer, targets)
    assert sl.Translator(back, tokenizer=every).translate(sources) == targets


def test_the_other_jobs_trim_too(tiny_folder, tmp_path):
    texts, options = ["ɓa aɓa. The dog sleeps."] * 4, {"trim": True, "subwords": 2}
    encoder, pieces = stock("bert", tiny_folder)
    tasks = [
        sl.Summarization(tiny_folder("bart"), [(text, text[:6]) for text in texts], **options),
        sl.Denoising(tiny_folder("t5"), texts, objective="ul2", max_length=16, **options),
        sl.MaskedLM(encoder, texts, tokenizer=pieces, **options),
    ]
    for number, task in enumerate(tasks):
        assert "ɓa" in "".join(task.report.tokens_added) or number == 0  # BART's are in bytes
        run = sl.train(task, tmp_path / str(number), steps=2, lora=number == 1)
        assert (run.adapter_dir is not None) == (number == 1)
        saved = hf.AutoTokenizer.from_pretrained(run.model_dir)
        assert len(saved) == hf.AutoConfig.from_pretrained(run.model_dir).vocab_size
        assert len(saved.tokenize("bridge")) >= 5
    with pytest.raises(sl.InputError, match="pretrained"):
        sl.MaskedLM(config_of("bert"), texts, tokenizer=pieces, trim=True)


def test_a_model_and_a_tokenizer_that_do_not_belong_together_are_refused(tiny_folder):
    folder, languages = tiny_folder("t5"), dict(zip(("src_lang", "tgt_lang"), LANGUAGES["t5"], strict=True))
    small, few = sl.trim_vocabulary(folder, folder, USED)
    for model, tokenizer in ((deepcopy(small), None), (folder, few)):
        with pytest.raises(sl.InputError, match="not trimmed together"):
            sl.Translation(model, PAIRS, tokenizer=tokenizer, **languages)
    with pytest.raises(sl.InputError, match="was not trimmed"):
        sl.restore_vocabulary(folder, folder)
    with pytest.raises(sl.InputError, match="kind and width"):
        sl.restore_vocabulary(small, tiny_folder("bart"), tokenizer=few)
    with pytest.raises(sl.InputError, match="no text"):
        sl.trim_vocabulary(folder, folder, [" "])
