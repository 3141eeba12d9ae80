import pickle
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from denoising_rows import rebuild, sentinel_ids, span_lengths
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny_encoders import word_pieces
from tiny_models import _sentencepiece

import seqlab as sl
from seqlab import compat
from seqlab.shards.token_writing import write_token_file

WORDS, FIRST = 3000, 4
KEYS = {"text_enc", "text_dec", "labels", "loss_mask", "enc_mask", "dec_mask"}
MODES = ["<extra_id_r>", "<extra_id_s>", "<extra_id_x>"]


class Wrapper:
    """What the functions use of NeMo's SentencePiece wrapper, round a real model."""

    def __init__(self, *controls):
        proto = _sentencepiece("unigram")
        pieces = [(each.piece, each.type) for each in proto.pieces if each.type == each.NORMAL]
        del proto.pieces[:]
        kinds = ModelProto.SentencePiece
        for piece, kind in [
            (name, kinds.UNKNOWN if name == "<unk>" else kinds.CONTROL) for name in controls
        ] + pieces:
            proto.pieces.add(piece=piece, type=kind)
        self.tokenizer = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.vocab_size, self.special_token_to_id = len(self.tokenizer), {}

    def add_special_tokens(self, tokens):
        if isinstance(tokens, dict):
            vars(self).update(tokens)
        for token in tokens.values() if isinstance(tokens, dict) else tokens:
            if token not in self.special_token_to_id and self.tokenizer.is_unknown(self.tokenizer[token]):
                self.special_token_to_id[token] = self.vocab_size
                self.vocab_size += 1


def new_tokenizer(sentinels=256, dataset_type="ul2"):
    """Every odd id continues a word."""
    words = [f"{'##' * (index % 2)}w{index}" for index in range(FIRST, WORDS)]
    tokenizer = word_pieces(["[PAD]", "[CLS]", "[SEP]", "[UNK]", *words, "[MASK]"])
    config = {"library": "megatron", "num_sentinel_tokens": sentinels}
    compat.add_special_tokens_to_tokenizer(tokenizer, config, dataset_type)
    return tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return new_tokenizer()


def counting(folder, name, first=FIRST, documents=10, length=100):
    """A token file whose ids count up, in sentences of ten."""
    ids = np.arange(first, first + documents * length).reshape(documents, -1, 10)
    return str(write_token_file(ids, folder / name, vocabulary=WORDS).path.with_suffix(""))


@pytest.fixture(scope="module")
def build(tokenizer, tmp_path_factory):
    usual = {
        "cfg": {},
        "trainer": None,
        "tokenizer": tokenizer,
        "data_prefix": [counting(tmp_path_factory.mktemp("nemo"), "a")],
        "data_impl": "mmap",
        "splits_string": "8,1,1",
        "train_valid_test_num_samples": [1, 1, 1],
        "max_seq_length": 42,
        "max_seq_length_dec": 42,
        "masked_lm_prob": 0.15,
        "short_seq_prob": 0.0,
        "seed": 1234,
        "skip_warmup": True,
    }
    return lambda **options: compat.build_train_valid_test_datasets(**usual | options)


def sides(sample):
    assert set(sample) == KEYS and {array.dtype for array in sample.values()} == {np.dtype(np.int64)}
    source, labels = sample["text_enc"][sample["enc_mask"] == 1], sample["labels"][sample["loss_mask"] == 1]
    assert sample["text_dec"][sample["dec_mask"] == 1][1:].tolist() == labels[:-1].tolist()
    return source.tolist(), labels.tolist()


def texts(dataset, tokenizer):
    """Each span-corrupted sample's text, and what it hid."""
    sentinels = sentinel_ids(tokenizer)
    return [rebuild(source, labels[:-1], sentinels) for source, labels in map(sides, dataset)]


def test_hugging_face_gets_ascending_special_tokens_that_reload(tiny_folder, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder("t5"))
    before, config = tokenizer.get_vocab(), SimpleNamespace(library="huggingface", num_sentinel_tokens=102)
    for _ in range(2):
        compat.add_special_tokens_to_tokenizer(tokenizer, config, "ul2", True, True)
    added = ["<extra_id_100>", "<extra_id_101>", *MODES]
    assert tokenizer.get_vocab() == before | {name: index for index, name in enumerate(added, len(before))}
    assert set(added) < set(tokenizer.all_special_tokens) and tokenizer.tokenize(MODES[0]) == MODES[:1]
    tokenizer.save_pretrained(tmp_path)
    assert hf.AutoTokenizer.from_pretrained(tmp_path).get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("controls", "flags", "added"),
    [
        (["<unk>", "<s>", "</s>"], [], "<cls> <sep> <mask> <pad> <extra_id_0> <extra_id_1>"),
        (["<s>", "<pad>", "<unk>"], [True], "<cls> <sep> <mask> <bos> <eos> <extra_id_1> <extra_id_0>"),
        (["<pad>", "</s>", "<unk>"], [True, True], "<extra_id_1> <extra_id_0> <cls> <sep> <mask> <bos>"),
    ],
)
def test_sentencepiece_gets_nemos_order(controls, flags, added):
    wrapper = Wrapper(*controls)
    size, config = wrapper.vocab_size, {"library": "sentencepiece", "num_sentinel_tokens": 2}
    compat.add_special_tokens_to_tokenizer(wrapper, config, "ul2", *flags)
    assert wrapper.special_token_to_id == {name: at for at, name in enumerate(added.split() + MODES, size)}


def test_a_wrapper_that_names_its_tokens_gets_the_usual_ones():
    wrapper = Wrapper("<unk>")
    wrapper.add_special_tokens({"pad_token": "[P]", "bos_token": "[B]", "eos_token": "[E]"})
    compat.add_special_tokens_to_tokenizer(wrapper, {"library": "sentencepiece"})
    assert (wrapper.pad_token, wrapper.bos_token, wrapper.eos_token) == ("<pad>", "<s>", "</s>")


def test_a_transformers_tokenizer_can_stand_for_sentencepiece():
    tokenizer, config = hf.T5Tokenizer(extra_ids=0), {"library": "sentencepiece", "num_sentinel_tokens": 2}
    compat.add_special_tokens_to_tokenizer(tokenizer, config, "t5", True, True)
    added = tokenizer.convert_ids_to_tokens(list(range(4, len(tokenizer))))
    assert added == ["<extra_id_1>", "<extra_id_0>", "<cls>", "<sep>", "<mask>", "<bos>"]


def test_reversed_sentinels_are_still_used_from_zero(build, tmp_path):
    wrapper = Wrapper("<pad>", "</s>", "<unk>")
    compat.add_special_tokens_to_tokenizer(
        wrapper, {"library": "sentencepiece", "num_sentinel_tokens": 9}, "t5", True
    )
    (tmp_path / "a.txt").write_text("The dog sleeps in the garden.\n")
    options = {"tokenizer": wrapper, "data_prefix": [tmp_path / "a.txt"], "data_impl": "text_mmap"}
    sample, ids = build(whole_word_masking=False, **options)[0][0], wrapper.special_token_to_id
    assert (
        sample["text_dec"][:2].tolist() == [ids["<bos>"], ids["<extra_id_0>"]] and sides(sample)[1][-1] == 1
    )
    with pytest.raises(sl.InputError, match="whole_word_masking=False"):
        build(**options)


def test_a_sample_has_nemos_layout(build, tokenizer, tmp_path):
    write_token_file([[range(11, 19)]], tmp_path / "a", vocabulary=WORDS)
    options = {"max_seq_length": 10, "max_seq_length_dec": 8, "masked_lm_prob": 0.38, "max_ngram_size": 2}
    train, *_ = build(
        data_prefix=tmp_path / "a",
        train_valid_test_num_samples=[150, 0, 0],
        whole_word_masking=False,
        **options,
    )
    first, second = sentinel_ids(tokenizer)[:2]
    assert {
        "text_enc": [11, first, 14, 15, 16, second, 18, 0, 0, 0],
        "enc_mask": [1, 1, 1, 1, 1, 1, 1, 0, 0, 0],
        "text_dec": [1, first, 12, 13, second, 17, 0, 0],
        "labels": [first, 12, 13, second, 17, 2, 0, 0],
        "loss_mask": [1, 1, 1, 1, 1, 1, 0, 0],
        "dec_mask": [1, 1, 1, 1, 1, 1, 0, 0],
    } in [{name: array.tolist() for name, array in sample.items()} for sample in train]


@pytest.mark.parametrize("short", [0, 0.5])
def test_whole_passes_within_documents_lose_no_token(build, tokenizer, short):
    splits = build(train_valid_test_num_samples=[40, 1, 1], short_seq_prob=short)
    train, valid, test = (texts(each, tokenizer) for each in splits)
    for rows, first, last, passes in [(train, 0, 800, 2), (valid, 800, 900, 1), (test, 900, 1000, 1)]:
        seen = Counter(index - FIRST for text, _ in rows for index in text)
        assert seen == dict.fromkeys(range(first, last), passes)
    assert all((text[0] - FIRST) // 100 == (text[-1] - FIRST) // 100 for text, _ in train)
    lengths = {len(text) for text, _ in train}
    assert max(lengths) == 40 and (len(lengths) > 8 if short else lengths == {20, 40})
    assert [text[0] for text, _ in train[:24]] != sorted(text[0] for text, _ in train[:24])


def test_windows_across_documents_overlap_by_one(build, tokenizer):
    rows = [text for text, _ in texts(build(respect_document_boundaries=False)[0], tokenizer)]
    assert len(rows) == 799 // 40 and {len(text) for text in rows} == {41}
    assert len({text[0] for text in rows} & {text[-1] for text in rows}) == len(rows) - 1
    assert len({index for text in rows for index in text}) == 40 * len(rows) + 1
    assert any(np.abs(np.diff(text)).max() > 1 for text in rows)


def test_the_recipe_hides_76_of_510_tokens_and_even_single_tokens_fit(build, tokenizer, tmp_path):
    prefix = counting(tmp_path, "long", documents=5, length=510)
    recipe = {
        "data_prefix": [prefix],
        "splits_string": "1,0,0",
        "max_seq_length": 512,
        "max_seq_length_dec": 128,
    }
    for options in ({}, {"whole_word_masking": False, "mean_ngram_size": 1.5}):
        assert {sum(hidden) for _, hidden in texts(build(**recipe | options)[0], tokenizer)} == {76}


def test_whole_words_stay_whole_and_cls_and_sep_are_never_hidden(build, tokenizer, tmp_path):
    write_token_file([[[1, 10, 11, 12, 13, 2] * 6]] * 20, tmp_path / "a", vocabulary=WORDS)
    for text, hidden in texts(build(data_prefix=[tmp_path / "a"], masked_lm_prob=0.3)[0], tokenizer):
        assert hidden[1::6] == hidden[2::6] and hidden[3::6] == hidden[4::6] and sum(hidden) == 10
        assert not {1, 2} & set(np.array(text)[hidden])


def test_the_ngram_options_change_the_spans(build, tokenizer):
    def rows(**options):
        usual = {
            "whole_word_masking": False,
            "max_ngram_size": 4,
            "max_seq_length": 102,
            "max_seq_length_dec": 50,
        }
        return texts(build(**usual | options, train_valid_test_num_samples=[24, 0, 0])[0], tokenizer)

    def mean_span(**options):
        return np.concatenate([span_lengths(hidden) for _, hidden in rows(**options)]).mean()

    misspelt = {"data": {"favor_longer_ngrams": True}}
    favoured = mean_span(geometric_dist=False, favor_long_ngrams=True)
    assert mean_span(mean_ngram_size=1) < mean_span(geometric_dist=False) - 0.3 < favoured - 0.8
    assert mean_span(geometric_dist=False, cfg=misspelt) == favoured
    assert all(
        text != sorted(text) == list(range(min(text), min(text) + 100)) for text, _ in rows(permutation=True)
    )


def test_a_rate_of_zero_hides_nothing(build):
    source, labels = sides(build(masked_lm_prob=0)[0][0])
    assert labels == [2] and source == list(range(source[0], source[0] + len(source)))


@pytest.mark.parametrize("add_eos", [False, True])
def test_prefix_lm_has_two_sides_that_join(build, tmp_path, add_eos):
    options = {"max_seq_length": 6, "max_seq_length_dec": 4, "cfg": {"data": {"add_eos": add_eos}}}
    prefix = counting(tmp_path, "a", documents=1, length=1000)
    rows = list(map(sides, build(dataset_type="t5_prefix_lm", data_prefix=prefix, **options)[0]))
    assert {len(source) for source, _ in rows} == {1, 2, 3, 4, 5}
    for source, labels in rows:
        assert source + labels == [*range(source[0], source[0] + len(source) + 4 - add_eos), *[2] * add_eos]


@pytest.mark.parametrize("distribution", ["truncated_normal", "uniform", "geometric"])
def test_ul2_mixes_three_modes_and_every_sample_rebuilds(build, tokenizer, distribution):
    names = ("extreme_ngram_span_length_distribution", "ngram_span_length_distribution")
    cfg = SimpleNamespace(data=SimpleNamespace(**dict.fromkeys(names, distribution)))
    train, *_ = build(cfg=cfg, dataset_type="ul2", train_valid_test_num_samples=[240, 0, 0])
    shares, sentinels = {mode: [] for mode in MODES}, sentinel_ids(tokenizer)
    for (first, *source), labels in map(sides, train):
        mode = tokenizer.convert_ids_to_tokens(first)
        text, hidden = rebuild(source, labels if mode == MODES[1] else labels[:-1], sentinels)
        assert text == list(range(text[0], text[0] + len(text))) and len(text) in (39, 22)
        shares[mode].append(np.mean(hidden))
    assert [len(each) / len(train) for each in shares.values()] == pytest.approx([1 / 3] * 3, abs=0.07)
    assert [np.mean(each) for each in shares.values()] == pytest.approx([0.13, 0.75, 0.38], abs=0.05)


def test_a_bos_that_is_the_pad_is_not_masked_out(build, tiny_folder, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_folder("t5"))
    sample = build(tokenizer=tokenizer, data_prefix=counting(tmp_path, "a", documents=1))[0][0]
    assert (sample["text_dec"][0], sample["dec_mask"][0]) == (tokenizer.pad_token_id, 1)


def test_a_sample_depends_only_on_seed_and_index_and_loads_in_workers(build):
    train = build()[0]
    expected = [sample["labels"].tolist() for sample in train]
    loader = torch.utils.data.DataLoader(pickle.loads(pickle.dumps(train)), batch_size=5, num_workers=2)
    assert torch.cat([batch["labels"] for batch in loader]).tolist() == expected
    assert build()[0][-1]["labels"].tolist() == expected[-1] != build(seed=0)[0][-1]["labels"].tolist()


def test_a_blend_has_nemos_lengths_and_order(build, tmp_path):
    blend = ["3", counting(tmp_path, "a"), 1, counting(tmp_path, "b", first=2000)]
    train, valid, test = build(data_prefix=blend, train_valid_test_num_samples=[1000, 1, 4])
    assert (len(train), len(valid), len(test)) == (754 + 252, 6, 4 + 2)
    assert [int(sides(train[each])[1][1] >= 2000) for each in range(8)] == [0, 1, 0, 0, 0, 1, 0, 0]
    by_split = {"train": blend, "validation": blend[3:], "test": blend[1]}
    for form in (by_split, SimpleNamespace(**by_split)):
        splits = build(data_prefix=form, splits_string=None, train_valid_test_num_samples=[1000, 1, 1])
        assert [len(each) for each in splits] == [1000, 30, 30]


def test_an_empty_split_is_none_and_reported(build, tmp_path, capsys):
    assert build(splits_string="90/5/5")[1:] == (None, None)
    assert "is empty. The source has 10 documents" in capsys.readouterr().err
    blend = [9, counting(tmp_path, "few", documents=2), 1, counting(tmp_path, "many", first=2000)]
    valid = build(data_prefix=blend, train_valid_test_num_samples=[10, 10, 10])[1]
    assert len(valid) == 10 and all(sides(sample)[1][1] >= 2000 for sample in valid)


@pytest.mark.parametrize(
    ("data_impl", "content", "options"),
    [
        ("text_mmap", "\ufefftitle\r\nw10 w12 w14\r\n\r\nw20 w22", {"header_lines": 1, "workers": 4}),
        ("csv_mmap", 'id,text\n"a, b","w10 w12\nw14"\n\nc,w20 w22\n', {"header_lines": 1}),
        ("csv_mmap", 'w10 w12 w14\t"\n\t\nw20 w22\tc\n', SimpleNamespace(data_col=0, data_sep="\t")),
    ],
)
def test_text_files_have_a_document_a_line(build, tokenizer, tmp_path, capsys, data_impl, content, options):
    (path := tmp_path / "text").write_bytes(content.encode())
    splits = build(
        data_prefix=[str(path)], data_impl=data_impl, data_impl_kwargs=options, splits_string="2,1,0"
    )
    assert [[text for text, _ in texts(each, tokenizer)] for each in splits[:2]] == [
        [[10, 12, 14]],
        [[20, 22]],
    ]
    assert "leaves out 1 document with fewer than two tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "message"), [("alone", "line 2, has no column 1"), ('b,"w10', "line 2, is not CSV")]
)
def test_a_bad_csv_row_is_named(build, tmp_path, row, message):
    (tmp_path / "a.csv").write_text(f"a,w10 w12\n{row}\n")
    with pytest.raises(sl.InputError, match=message):
        build(data_prefix=[tmp_path / "a.csv"], data_impl="csv_mmap")


def test_the_binary_kinds_agree_and_mock_needs_no_file(build, tokenizer):
    kinds = ("mmap", "lazy", "cached", "infer")
    assert len({str(build(data_impl=kind)[0][0]) for kind in kinds}) == 1
    splits = build(
        data_impl="mock", data_prefix=[], train_valid_test_num_samples=[5, 3, 2], max_seq_length_dec=9
    )
    source, labels = sides(splits[0][4])
    assert [len(each) for each in (*splits, source, labels)] == [5, 3, 2, 42, 9] and max(source) < len(
        tokenizer
    )


def test_sample_counts_follow_from_the_trainer(build):
    trainer = SimpleNamespace(
        max_steps=1000, val_check_interval=100, limit_val_batches=5, limit_test_batches=2
    )
    assert compat.get_train_valid_test_num_samples(trainer, 8) == [8000, 440, 16]
    assert compat.get_train_valid_test_num_samples(vars(trainer) | {"limit_val_batches": 1.0}, 8) == [
        8000,
        1,
        16,
    ]
    options = {"cfg": {"global_batch_size": 8}, "train_valid_test_num_samples": None, "data_impl": "mock"}
    assert [len(each) for each in build(trainer=trainer, **options)] == [8000, 440, 16]


def test_the_vocabulary_is_padded():
    assert [compat.vocab_size_with_padding(*each) for each in [(32100,), (32128,), (32100, 128, 4)]] == [
        32128,
        32128,
        32256,
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"dataset_type": "bart"}, "Unknown dataset_type"),
        ({"seq_length_dec": 76}, "seq_length_dec=76 is less than"),
        ({"dataset_type": "ul2"}, "must be the same"),
        ({"dataset_type": "ul2", "seq_length_dec": 512}, "num_sentinel_tokens=256"),
    ],
)
def test_a_config_is_validated(data, message):
    cfg = {"data": {"seq_length": 512, "seq_length_dec": 128}, "tokenizer": {"num_sentinel_tokens": 100}}
    compat.validate_cfg(cfg)
    with pytest.raises(ValueError, match=message):
        compat.validate_cfg(cfg | {"data": cfg["data"] | data})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset_type": "standard_bert"}, "Unknown dataset_type"),
        ({"max_seq_length_dec": 6}, "is less than"),
        ({"max_seq_length_dec": 7}, "fits max_seq_length_dec=13"),
        ({"max_seq_length_dec": None}, "max_seq_length_dec must be"),
        ({"max_seq_length": 4}, "It must be 5 or more"),
        ({"dataset_type": "ul2", "max_seq_length_dec": 40}, "must be the same"),
        (
            {"dataset_type": "ul2", "cfg": {"tokenizer": {"num_sentinel_tokens": 20}}},
            "num_sentinel_tokens=21",
        ),
        ({"dataset_type": "ul2", "cfg": {"data": {"prefix_lm_pivot_mean": 2}}}, "from 0 to 1"),
        ({"trainer": {"limit_val_batches": 2.0}}, "limit_val_batches"),
        ({"mean_ngram_size": 3, "geometric_dist": False}, "is for geometric sampling"),
        ({"cfg": {"tokenizer": {"library": "sentencepiece"}}}, "whole_word_masking=False"),
        ({"data_impl": "retmmap"}, "Unknown data_impl"),
        ({"data_impl": "text_mmap", "data_impl_kwargs": {"headers": 1}}, "Did you mean 'header_lines'"),
        ({"data_impl": "text_mmap", "data_impl_kwargs": {"newline_int": 0}}, "newline_int must be 10"),
        ({"data_prefix": ["a", "b"]}, "a weight before each source"),
        ({"data_prefix": []}, "a weight before each source"),
        ({"data_prefix": ["absent"]}, r"no file .*absent\.idx"),
        ({"splits_string": "9,1"}, "three numbers"),
        ({"train_valid_test_num_samples": [10**9, 1, 1]}, "limit of 100,000,000"),
        ({"tokenizer": "t5-small"}, "must be a loaded transformers or NeMo"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_missing_sentinels_and_modes_are_seen_before_any_sample(build):
    with pytest.raises(sl.InputError, match=r"has 1 sentinel.* num_sentinel_tokens=6"):
        build(tokenizer=new_tokenizer(1))
    with pytest.raises(sl.InputError, match="no mode tokens"):
        build(tokenizer=new_tokenizer(30, "t5"), dataset_type="ul2")
