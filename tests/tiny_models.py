"""Tiny seeded models of the real classes, laid out as the published checkpoints of each family are."""

import io
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import sentencepiece
import torch
import transformers as hf
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import ByteLevelBPETokenizer
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES
from transformers.models.mbart.tokenization_mbart import FAIRSEQ_LANGUAGE_CODES as MBART_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART50_CODES

LANGUAGES = {
    "t5": ("en", "de"),
    "mt5": ("en", "de"),
    "nllb": ("eng_Latn", "deu_Latn"),
    "m2m100": ("en", "de"),
    "mbart": ("en_XX", "de_DE"),
    "mbart50": ("en_XX", "de_DE"),
    "marian": ("en", "de"),
    "bart": ("en", "de"),
}
FAMILIES = tuple(LANGUAGES)
SUMMARY_FAMILIES = ("t5", "bart", "pegasus", "longt5", "led")

PAIRS = [
    ("Good morning, my friend.", "Guten Morgen, mein Freund."),
    ("The dog sleeps in the garden.", "Der Hund schläft im Garten."),
    ("The cat drinks milk.", "Die Katze trinkt Milch."),
    ("Where is the station?", "Wo ist der Bahnhof?"),
    ("We walk over the big bridge.", "Wir gehen über die große Brücke."),
    ("A girl reads a long book.", "Ein Mädchen liest ein langes Buch."),
    ("The children play by the river.", "Die Kinder spielen am Fluss."),
    ("I hear six birds in the tree.", "Ich höre sechs Vögel im Baum."),
    ("It is raining again today!", "Heute regnet es wieder!"),
    ("The man buys bread and cheese.", "Der Mann kauft Brot und Käse."),
    ("She writes a letter to her mother.", "Sie schreibt ihrer Mutter einen Brief."),
    ("The train leaves at 10:45.", "Der Zug fährt um 10:45 ab."),
    ("Our house has a red door.", "Unser Haus hat eine rote Tür."),
    ("The quick fox jumps over the lazy dog.", "Der schnelle Fuchs springt über den faulen Hund."),
    ("Please translate this sentence.", "Bitte übersetze diesen Satz."),
    ("Thank you very much.", "Vielen Dank."),
]
_ALPHABET = "abcdefghijklmnopqrstuvwxyz ABCDEFGHIJKLMNOPQRSTUVWXYZ 0123456789 .,:;!?'\"()-%"
_ENGLISH = [english for english, _ in PAIRS] + [" ".join(_ALPHABET)]
_GERMAN = [german for _, german in PAIRS] + [" ".join(_ALPHABET)]
_FAIRSEQ_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]


def _sentencepiece(kind, texts=(*_ENGLISH, *_GERMAN)):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=written,
        model_type=kind,
        vocab_size=240,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
    )
    return ModelProto.FromString(written.getvalue())


def _pieces(proto):
    return [(piece.piece, piece.score) for piece in proto.pieces if piece.type == piece.NORMAL]


def _numbered(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def _unigram(tokenizer_class, before, after, **options):
    proto = _sentencepiece("unigram")
    vocab = [(token, 0.0) for token in before] + _pieces(proto) + [(token, 0.0) for token in after]
    charsmap = proto.normalizer_spec.precompiled_charsmap
    return tokenizer_class(vocab=vocab, _spm_precompiled_charsmap=charsmap, **options)


def _nllb():
    proto = _sentencepiece("bpe")
    pieces = [piece for piece, _ in _pieces(proto)]
    vocab = _numbered(_FAIRSEQ_SPECIALS + pieces)
    splits = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    charsmap = proto.normalizer_spec.precompiled_charsmap
    return hf.NllbTokenizer(vocab=vocab, merges=merges, _spm_precompiled_charsmap=charsmap)


def _write(folder, protos, tokens):
    for name, proto in protos.items():
        (folder / name).write_bytes(proto.SerializeToString())
    (folder / "vocab.json").write_text(json.dumps(_numbered(tokens)))
    return [str(folder / name) for name in (*protos, "vocab.json")]


def _m2m100(scratch):
    proto = _sentencepiece("bpe")
    # The published vocabulary is in another order than its SentencePiece model.
    tokens = _FAIRSEQ_SPECIALS + sorted(piece for piece, _ in _pieces(proto))
    model_file, vocab_file = _write(scratch, {"pieces.model": proto}, tokens)
    codes = [f"__{code}__" for code in M2M100_CODES["m2m100"]]
    return hf.M2M100Tokenizer(vocab_file, model_file, extra_special_tokens=codes)


def _marian(scratch):
    protos = {
        "source.spm": _sentencepiece("unigram", _ENGLISH),
        "target.spm": _sentencepiece("unigram", _GERMAN),
    }
    pieces = [piece for proto in protos.values() for piece, _ in _pieces(proto)]
    files = _write(scratch, protos, ["</s>", "<unk>", *pieces, "<pad>"])
    return hf.MarianTokenizer(*files, source_lang="en", target_lang="de")


def _bart():
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(
        _ENGLISH + _GERMAN, vocab_size=400, special_tokens=_FAIRSEQ_SPECIALS, show_progress=False
    )
    model = json.loads(trained.to_str())["model"]
    return hf.BartTokenizer(vocab=model["vocab"], merges=[tuple(merge) for merge in model["merges"]])


def _tokenizer(family, scratch):
    match family:
        case "t5" | "mt5" | "longt5":
            sentinels = [f"<extra_id_{index}>" for index in reversed(range(100))]
            return _unigram(hf.T5Tokenizer, ["<pad>", "</s>", "<unk>"], sentinels)
        case "mbart":
            return _unigram(hf.MBartTokenizer, _FAIRSEQ_SPECIALS, [*MBART_CODES, "<mask>"])
        case "mbart50":
            return _unigram(hf.MBart50Tokenizer, _FAIRSEQ_SPECIALS, [*MBART50_CODES, "<mask>"])
        case "nllb":
            return _nllb()
        case "m2m100":
            return _m2m100(scratch)
        case "marian":
            return _marian(scratch)
        case "bart" | "led":
            return _bart()
        case "pegasus":
            reserved = ["<mask_1>", "<mask_2>", *(f"<unk_{index}>" for index in range(2, 103))]
            return _unigram(hf.PegasusTokenizer, ["<pad>", "</s>", *reserved, "<unk>", "<n>"], [])
    raise ValueError(f"{family!r} is not one of {FAMILIES + SUMMARY_FAMILIES}")


def _config(family, tokenizer):
    spare_rows = {"t5": 28, "mt5": 12, "nllb": 2, "m2m100": 8}.get(family, 0)
    shared = {
        "vocab_size": len(tokenizer) + spare_rows,
        "d_model": 32,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if family in ("t5", "mt5", "longt5"):
        shared |= {"d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
        if family == "longt5":
            shared |= {
                "local_radius": 3,
                "global_block_size": 4,
                "encoder_attention_type": "transient-global",
            }
        return hf.AutoConfig.for_model(family, **shared, decoder_start_token_id=0)
    shared |= {"dropout": 0.0, "attention_dropout": 0.0, "activation_dropout": 0.0}
    shared |= {"max_position_embeddings": 512, "scale_embedding": family != "bart"}
    for side in ("encoder", "decoder"):
        sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64, "layerdrop": 0.0}
        shared |= {f"{side}_{name}": size for name, size in sizes.items()}
    if family == "led":
        del shared["max_position_embeddings"], shared["scale_embedding"]
        positions = {"max_encoder_position_embeddings": 1024, "max_decoder_position_embeddings": 64}
        return hf.LEDConfig(**shared, **positions, attention_window=[8, 16])
    config_class, start = {
        "pegasus": (hf.PegasusConfig, tokenizer.pad_token_id),
        "nllb": (hf.M2M100Config, tokenizer.eos_token_id),
        "m2m100": (hf.M2M100Config, tokenizer.eos_token_id),
        "mbart": (hf.MBartConfig, None),
        "mbart50": (hf.MBartConfig, tokenizer.eos_token_id),
        "marian": (hf.MarianConfig, tokenizer.pad_token_id),
        "bart": (hf.BartConfig, tokenizer.eos_token_id),
    }[family]
    return config_class(**shared, decoder_start_token_id=start)


def save_tiny_model(family, folder):
    """Save a model of `family` and its tokenizer in `folder`, and return the folder."""
    folder = Path(folder)
    with TemporaryDirectory() as scratch:
        tokenizer = _tokenizer(family, Path(scratch))
        tokenizer.model_max_length = 512
        tokenizer.save_pretrained(folder)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = hf.AutoModelForSeq2SeqLM.from_config(_config(family, tokenizer))
        if family == "mt5":
            model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_(std=0.1)
    if family == "marian":
        model.generation_config.bad_words_ids = [[tokenizer.pad_token_id]]
    if family in ("bart", "mbart50"):
        model.generation_config.forced_bos_token_id = tokenizer.bos_token_id
    model.save_pretrained(folder)
    if family == "mt5":
        # The config class overwrites this setting, which the published file has.
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    return folder


def normalising(tokenizer):
    """`tokenizer`, for a test of what its normaliser does."""
    if isinstance(tokenizer, hf.MBartTokenizer) and tokenizer.backend_tokenizer.normalizer is None:
        pytest.skip("this transformers, like 5.21, loads mBART's tokenizer without its normaliser")
    return tokenizer
