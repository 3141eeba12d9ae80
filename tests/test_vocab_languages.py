import numpy as np
import pytest
import torch
from tiny_models import FAMILIES, LANGUAGES
from tokenizers.normalizers import Lowercase
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from seqlab.errors import InputError
from seqlab.vocab.encoding import decode_texts, encode_texts, special_ends
from seqlab.vocab.extension import extend_tokenizer
from seqlab.vocab.languages import Direction, apply_direction, decoder_inputs, resolve_direction
from seqlab.vocab.saving import save_tokenizer

# The tokens around a source, those around a target, and how generation starts.
LAYOUTS = {
    "t5": ("_ </s>", "_ </s>", "<pad>"),
    "mt5": ("_ </s>", "_ </s>", "<pad>"),
    "nllb": ("eng_Latn _ </s>", "deu_Latn _ </s>", "</s> deu_Latn"),
    "m2m100": ("__en__ _ </s>", "__de__ _ </s>", "</s> __de__"),
    "mbart": ("_ </s> en_XX", "_ </s> de_DE", "de_DE"),
    "mbart50": ("en_XX _ </s>", "de_DE _ </s>", "</s> de_DE"),
    "marian": ("_ </s>", "_ </s>", "<pad>"),
    "bart": ("<s> _ </s>", "<s> _ </s>", "</s> <s>"),
}


def load(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def directed(tiny_folder, family):
    model, tokenizer = load(tiny_folder(family))
    apply_direction(model, tokenizer, resolve_direction(model.config, tokenizer, *LANGUAGES[family]))
    return model, tokenizer


@pytest.mark.parametrize("family", FAMILIES)
class TestEveryFamily:
    @pytest.mark.parametrize("target", [False, True])
    def test_special_tokens_are_in_their_places(self, directed, family, target):
        _, tokenizer = directed
        [row] = encode_texts(tokenizer, ["Guten Morgen"], target=target)
        leading, trailing = special_ends(tokenizer, target=target)
        tokens = tokenizer.convert_ids_to_tokens(row)
        assert " ".join([*tokens[:leading], "_", *tokens[-trailing:]]) == LAYOUTS[family][target]
        assert row == tokenizer(**{"text_target" if target else "text": "Guten Morgen"}).input_ids

    def test_a_plain_reload_starts_in_the_target_language(self, directed, family, tmp_path):
        model, tokenizer = directed
        model.save_pretrained(tmp_path)
        save_tokenizer(tokenizer, tmp_path)
        model, tokenizer = load(tmp_path)
        [generated] = model.generate(**tokenizer("Good morning", return_tensors="pt"), max_new_tokens=3)
        start = LAYOUTS[family][2].split()
        assert tokenizer.convert_ids_to_tokens(generated)[: len(start)] == start

    def test_decoder_inputs_are_the_models_own(self, directed):
        model, tokenizer = directed
        rows = encode_texts(tokenizer, ["Die Katze trinkt Milch.", "Dank", ""], target=True)
        labels = np.array([row + [-100] * (len(rows[0]) - len(row)) for row in rows])
        seen = {}
        model.get_decoder().register_forward_pre_hook(
            lambda _, __, given: seen.update(given), with_kwargs=True
        )
        model(input_ids=torch.full((3, 2), 5), labels=torch.tensor(labels))
        assert decoder_inputs(model, labels).tolist() == seen["input_ids"].tolist()
        assert -100 in labels

    def test_decoding_drops_all_that_is_not_text(self, directed):
        _, tokenizer = directed
        [row] = encode_texts(tokenizer, ["Die Tu\u0308r , ja ."], target=True)
        padded = np.array([[tokenizer.pad_token_id, *row, len(tokenizer), -100]])
        assert decode_texts(tokenizer, padded) + decode_texts(tokenizer, [[]]) == ["Die Tür , ja .", ""]

    def test_typed_special_tokens_stay_text(self, directed):
        texts = ["a </s> b<pad>c", "<unk> <s>x", "eng_Latn de_DE __de__ <extra_id_0> <mask>"]
        tokenizer = extend_tokenizer(directed[1], texts)
        for target in (False, True):
            assert decode_texts(tokenizer, encode_texts(tokenizer, texts, target=target)) == texts

    def test_long_text_is_neither_cut_nor_warned_about(self, directed, capfd):
        _, tokenizer = directed
        tokenizer("a b c", truncation=True, max_length=4)
        capfd.readouterr()
        assert len(encode_texts(tokenizer, ["dog " * 600])[0]) > 600
        assert not tokenizer.deprecation_warnings
        assert encode_texts(tokenizer, []) == []


@pytest.mark.parametrize(
    ("family", "prefix", "moses"),
    [("t5", "translate en to de: ", False), ("mt5", "translate en to de: ", False), ("nllb", "", True)]
    + [(family, "", False) for family in ("m2m100", "mbart", "mbart50", "marian", "bart")],
)
def test_family_defaults(tiny_folder, family, prefix, moses):
    model, tokenizer = load(tiny_folder(family))
    codes = LANGUAGES[family]
    assert resolve_direction(model.config, tokenizer, *codes) == Direction(*codes, prefix, moses)
    chosen = resolve_direction(model.config, tokenizer, *codes, prefix="", moses=False)
    assert chosen == Direction(*codes, "", False)


def test_t5_without_languages_has_no_prefix(tiny_folder):
    model, tokenizer = load(tiny_folder("t5"))
    assert resolve_direction(model.config, tokenizer, None, None).prefix == ""


@pytest.mark.parametrize("family", ["nllb", "m2m100", "mbart", "mbart50"])
def test_families_with_codes_need_both(tiny_folder, family):
    model, tokenizer = load(tiny_folder(family))
    with pytest.raises(InputError, match="both src_lang"):
        resolve_direction(model.config, tokenizer, LANGUAGES[family][0], None)


@pytest.mark.parametrize(
    ("family", "code", "message"),
    [("nllb", "eng_latn", "Did you mean 'eng_Latn'"), ("m2m100", "qaa", "'qaa'"), ("mbart", "<s>", "'<s>'")],
)
def test_unknown_codes_are_refused(tiny_folder, family, code, message):
    model, tokenizer = load(tiny_folder(family))
    with pytest.raises(InputError, match=message):
        apply_direction(model, tokenizer, Direction(code, LANGUAGES[family][1], "", False))


@pytest.mark.parametrize("family", ["t5", "mbart", "marian", "bart"])
def test_a_stale_forced_token_is_cleared(directed, family, tmp_path):
    model, tokenizer = directed
    model.config.forced_bos_token_id = model.generation_config.forced_bos_token_id = 17
    apply_direction(model, tokenizer, Direction(*LANGUAGES[family], "", False))
    model.save_pretrained(tmp_path)
    assert AutoModelForSeq2SeqLM.from_pretrained(tmp_path).generation_config.forced_bos_token_id is None


def test_a_model_without_a_start_token_is_refused(tiny_folder):
    model, tokenizer = load(tiny_folder("t5"))
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = None
    with pytest.raises(InputError, match="decoder_start_token_id"):
        apply_direction(model, tokenizer, Direction("en", "de", "", False))


def test_nllb_saved_with_the_code_last_gets_it_first(tiny_folder):
    model, _ = load(tiny_folder("nllb"))
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("nllb"), legacy_behaviour=True)
    apply_direction(model, tokenizer, Direction("eng_Latn", "deu_Latn", "", True))
    assert tokenizer.convert_ids_to_tokens(model.generation_config.forced_bos_token_id) == "deu_Latn"


def test_prefix_and_moses_reach_the_ids(tiny_folder):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("t5"))
    assert encode_texts(tokenizer, ["“no”"], prefix="say: ", moses=True) == [tokenizer('say: "no"').input_ids]
    assert encode_texts(tokenizer, ["no"], prefix="<extra_id_1> ") == [tokenizer("<extra_id_1> no").input_ids]


def test_a_tokenizer_that_reloads_differently_is_an_error(tiny_folder, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder("t5"))
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    with pytest.raises(InputError, match="does not survive saving"):
        save_tokenizer(tokenizer, tmp_path)
