"""The precision and the batch size in which a model generates."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from tiny_chat import tiny_chat_task

import seqlab as sl
from seqlab.inference import batch_size, loading
from seqlab.models.precision import Hardware

LANGUAGES = {"src_lang": "en", "tgt_lang": "de"}


@pytest.mark.parametrize(
    ("family", "native_bf16", "dtype"),
    [("t5", True, torch.bfloat16), ("t5", False, torch.float32), ("nllb", False, torch.float16)],
)
def test_a_gpu_generates_in_the_precision_that_it_trains_in(
    tiny_folder, monkeypatch, family, native_bf16, dtype
):
    monkeypatch.setattr(loading, "describe_device", lambda _: Hardware("cuda", "a card", 2**34, native_bf16))
    assert loading.Placement(tiny_folder(family), "cuda", None).dtype == dtype
    assert loading.Placement(tiny_folder(family), "cuda", "float32").dtype == torch.float32
    assert loading.Placement(tiny_folder(family), "cpu", None).dtype == torch.float32


def test_a_loaded_model_keeps_its_weights_and_runs_under_autocast(tiny_folder):
    model, chat, seen = hf.AutoModelForSeq2SeqLM.from_pretrained(tiny_folder("t5")), tiny_chat_task(), []
    for each in (model, chat.model):
        each.lm_head.register_forward_hook(lambda *given: seen.append(given[-1].dtype))
    half, brief = {"dtype": "bfloat16"}, {"max_new_tokens": 1}
    sl.Translator(model, **LANGUAGES, **half).translate(["Hello"], **brief)
    sl.Translator(model, **LANGUAGES, **half).inspect(["Hello"], **brief)
    sl.Summarizer(model, **half).summarize(["Hello"], **brief)
    sl.Responder(chat.model, tokenizer=chat.tokenizer, dtype=torch.bfloat16).reply(["Hello"], **brief)
    assert seen == [torch.bfloat16] * 5 and model.dtype == chat.model.dtype == torch.float32
    with pytest.raises(sl.InputError, match="Did you mean 'bfloat16'"):
        sl.Summarizer(model, dtype="bfloat")


def test_an_export_has_the_stored_weights_whatever_the_translator_runs_in(tiny_folder, tmp_path):
    half, full = (sl.Translator(tiny_folder("t5"), **LANGUAGES, dtype=each) for each in ("bfloat16", None))
    assert half.model.dtype == torch.bfloat16
    one, other = (each.export(tmp_path / name) / "model.bin" for each, name in ((half, "a"), (full, "b")))
    assert one.read_bytes() == other.read_bytes()


def test_a_gpus_batch_follows_its_free_memory(monkeypatch):
    nllb = SimpleNamespace(
        config=hf.M2M100Config(),
        device=torch.device("cuda"),
        dtype=torch.bfloat16,
        get_output_embeddings=lambda: SimpleNamespace(weight=range(256_206)),
    )

    def texts(free, beams):
        monkeypatch.setattr(batch_size, "free_memory", lambda _: free)
        return batch_size.texts_that_fit(nllb, input_tokens=40, new_tokens=200, beams=beams)

    cache_of_a_beam = 2 * 12 * 1024 * 2 * 240
    assert 64 < texts(13 * 10**9, 4) < 13 * 10**9 / (4 * cache_of_a_beam)
    assert texts(13 * 10**9, 1) // 4 == texts(13 * 10**9, 4) and texts(0, 1) == 1
    assert [batch_size.batch_splitter(nllb, each, on_a_cpu=64).size for each in (None, 8)] == [1024, 8]
