"""What lets a large model fit: lazy loading, frozen weights in 16 or 4 bits, and merging by shards."""

import json
import os
import shutil
import signal
from functools import cache

import peft
import pytest
import torch
import transformers as hf
from forked import Process, on_ranks, result
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file
from tiny_chat import counting, tiny_chat_task, tiny_tokenizer
from tiny_families import family_task, save_family
from tiny_models import PAIRS
from tiny_tasks import assert_same_weights, interrupt_at, timeless, weights
from widget_driver import Driver

import seqlab as sl
from seqlab.cli.main import main
from seqlab.losses.cross_entropy import loss_from_logits
from seqlab.losses.lm_head import loss_from_hidden
from seqlab.models import loading, shard_saving
from seqlab.models.folders import has_weights
from seqlab.models.opening import load_model
from seqlab.models.precision import Hardware
from seqlab.training import estimate, lazy, snapshots

CALL = {"steps": 3, "lr": 1e-2, "warmup": 0, "precision": "bf16"}
LORA, QLORA = CALL | {"lora": 4}, CALL | {"lora": 4, "quantize": "4bit"}
CAUSAL = hf.AutoModelForCausalLM


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    @cache
    def folder(family="llama", dtype=torch.bfloat16):
        save_family(family, made := tmp_path_factory.mktemp(family), dtype)
        return made

    return folder


def chat(model, **options):
    return family_task("llama", model, **options)


def stored(folder):
    return {
        name: each for path in folder.glob("model*.safetensors") for name, each in load_file(path).items()
    }


def loss(model, task):
    with torch.no_grad():
        return float(model.eval()(**next(task.batches())).loss)


class TestLoading:
    def test_nothing_converts_or_copies_a_named_model_until_it_is_asked_for(
        self, stock, tmp_path, monkeypatch
    ):
        monkeypatch.setattr(snapshots, "Snapshot", None)
        task = chat(stock(), valid=counting(2), generation={"max_new_tokens": 2})
        sl.BatchViewer(task), sl.TrainingPanel(task, tmp_path), sl.ScheduleExplorer(task=task), repr(task)
        sl.estimate(task), sl.find_lr(task, steps=2), task.respond("Count to one")
        first = sl.train(task, tmp_path / "first", **LORA)
        task.respond("Count to one")
        assert lazy.lazy_model(task).initial.dtype == torch.bfloat16
        assert task.model.dtype == torch.float32 and "lora" not in repr(task.model)
        assert_same_weights(weights(task.model), weights(CAUSAL.from_pretrained(first.model_dir).float()))
        assert timeless(sl.train(task, tmp_path / "second", **LORA)).equals(timeless(first))

    def test_a_model_too_large_for_fp32_is_given_as_it_is(self, stock, monkeypatch):
        monkeypatch.setattr(lazy, "free_memory", lambda _: 1000)
        assert chat(stock()).model.dtype == torch.bfloat16

    def test_dtype_is_the_type_of_the_tasks_model(self, stock):
        assert chat(stock(dtype=torch.float32), dtype="bfloat16").model.dtype == torch.bfloat16
        with pytest.raises(sl.InputError, match="Unknown dtype"):
            chat(stock(), dtype="int4")

    def test_a_config_that_is_out_of_date_does_not_round_the_weights(self, stock, tmp_path):
        folder = shutil.copytree(stock(dtype=torch.float32), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"dtype": "float16"}))
        assert torch.equal(chat(folder).model.model.norm.weight, stored(folder)["model.norm.weight"])
        assert chat(folder).current_model.dtype == torch.float32

    def test_a_revision_reaches_the_model_its_config_and_its_own_tokenizer(self, stock, monkeypatch):
        seen = {}
        for auto in (hf.AutoConfig, hf.AutoTokenizer, CAUSAL):

            def noting(name, auto=auto, real=auto.from_pretrained, **options):
                seen[auto.__name__, str(name)] = options.get("revision")
                return real(name, **options)

            monkeypatch.setattr(auto, "from_pretrained", noting)
        chat(stock(), revision="v2")
        assert set(seen.values()) == {"v2"} and len(seen) == 3
        chat(stock(), revision="v2", tokenizer=stock("qwen2"))
        assert seen["AutoTokenizer", str(stock("qwen2"))] is None

    def test_a_gated_model_is_explained(self, monkeypatch):
        def refuse(*_, **__):
            raise OSError("You are trying to access a gated repo.") from GatedRepoError.__new__(
                GatedRepoError
            )

        monkeypatch.setattr(loading.AutoConfig, "from_pretrained", refuse)
        with pytest.raises(
            sl.InputError, match=r"gated model\. Ask for access .* hf auth login|`hf auth login`"
        ):
            chat("meta-llama/Llama-3.1-8B")

    def test_a_models_own_code_runs_only_when_trusted(self, stock, tmp_path, monkeypatch):
        monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        folder = shutil.copytree(stock(), tmp_path / "own")
        (folder / "own.py").write_text(
            "import transformers as hf\n"
            "class Config(hf.LlamaConfig):\n    model_type = 'own'\n"
            "class Model(hf.LlamaForCausalLM):\n    config_class = Config\n"
        )
        own = {
            "model_type": "own",
            "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
        }
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | own)
        )
        with pytest.raises(sl.InputError, match="pass trust_remote_code=True"):
            chat(folder)
        assert not (tmp_path / "modules").exists()

        def trusted():
            run = sl.train(chat(folder, trust_remote_code=True), tmp_path / "run", **LORA)
            return sl.Responder(run.model_dir, trust_remote_code=True).reply(["Hi"], max_new_tokens=2)

        assert len(result(Process(trusted, {"HF_MODULES_CACHE": str(tmp_path / "modules")}).outcome())) == 1

    def test_an_offloaded_model_is_refused_with_the_remedy(self, stock, tmp_path):
        model = CAUSAL.from_pretrained(
            stock(), device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path
        )
        with pytest.raises(sl.InputError, match=r"offloaded.*quantize='4bit'"):
            chat(model)


class TestLora:
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
    @pytest.mark.parametrize("call", [LORA, QLORA], ids=["16 bits", "4 bits"])
    @pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "nllb", "bert"])
    def test_only_what_trains_is_fp32_and_the_merge_is_into_the_original(
        self, stock, tmp_path, family, call, dtype
    ):
        task, kinds = family_task(family, stock(family, dtype)), set()

        def look(_):
            kinds.update((each.requires_grad, each.dtype) for each in task.model.parameters())
            assert not list(tmp_path.glob("model/*.safetensors"))

        run = sl.train(task, tmp_path, progress=look, **call)
        assert kinds == {(True, torch.float32), (False, torch.bfloat16)} | (
            {(False, torch.uint8)} if call is QLORA else set()
        )
        before = family_task(family, stock(family, dtype), dtype=dtype).model
        table, new = before.get_input_embeddings().weight.clone(), len(task.report.tokens_added)
        expected = (
            peft.PeftModel.from_pretrained(before.float(), run.adapter_dir).merge_and_unload().to(dtype)
        )
        merged = type(before).from_pretrained(run.model_dir)
        assert merged.dtype == dtype
        assert_same_weights(weights(merged), weights(expected))
        changed = (merged.get_input_embeddings().weight != table).any(dim=1)
        assert new and changed.nonzero()[:, 0].tolist() == list(
            range(len(task.tokenizer) - new, len(task.tokenizer))
        )

    @pytest.mark.parametrize(
        "call", [QLORA, CALL | {"optimizer": "adamw-8bit"}], ids=["4 bits", "8-bit AdamW"]
    )
    def test_a_stopped_run_resumes_exactly(self, stock, tmp_path, call):
        def train(name, **options):
            task = chat(stock(), valid=counting(2), generation={"max_new_tokens": 2})
            return sl.train(task, tmp_path / name, eval_every=1, **call | options)

        unbroken = train("unbroken")
        assert has_weights(train("run", progress=interrupt_at(2)).model_dir)
        resumed = train("run")
        assert timeless(resumed).equals(timeless(unbroken)) and resumed.validation.equals(unbroken.validation)
        assert resumed.history.loss.iloc[-1] < resumed.history.loss.iloc[0]
        assert_same_weights(stored(resumed.model_dir), stored(unbroken.model_dir))
        state = load_file(resumed.folder / "checkpoints/step-3/optimizer.safetensors")
        assert (torch.uint8 in {each.dtype for each in state.values()}) == ("optimizer" in call)

    def test_the_best_adapter_is_merged_and_not_the_last(self, stock, tmp_path):
        task = chat(stock(dtype=torch.float32), valid=counting(2), scored_rows=0)
        schedule = lambda step: [1e-2, 1e-2, 5.0][step]  # noqa: E731
        run = sl.train(task, tmp_path, steps=3, lora=4, schedule=schedule, eval_every=1, precision="fp32")
        valid = sl.Chat(run.model_dir, counting(2), cache=False)
        assert run.metrics["step"] == 2
        assert loss(valid.model, valid) == pytest.approx(run.metrics["loss"], rel=1e-4)

    @pytest.mark.parametrize("family", ["llama", "mistral3", "bart"])
    def test_a_model_is_written_a_shard_at_a_time(self, stock, tmp_path, monkeypatch, family):
        whole = sl.train(family_task(family, stock(family)), tmp_path / "whole", **LORA)
        monkeypatch.setattr(shard_saving, "SHARD_BYTES", 10_000)
        task = family_task(family, stock(family))
        run = sl.train(task, tmp_path / "run", **LORA)
        assert len(list(run.model_dir.glob("model-*"))) > 2
        assert stored(run.model_dir).keys() == stored(stock(family)).keys()
        assert_same_weights(
            *(weights(type(task.model).from_pretrained(each.model_dir)) for each in (run, whole))
        )
        sl.train(task, run.folder, **LORA | {"steps": 4, "merge": False})
        assert not list(run.model_dir.glob("model*"))

    @pytest.mark.parametrize("options", [{}, {"trim": True}])
    def test_an_unmerged_run_and_its_adapter_alone_open_as_the_merged_one(self, stock, tmp_path, options):
        call, texts = LORA | {"precision": "fp32", "steps": 8}, [english for english, _ in PAIRS[:3]]
        task = family_task(
            "bart" if options else "marian", stock("bart" if options else "marian", torch.float32), **options
        )
        run = sl.train(task, tmp_path / "run", merge=False, **call)
        assert not has_weights(run.model_dir)
        alone = shutil.copytree(run.adapter_dir, tmp_path / "alone")
        opened = [sl.Translator(each).translate(texts, max_new_tokens=5) for each in (run.folder, alone)]
        apart = weights(load_model(alone, hf.AutoModelForSeq2SeqLM)[0])
        sl.train(task, run.folder, **call)
        assert opened == [sl.Translator(run.model_dir).translate(texts, max_new_tokens=5)] * 2
        assert_same_weights(apart, weights(hf.AutoModelForSeq2SeqLM.from_pretrained(run.model_dir)))

    def test_an_adapter_whose_base_has_changed_is_refused(self, stock, tmp_path):
        base = shutil.copytree(stock(), tmp_path / "base")
        run = sl.train(chat(base), tmp_path / "run", merge=False, **LORA)
        model = CAUSAL.from_pretrained(base)
        model.lm_head.weight.data = model.lm_head.weight.data * 2
        model.save_pretrained(base)
        with pytest.raises(sl.InputError, match="other weights than those now in"):
            sl.Responder(run.model_dir)

    @pytest.mark.parametrize("base", ["fp32", "resized by the user", "saved in 4 bits"])
    def test_an_unmerged_run_opens_in_any_type(self, stock, tmp_path, base):
        model, options = stock(dtype=torch.float32), {}
        if base == "resized by the user":
            model, options["tokenizer"] = (
                CAUSAL.from_pretrained(model),
                hf.AutoTokenizer.from_pretrained(model),
            )
            options["tokenizer"].add_tokens(["<mine>"])
            model.resize_token_embeddings(len(options["tokenizer"]), mean_resizing=False)
        elif base == "saved in 4 bits":
            packed = CAUSAL.from_pretrained(
                model, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True)
            )
            packed.save_pretrained(model := shutil.copytree(model, tmp_path / "base"))
        run = sl.train(chat(model, **options), tmp_path / "run", merge=False, **LORA)
        assert len(sl.Responder(run.model_dir, dtype="bfloat16").reply(["Hi"], max_new_tokens=2)) == 1

    def test_a_model_that_exists_only_in_memory_must_be_merged(self, tmp_path):
        with pytest.raises(sl.InputError, match="exists only in memory"):
            sl.train(tiny_chat_task(), tmp_path, merge=False, **LORA)

    def test_weights_that_the_user_saved_there_do_not_pass_for_newer_ones(self, stock, tmp_path):
        run = sl.train(task := chat(stock()), tmp_path, merge=False, **LORA)
        task.model.save_pretrained(run.model_dir)
        sl.train(task, tmp_path, **LORA | {"steps": 5})
        merged = CAUSAL.from_pretrained(run.model_dir)
        assert merged.dtype == torch.bfloat16 and (run.model_dir / "model.earlier.safetensors").exists()
        assert loss(merged, task) == pytest.approx(loss(task.model, task), abs=0.02)

    def test_a_schedulers_signal_leaves_no_time_to_merge(self, stock, tmp_path):
        folder, warn = stock(), lambda row: os.kill(os.getpid(), signal.SIGTERM)
        assert isinstance(
            Process(lambda: sl.train(chat(folder), tmp_path, progress=warn, **LORA)).outcome(), SystemExit
        )
        assert not has_weights(tmp_path / "model")
        assert len(sl.Responder(tmp_path, quantize="4bit").reply(["Hi"], max_new_tokens=2)) == 1
        assert has_weights(sl.train(chat(folder), tmp_path, **LORA).model_dir)

    def test_the_command_line_takes_the_options(self, stock, tmp_path):
        (tmp_path / "chat.json").write_text(json.dumps([{"messages": each} for each in counting(4)]))
        command = (
            f"train chat --model {stock()} --train {tmp_path}/chat.json --template chatml --steps 1 --lora"
        )
        assert (
            main(f"{command} --quantize 4bit --no-merge --revision main --output-dir {tmp_path}/run".split())
            == 0
        )
        settings = sl.load_run(tmp_path / "run").settings
        assert (settings["quantize"], settings["merge"], settings["gradient_checkpointing"]) == (
            "4bit",
            False,
            True,
        )


class TestModelsThatUsersLoad:
    @pytest.mark.parametrize("kind", ["bf16", "4bit", "8bit"])
    def test_lora_trains_them_and_the_result_is_plain(self, stock, tmp_path, kind):
        quantized = (
            {}
            if kind == "bf16"
            else {"quantization_config": hf.BitsAndBytesConfig(**{f"load_in_{kind}": True})}
        )
        task, live = chat(CAUSAL.from_pretrained(stock(), device_map="cpu", **quantized)), []
        if quantized:
            with pytest.raises(sl.InputError, match="Add lora=16"):
                sl.train(task, tmp_path, steps=1)
        before = loss(task.model, task)
        run = sl.train(task, tmp_path, progress=lambda _: live.append(loss(task.model, task)), **LORA)
        merged = CAUSAL.from_pretrained(run.model_dir)
        assert merged.dtype == torch.bfloat16 and not hasattr(merged.config, "quantization_config")
        for model in (merged, task.model):
            assert loss(model, task) == pytest.approx(live[-1], abs=0.03) and live[-1] < before - 0.2

    @pytest.mark.parametrize(
        "given", ["peft model", "adapter folder", "unmerged adapter folder", "peft's folder"]
    )
    def test_an_adapter_trains_on_with_its_new_embeddings(self, stock, tmp_path, given):
        base, call = stock(dtype=torch.float32), CALL | {"precision": "fp32"}
        first = sl.train(
            earlier := chat(base), tmp_path / "first", lora=3, merge="unmerged" not in given, **call
        )
        source, options = first.adapter_dir, {}
        if "peft" in given:
            source = peft.PeftModel.from_pretrained(chat(base).model, first.adapter_dir)
            options, theirs = {"tokenizer": earlier.tokenizer}, weights(source)
            if "folder" in given:
                source.save_pretrained(source := tmp_path / "theirs", save_embedding_layers=True)
        task = chat(source, **options)
        assert loss(task.current_model, task) == pytest.approx(loss(earlier.model, earlier), rel=1e-5)
        run = sl.train(task, tmp_path / "second", **call)
        table = CAUSAL.from_pretrained(run.model_dir).get_input_embeddings().weight
        assert run.settings["lora"]["r"] == 3
        assert not torch.equal(table[-1], earlier.model.get_input_embeddings().weight[-1])
        if given == "peft model":
            assert_same_weights(weights(source), theirs)
            assert len(sl.Responder(source, **options).reply(["Hi"], max_new_tokens=2)) == 1

    def test_a_parameter_that_is_a_column_of_another_trains_and_resumes(self, stock, tmp_path):
        def task():
            model = CAUSAL.from_pretrained(stock(dtype=torch.float32))
            model.model.norm.weight = torch.nn.Parameter(
                torch.rand(32, 2, generator=torch.manual_seed(0))[:, 0]
            )
            return chat(model)

        unbroken = sl.train(task(), tmp_path / "unbroken", **CALL)
        sl.train(task(), tmp_path / "run", progress=interrupt_at(1), **CALL)
        assert_same_weights(
            stored(sl.train(task(), tmp_path / "run", **CALL).model_dir), stored(unbroken.model_dir)
        )

    def test_every_pass_of_a_flash_attention_model_is_in_16_bits(self, stock, tmp_path):
        def kernel(module, query, *rest, **options):
            assert torch.is_autocast_enabled("cpu") or query.dtype == torch.bfloat16
            return hf.AttentionInterface()["sdpa"](module, query, *rest, **options)

        hf.AttentionInterface.register("mock_flash", kernel)
        hf.AttentionMaskInterface.register("mock_flash", hf.AttentionMaskInterface()["sdpa"])
        model = CAUSAL.from_pretrained(stock(dtype=torch.float32))
        model.config._attn_implementation = "mock_flash"
        task = chat(model, valid=counting(2), generation={"max_new_tokens": 2})
        assert len(sl.train(task, tmp_path, **CALL).outputs) == 2 and isinstance(task.respond("Hi"), str)


@pytest.mark.parametrize("lora", [None, 4])
def test_under_fsdp_no_process_converts_the_whole_model_and_any_number_resumes(stock, tmp_path, lora):
    folder, call = (
        stock(),
        CALL | {"lora": lora, "precision": "fp32", "batch_tokens": 200, "steps": 4, "schedule": "constant"},
    )

    def with_a_scalar():
        task = chat(folder, valid=counting(2), scored_rows=0)
        task.current_model.register_buffer("limit", torch.tensor(7.5))
        return task

    def train(_):
        task = with_a_scalar()
        sl.train(task, tmp_path / "run", fsdp=True, eval_every=1, **call | {"steps": 2})
        assert task.current_model.limit == 7.5
        return lazy.lazy_model(task).initial.dtype, weights(task.model)

    for dtype, last in map(result, on_ranks(train)):
        assert dtype == torch.bfloat16
        assert_same_weights(last, weights(CAUSAL.from_pretrained(tmp_path / "run/model").float()))
    assert {path.suffix for path in tmp_path.glob("run/checkpoints/**/*.*")} == {".safetensors", ".json"}
    resumed, unbroken = (sl.train(with_a_scalar(), tmp_path / name, **call) for name in ("run", "other"))
    assert resumed.history.loss.tolist() == pytest.approx(unbroken.history.loss.tolist(), rel=1e-3)


@pytest.fixture(scope="module")
def llama_8b():
    """A task on Llama-3-8B's shape, all of whose weights are one number in memory."""
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    task = chat(
        CAUSAL.from_config(hf.LlamaConfig(hidden_size=32, num_hidden_layers=1, vocab_size=400)),
        tokenizer=tiny_tokenizer(),
        template=None,
    )
    with torch.device("meta"):
        task.model = CAUSAL.from_config(hf.LlamaConfig(**sizes), dtype=torch.bfloat16)
    for name, each in list(task.model.named_parameters()):
        owner, _, last = name.rpartition(".")
        setattr(
            task.model.get_submodule(owner),
            last,
            torch.nn.Parameter(torch.ones((), dtype=each.dtype).expand(each.shape)),
        )
    return task


class TestEstimate:
    @pytest.fixture
    def on_a_t4(self, monkeypatch):
        monkeypatch.setattr(estimate, "hardware", lambda: Hardware("cuda", "Tesla T4", 15 * 10**9, False))
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: 1.0)

    def test_8b_fits_a_t4_only_in_4_bits(self, llama_8b, on_a_t4):
        full, lora, qlora = (
            sl.estimate(llama_8b, precision="bf16", **options)
            for options in ({}, {"lora": 16}, {"lora": 16, "quantize": "4bit"})
        )
        assert full.device > 128e9 and 16e9 < lora.device < 22e9 and 6e9 < qlora.device < 8e9
        assert (full.fits, lora.fits, qlora.fits) == (False, False, True)
        assert "It would fit with lora=16, quantize='4bit'" in repr(full) and "T4" in full._repr_html_()

    def test_a_run_that_cannot_fit_is_refused_before_anything_is_written(self, llama_8b, on_a_t4, tmp_path):
        with pytest.raises(sl.InputError, match=r"cannot fit.*Tesla T4 has 15\.0 GB.*quantize='4bit'"):
            sl.train(llama_8b, tmp_path, steps=1, lora=16, precision="bf16")
        assert [path.name for path in tmp_path.iterdir()] == [".lock"]

    def test_a_small_disk_gets_the_options_that_need_less(self, llama_8b, tmp_path, monkeypatch):
        monkeypatch.setattr(estimate, "_disk_room", lambda _: 15 * 10**9)
        found = sl.estimate(llama_8b, tmp_path, lora=16, quantize="4bit", precision="bf16")
        assert found.problems[-1].endswith("It would fit with merge=False.")

    @pytest.mark.parametrize("options", [{}, {"lora": 4}, {"save_every": 1}, {"optimizer": "adafactor"}])
    def test_the_disk_is_that_of_the_run_at_its_fullest(self, stock, tmp_path, monkeypatch, said, options):
        def note(*paths):
            sizes.append(sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")))
            rename(*paths)

        task, sizes, rename = chat(stock()), [], os.rename
        monkeypatch.setattr(os, "rename", note)
        sl.train(task, tmp_path, steps=4, **options)
        assert sl.estimate(task, steps=4, **options).disk == pytest.approx(max(sizes), rel=0.2)
        assert "This run needs about" in said()

    def test_the_panel_shows_the_estimate_for_what_is_typed(self, llama_8b, on_a_t4, tmp_path):
        page = Driver(sl.TrainingPanel(llama_8b, tmp_path, precision="bf16"))
        assert "would fit with “LoRA rank” set to 16, “Quantize” set to 4bit" in page.text
        page.set("LoRA rank", "16")
        page.set("Quantize", "4bit")
        assert "of GPU memory" in page.text and "would fit" not in page.text

    def test_the_panel_trains_in_4_bits_and_resumes_so(self, stock, tmp_path):
        page = Driver(sl.TrainingPanel(chat(stock()), tmp_path, steps=1, foreground=True))
        assert page["Quantize"].label == "off"
        page.set("Quantize", "4bit")
        page.click("Start", error="“LoRA rank”")
        page["LoRA rank"].value = "2"  # the error stays until the next start
        page.click("Start")
        later = Driver(sl.TrainingPanel(chat(stock()), tmp_path, foreground=True))
        assert (later["Quantize"].value, later["Quantize"].disabled) == ("4bit", True)
        later.set("Train for", "2")
        later.click("Resume")
        assert (later.widget.run.step, later.widget.run.settings["quantize"]) == (2, "4bit")

    def test_a_wrong_option_is_named(self, stock):
        with pytest.raises(sl.InputError, match="Did you mean 'quantize'"):
            sl.estimate(chat(stock()), quantise="4bit")


def test_a_label_that_ties_with_another_token_is_wrong_in_both_losses():
    hidden, labels = torch.ones(1, 4, 1), torch.tensor([[0, 1, 4000, 2]])
    for rival, correct in [(1.0, 0), (0.5, 1)]:
        table = torch.zeros(9000, 1)
        table[0], table[8999] = 1.0, rival
        assert loss_from_hidden(hidden, table, None, labels).correct == correct
        assert loss_from_logits(hidden @ table.T, labels).correct == correct
