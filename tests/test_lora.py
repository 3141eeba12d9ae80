import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from tiny_encoders import config_of, documents, tokenizer_of
from tiny_models import PAIRS
from tiny_tasks import NextToken, assert_same_weights, interrupt_at, timeless, translation, weights
from widget_driver import Driver

import seqlab as sl
from seqlab.cli.main import main

NEW = [(english, f"ɓa {german} ŋ") for english, german in PAIRS]
CALL = {"steps": 4, "lora": 2, "lr": 1e-2, "warmup": 0, "batch_tokens": 200, "precision": "fp32"}


@pytest.fixture
def build(tiny_folder):
    def build(kind, **options):
        if kind == "bert":
            model = sl.MaskedLM(config_of("bert"), documents(9), tokenizer=tokenizer_of("bert"))
            texts = [f"ɓ ŋ {text}" for text in documents(9)]
            return sl.MaskedLM(model.model, texts, tokenizer=model.tokenizer, max_length=32)
        if "llama" in kind:
            return NextToken(tied=kind == "tied llama")
        return translation(tiny_folder(kind), kind, pairs=NEW, **options)

    return build


def logits(model, task):
    with torch.no_grad():
        return model.eval()(**next(task.batches(batch_tokens=100))).logits


@pytest.mark.parametrize("kind", ["t5", "mt5", "nllb", "marian", "m2m100", "bert", "llama", "tied llama"])
def test_adapters_and_new_rows_train_and_the_run_keeps_them_merged_and_apart(build, kind, tmp_path, capsys):
    task, live = build(kind), []
    untrained = logits(task.model, task)
    call = CALL | {"warmup": 1}
    model, before, added = task.model, weights(task.model), len(task.report.tokens_added)
    run = sl.train(task, tmp_path, progress=lambda row: live.append(logits(task.model, task)), **call)
    assert "own loss" not in capsys.readouterr().err
    assert task.model is model

    after, old = weights(model), len(task.tokenizer) - added
    assert added
    for table in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        name = next(name for name, each in model.named_parameters() if each is table)
        assert torch.equal(after[name][1:old], before[name][1:old])
        assert not torch.equal(after[name][old:], before[name][old:])
    assert all(torch.equal(after[name], before[name]) for name in before if before[name].ndim == 1)
    stored = load_file(tmp_path / "checkpoints/step-4/weights.safetensors")
    assert all("lora_" in name or "trainable_tokens" in name or "logits_bias" in name for name in stored)

    torch.testing.assert_close(live[0], untrained)  # the first rate of a warm-up is 0
    merged = type(model).from_pretrained(run.model_dir)
    assert_same_weights(weights(merged), after)
    torch.testing.assert_close(logits(merged, task), live[-1], atol=1e-4, rtol=1e-4)
    apart = peft.PeftModel.from_pretrained(build(kind).model, run.adapter_dir)
    torch.testing.assert_close(logits(apart, task), live[-1])


@pytest.mark.parametrize("same_task", [True, False])
def test_a_lora_run_resumes_exactly(build, tmp_path, same_task):
    options = {"dropout": 0.1, "valid": NEW[:2], "generation": {"max_new_tokens": 2}}
    task, other = build("t5", **options), build("t5", **options)
    config = peft.LoraConfig(r=2, target_modules=["q", "v"], lora_dropout=0.2, task_type="SEQ_2_SEQ_LM")
    call = CALL | {"lora": config, "eval_every": 1, "gradient_checkpointing": True}
    unbroken = sl.train(other, tmp_path / "unbroken", **call)
    sl.train(task, tmp_path / "run", progress=interrupt_at(2), **call)
    task = task if same_task else build("t5", **options)
    resumed = sl.train(task, tmp_path / "run", **call)
    assert_same_weights(weights(task.model), weights(other.model))
    assert timeless(resumed).equals(timeless(unbroken))
    assert resumed.validation.equals(unbroken.validation)


def test_adapters_are_never_added_twice_or_to_a_changed_call(tiny_folder, tmp_path):
    task = translation(tiny_folder("t5"))
    sl.train(task, tmp_path, progress=interrupt_at(2), **CALL)
    with pytest.raises(sl.InputError, match=r"lora: was .*, now None"):
        sl.train(task, tmp_path, **CALL | {"lora": None})
    with pytest.raises(sl.InputError, match="trained on other weights"):
        sl.train(sl.Translation(task.model, PAIRS, src_lang="en", tgt_lang="de"), tmp_path, **CALL)


def test_a_full_run_and_a_sweep_after_a_lora_run_start_afresh(build, tmp_path):
    task, full = build("t5"), CALL | {"lora": False}
    sl.train(task, tmp_path / "lora", **CALL)
    trained = weights(task.model)
    sl.find_lr(task, steps=3, lora=2)
    assert_same_weights(weights(task.model), trained)
    second, fresh = sl.train(task, tmp_path / "second", **full), sl.train(build("t5"), tmp_path / "f", **full)
    assert timeless(second).equals(timeless(fresh))
    assert second.adapter_dir is None


def test_new_rows_of_a_large_table_get_its_higher_rate(build, tmp_path):
    task = build("t5")
    task.model.shared.weight.data *= 20
    before = task.model.shared.weight.detach().clone()
    run = sl.train(task, tmp_path, **CALL | {"steps": 1, "schedule": "constant"})
    (scale,) = run.settings["embedding_scales"].values()
    assert (task.model.shared.weight - before).abs().max().item() == pytest.approx(scale * 1e-2, rel=0.01)


@pytest.mark.parametrize("tied", [True, False])
def test_whole_tables_train_if_the_config_says_so(tmp_path, tied):
    task, live = NextToken(tied=tied), []
    before = weights(task.model)["model.embed_tokens.weight"]
    call = CALL | {"lora": peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"], use_dora=True)}
    run = sl.train(task, tmp_path, progress=lambda row: live.append(logits(task.model, task)), **call)
    for model in (task.model, hf.AutoModelForCausalLM.from_pretrained(run.model_dir)):
        torch.testing.assert_close(logits(model, task), live[-1], atol=1e-4, rtol=1e-4)
        assert not torch.equal(model.model.embed_tokens.weight[:50], before[:50])


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (0, "lora must be a whole number"),
        ("yes", "takes True, a rank"),
        ({"rank": 4}, "Unknown LoRA option"),
        ({"target_modules": ["nothing"]}, "peft cannot add"),
        ({"target_modules": ["lm_head"]}, "shares its weights"),
    ],
)
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_bad_lora_settings_are_refused(tiny_folder, tmp_path, lora, message):
    with pytest.raises(sl.InputError, match=message):
        sl.train(translation(tiny_folder("t5")), tmp_path, steps=1, lora=lora)


def test_the_panel_and_the_command_line_take_a_rank(tiny_folder, tmp_path):
    task, config = translation(tiny_folder("t5")), peft.LoraConfig(r=2, target_modules=["q"])
    panel = sl.TrainingPanel(task, tmp_path / "panel", steps=1, lora=config)
    Driver(panel).set("LoRA rank", "3")
    panel.start()
    assert panel.wait().settings["lora"] == {"r": 3, "target_modules": ["q"]}
    later = sl.TrainingPanel(task, tmp_path / "panel")
    Driver(later).set("Train for", "2")
    later.start()
    assert len(later.wait().history) == 2

    (tmp_path / "pairs.tsv").write_text("en\tde\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS))
    command = f"train translation --model {tiny_folder('t5')} --train {tmp_path}/pairs.tsv --steps 1 --lora"
    assert main(f"{command} --src-lang en --tgt-lang de --output-dir {tmp_path}/cli".split()) == 0
    assert sl.load_run(tmp_path / "cli").settings["lora"]["r"] == 16
