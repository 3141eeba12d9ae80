"""Every family goes through extension, training with and without LoRA, saving, reloading and generation."""

import inspect

import numpy as np
import pytest
import torch
import transformers as hf
from tiny_chat import counting, examples, tiny_tokenizer
from tiny_encoders import ENCODERS, documents, tokenizer_of
from tiny_families import ALL, DECODERS, WRAPPERS, family_task, save_family, text_sizes
from tiny_models import PAIRS, _bart, _tokenizer
from tiny_tasks import losses_of

import seqlab as sl
from seqlab.arrays import NO_LOSS
from seqlab.models.families import FAMILIES
from seqlab.training.objective import Objective
from seqlab.training.probes import low_memory_loss_is_exact

CALL = {"steps": 2, "lr": 1e-2, "warmup": 0, "precision": "fp32"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {family: tmp_path_factory.mktemp(family) for family in ALL}
    return {family: (folder, save_family(family, folder)) for family, folder in folders.items()}


def test_every_entry_of_the_table_has_a_model_here(saved):
    assert FAMILIES.keys() <= {
        hf.AutoConfig.from_pretrained(folder).model_type for folder, _ in saved.values()
    }


def logits(model, task):
    with torch.no_grad():
        return model.eval()(**next(task.batches())).logits


def can_be_packed(family):
    """In Colab's transformers, gpt-oss builds its mask without the positions, so seqlab must pad it."""
    return family != "gpt_oss" or '"position_ids": position_ids' in inspect.getsource(hf.GptOssModel)


def loss_of_each_example_alone(task, batch):
    def summed(inputs):
        return task.model(**inputs).loss * (inputs["labels"] != NO_LOSS).sum()

    if isinstance(task, sl.Chat):
        rows = ({"input_ids": [ids], "labels": [labels]} for ids, labels in examples(task).values())
        return sum(summed({name: torch.tensor(ids) for name, ids in row.items()}) for row in rows)
    if isinstance(task, sl.CausalLM):
        side = batch.sides["text"]
        positions = side.arrays["position_ids"] if "position_ids" in side.arrays else side.real.cumsum(1) - 1
        starts = np.flatnonzero(positions[side.real] == 0)
        windows = (torch.tensor(ids[None]) for ids in np.split(side.ids[side.real], starts[1:]))
        return sum(task.model(input_ids=ids, labels=ids).loss * (ids.numel() - 1) for ids in windows)
    if task.model.config.model_type == "prophetnet":  # its own result depends on the padding
        return summed(batch.tensors())
    return sum(summed(batch.take(np.array([row])).tensors()) for row in range(len(batch)))


def assert_own_loss(task, *, low_memory):
    """The loss that trains is the model's own for each example alone, and so are its gradients."""
    [batch] = task.updates(batch_tokens=4096, seed=0, epoch=0)
    weights = [each for each in task.model.eval().parameters() if each.requires_grad]
    losses = (
        losses_of(Objective(task, low_memory=low_memory).eval(), batch)["token"].total,
        loss_of_each_example_alone(task, batch),
    )
    found, expected = [
        torch.cat(
            [each.to_dense().flatten() for each in torch.autograd.grad(loss, weights, materialize_grads=True)]
        )
        for loss in losses
    ]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("family", ALL)
def test_the_fast_loss_of_a_whole_batch_is_the_models_own_at_large_logits(saved, family):
    task = family_task(family, saved[family][0])
    task.model.get_output_embeddings().register_forward_pre_hook(lambda _, given: (given[0] * 30,))
    assert low_memory_loss_is_exact(task, next(task.updates(batch_tokens=4096, seed=0, epoch=0)))
    assert_own_loss(task, low_memory=True)
    assert not isinstance(task, sl.Chat) or task.describe()["packed"] == can_be_packed(family)


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("family", ALL)
def test_a_family_trains_reloads_and_generates(saved, tmp_path, family, lora):
    (folder, auto_class), live = saved[family], []
    task, stock = family_task(family, folder), len(hf.AutoTokenizer.from_pretrained(folder))
    before = logits(task.current_model, task)
    run = sl.train(
        task, tmp_path, lora=lora, progress=lambda _: live.append(logits(task.model, task)), **CALL
    )
    model, tokenizer = (
        auto_class.from_pretrained(run.model_dir),
        hf.AutoTokenizer.from_pretrained(run.model_dir),
    )
    assert len(tokenizer) == stock + len(task.report.tokens_added)
    assert not torch.allclose(before, live[-1], atol=1e-3)
    for trained in (model, task.model):
        torch.testing.assert_close(logits(trained, task), live[-1], atol=1e-4, rtol=1e-4)
    if family in ENCODERS:
        assert "ɓ" in tokenizer.decode(tokenizer("ɓ").input_ids) and "[MASK]" not in task.respond(
            "The [MASK]."
        )
        return
    if isinstance(task, sl.Chat):
        [text] = sl.Responder(run.model_dir).reply(["Count to two"], max_new_tokens=4)
        inputs = tokenizer.apply_chat_template(
            counting(2)[1][:1], add_generation_prompt=True, return_tensors="pt"
        )
        plain = model.generate(**inputs, max_new_tokens=4)[0, inputs["input_ids"].shape[1] :]
    else:
        assert "ɓa" in tokenizer.decode(tokenizer(text_target="ɓa").input_ids)
        [text] = sl.Translator(run.model_dir).translate([PAIRS[0][0]], max_new_tokens=4)
        inputs = tokenizer(task.describe()["prefix"] + PAIRS[0][0], return_tensors="pt")
        if family == "led":
            inputs["global_attention_mask"] = (torch.arange(inputs["input_ids"].shape[1]) == 0).long()[None]
        plain = model.generate(**inputs, max_new_tokens=4)[0]
    ours, theirs = (tokenizer(text, add_special_tokens=False).input_ids, plain[plain < len(tokenizer)])
    ours, theirs = (tokenizer.decode(ids, skip_special_tokens=True) for ids in (ours, theirs))
    assert "".join(ours.split()) == "".join(theirs.split())


@pytest.mark.parametrize("family", [*DECODERS, *WRAPPERS])
def test_a_decoder_is_pretrained_with_new_subwords_and_reloads(saved, tmp_path, family):
    folder, auto_class = saved[family]
    task = sl.CausalLM(folder, ["ɓaɓa ŋɔ one " * count for count in range(1, 7)], subwords=4, max_length=12)
    run = sl.train(task, tmp_path, **CALL)
    assert_own_loss(task, low_memory=True)
    assert task.describe()["packed"] == can_be_packed(family) and len(task.report.tokens_added) == 4
    torch.testing.assert_close(
        logits(auto_class.from_pretrained(run.model_dir), task), logits(task.model, task)
    )


def _unknown(family):
    """A task on a family that the table lacks."""
    torch.manual_seed(0)
    if family == "esm":
        config = hf.EsmConfig(
            hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32, vocab_size=8
        )
        config.update(
            {"mask_token_id": tokenizer_of("bert").mask_token_id, "position_embedding_type": "rotary"}
        )
        return sl.MaskedLM(config, documents(4, most_sentences=2), tokenizer=tokenizer_of("bert"))
    if family in ("fsmt", "prophetnet"):
        tokenizer = _bart() if family == "fsmt" else _tokenizer("t5", None)
        sizes = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_start_token_id": 2}
        if family == "fsmt":
            sizes |= {"src_vocab_size": len(tokenizer), "tgt_vocab_size": len(tokenizer), "d_model": 32}
            sizes |= {
                f"{side}_{name}": 2
                for side in ("encoder", "decoder")
                for name in ("layers", "attention_heads")
            }
        else:
            sizes |= {"vocab_size": len(tokenizer), "hidden_size": 32, "pad_token_id": 0, "eos_token_id": 1}
            sizes |= {
                f"num_{side}_{name}": 2
                for side in ("encoder", "decoder")
                for name in ("layers", "attention_heads")
            }
        model = hf.AutoModelForSeq2SeqLM.from_config(hf.AutoConfig.for_model(family, **sizes))
        return sl.Translation(model, PAIRS[:5], tokenizer=tokenizer, src_lang="en", tgt_lang="de")
    tokenizer = tiny_tokenizer(pad_token="<pad>")
    own = {
        "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
        "nemotron_h": {
            "layers_block_type": ["mamba", "attention"],
            "mamba_num_heads": 4,
            "mamba_head_dim": 8,
            "ssm_state_size": 4,
            "n_groups": 1,
            "chunk_size": 8,
        },
        "llama4_text": {"intermediate_size_mlp": 32, "num_local_experts": 2},
    }
    config = hf.AutoConfig.for_model(family, **text_sizes(family, tokenizer) | own.get(family, {}))
    return sl.Chat(hf.AutoModelForCausalLM.from_config(config), counting(7), tokenizer=tokenizer, cache=False)


@pytest.mark.parametrize(
    "family", ["falcon_h1", "nemotron_h", "llama4_text", "olmo2", "esm", "fsmt", "prophetnet"]
)
def test_an_unknown_family_trains_with_its_own_loss_with_and_without_lora(tmp_path, family):
    task, live = _unknown(family), []
    first = next(task.updates(batch_tokens=4096, seed=0, epoch=0))
    assert_own_loss(task, low_memory=low_memory_loss_is_exact(task, first))
    for lora in (None, 2):
        run = sl.train(
            task,
            tmp_path / str(lora),
            lora=lora,
            progress=lambda _: live.append(logits(task.model, task)),
            **CALL,
        )
        reloaded = type(task.model).from_pretrained(run.model_dir)
        torch.testing.assert_close(logits(reloaded, task), live[-1], atol=1e-4, rtol=1e-4)
    if isinstance(task, sl.Translation):
        texts = [english for english, _ in PAIRS[:3]]
        plain = reloaded.generate(
            **task.tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=5
        )
        expected = [text.strip() for text in task.tokenizer.batch_decode(plain, skip_special_tokens=True)]
        assert sl.Translator(run.model_dir).translate(texts, max_new_tokens=5) == expected
