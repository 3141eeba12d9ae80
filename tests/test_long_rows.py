"""A very long row gets the ids that it would get in one piece, and takes little memory."""

import resource
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from forked import Process, result
from hypothesis import given
from hypothesis import strategies as st
from tiny_chat import chat, tiny_chat_task, tiny_model, tiny_tokenizer
from tiny_encoders import SENTENCES, config_of, tokenizer_of

import seqlab as sl
from seqlab.batching.rows import truncate
from seqlab.text.preparation import _prepared, prepare_text, text_parts
from seqlab.vocab.encoding import encode_with_offsets, encode_within, special_ends

TEXT = " ".join(SENTENCES)
LONG = f"{TEXT} “Ẹ́” (ɓa) ,\n" * 500


@given(st.text("ab1_ \n\xa0().,:\"'«»\u0301", max_size=60), st.integers(1, 8), st.booleans())
def test_parts_are_prepared_as_the_whole_is(text, size, moses):
    parts = list(text_parts(text, size))
    assert "".join(parts) == text
    assert " ".join(filter(None, (_prepared(part, moses) for part in parts))) == prepare_text(
        text, moses=moses
    )


def test_a_text_without_spaces_is_cut_between_letters():
    parts = list(text_parts(text := "中e\u0331\u0301" * 125_001 + "x", 99_998))
    assert len(parts) == 3 and "".join(parts) == text and {part[0] for part in parts} <= {"中", "e"}


@pytest.mark.parametrize("family", ["t5", "mbart", "marian", "bart"])
def test_the_kept_ids_and_the_count_are_exact(family, tiny_folder):
    tokenizer, texts = hf.AutoTokenizer.from_pretrained(tiny_folder(family)), ["Short.", LONG, ""]
    assert len(list(text_parts(prepare_text(LONG)))) > 2
    whole = tokenizer([prepare_text(text) for text in texts], verbose=False).input_ids
    for limit in (None, 512, len(whole[1]) - 1):
        rows, lengths = encode_within(tokenizer, texts, limit)
        assert rows == [truncate(ids, limit, special_ends(tokenizer)[1]) for ids in whole]
        assert lengths == list(map(len, whole))


@pytest.mark.parametrize("name", ["bytes", "xlm-roberta"])
def test_a_long_conversation_has_the_same_ids_and_offsets(name):
    tokenizer = tiny_tokenizer() if name == "bytes" else tokenizer_of(name)
    whole = tokenizer(LONG, add_special_tokens=False, verbose=False).encodings[0]
    _, (ids, offsets) = encode_with_offsets(tokenizer, ["Short.", LONG])
    assert ids.tolist() == whole.ids and np.array_equal(offsets, whole.offsets)


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    "job", ["translation", "summarization", "masked_lm", "denoising", "chat", "causal_lm"]
)
def test_a_row_of_millions_of_characters_takes_little_memory(job, folders):
    def megabytes():
        def build(text):
            return {
                "translation": lambda: sl.Translation(
                    folders["t5"], [(text, "Ja")], src_lang="en", tgt_lang="de"
                ),
                "summarization": lambda: sl.Summarization(folders["bart"], [(text, "Yes")]),
                "masked_lm": lambda: sl.MaskedLM(config_of("bert"), [text], tokenizer=tokenizer_of("bert")),
                "denoising": lambda: sl.Denoising(folders["t5"], [text]),
                "chat": lambda: tiny_chat_task([chat("Read", text)], max_length=512),
                "causal_lm": lambda: sl.CausalLM(
                    tiny_model(words := tiny_tokenizer()), [text], tokenizer=words
                ),
            }[job]()

        build(TEXT)
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        build(f"{TEXT} " * (2_000_000 // len(TEXT)))
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000

    assert result(Process(megabytes).outcome()) < 120  # in one piece, tokenizing alone takes 300
