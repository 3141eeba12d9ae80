import json
import pickle

import pytest
import torch
from tiny_chat import CHATML, chat, counting, examples, taught, tiny_chat_task, tiny_model, tiny_tokenizer
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer
from widget_driver import HOSTILE, Driver, visible_parts

import seqlab as sl
from seqlab.cli.main import main
from seqlab.tasks.chat import examples as chat_rows

PLAIN = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_eos_is_taught_when_it_is_also_the_pad():
    tokenizer = tiny_tokenizer(PLAIN, pad_token="</s>")
    task = tiny_chat_task([chat("a", "b"), chat("a", "bcd")], tokenizer=tokenizer, pack=False)
    [batch], (b, eos) = task.batches(), tokenizer.convert_tokens_to_ids(["b", "</s>"])
    short = int(batch["attention_mask"].sum(dim=1).argmin())
    assert batch["labels"][short].tolist() == [-100, -100, b, eos, -100, -100]
    assert batch["attention_mask"][short].tolist() == [1, 1, 1, 1, 0, 0]


def test_long_rows_are_cut_or_dropped_and_counted():
    rows, tokenizer = [chat("z" * 20, "b"), chat("a", "z" * 20), chat("a", "b")], tiny_tokenizer(PLAIN)
    task = tiny_chat_task(rows, tokenizer=tokenizer, max_length=16)
    assert (task.report.dropped, task.report.truncated_rows) == (
        {"no answer within max_length": 1},
        [(2, "text", 7)],
    )
    assert taught(task, 2) == ["z" * 14]
    task = tiny_chat_task(rows, tokenizer=tokenizer, max_length=16, too_long="drop")
    assert (task.report.dropped, list(examples(task))) == ({"longer than max_length": 2}, [3])
    with pytest.raises(sl.InputError, match="no conversation to learn from"):
        tiny_chat_task(rows[:1], tokenizer=tokenizer, max_length=16)


def test_useless_rows_are_counted():
    muted = [*chat("a"), {"role": "assistant", "content": "b", "loss": False}]
    report = tiny_chat_task(
        [chat("a"), chat("a", " ", "b", "c"), chat("", "b"), muted, chat("a", "b")]
    ).report
    reasons = ["no answer", "an empty answer", "no prompt", "no message bears loss"]
    assert ([row.reason for row in report.dropped_rows], report.kept) == (reasons, 1)


def test_images_are_refused(data):
    with pytest.raises(sl.InputError, match=r"(?s)image.json, line 2, .* has an image.*\nuser: <image>"):
        tiny_chat_task(data / "chat/llava_single_image.json")
    report = tiny_chat_task(data / "chat/llava_single_image.json", drop_refused=True).report
    assert report.kept == 2 and list(report.dropped.values()) == [2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": tiny_tokenizer(None)}, 'no chat template.*template="chatml"'),
        ({"template": "chatlm"}, "Did you mean 'chatml'"),
        ({"loss": "answer"}, "Did you mean 'answers'"),
        ({"max_length": 10**6}, "2048 positions"),
        ({"generation": {"max_length": 5}}, "max_new_tokens"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(sl.InputError, match=message):
        tiny_chat_task(**options)


def test_rows_are_cached_by_content(cache):
    def prepared(rows=None, **options):
        task = tiny_chat_task(rows, cache=True, **options)
        assert examples(task) == examples(tiny_chat_task(rows, **options))
        return {entry.name: (entry / "ids").stat().st_mtime_ns for entry in cache.iterdir()}

    first = prepared()
    assert prepared() == prepared(max_length=20) == first
    larger = tiny_tokenizer()
    larger.add_tokens(["Count to"])
    changes = [{"rows": [*counting(11), chat("a", "b")]}, {"loss": "all"}, {"tokenizer": larger}]
    changes += [{"tokenizer": tiny_tokenizer(CHATML.replace("m.role", "m.role.title()"))}]
    assert [len(prepared(**change)) for change in changes] == [2, 3, 4, 5]
    for entry in cache.iterdir():
        (entry / "ids").write_bytes(bytes((entry / "ids").stat().st_size))
    prepared()


def test_a_cache_that_cannot_be_written_only_costs_time(cache, capsys):
    cache.write_text("a file")
    assert tiny_chat_task(cache=True).report.kept == 12
    assert "nothing is cached" in capsys.readouterr().err


def test_preparing_shows_progress(monkeypatch, capsys):
    class AtOnce(tqdm):
        def __init__(self, **options):
            super().__init__(**options | {"delay": 0, "mininterval": 0})

    monkeypatch.setattr(chat_rows, "progress_bar", AtOnce)
    tiny_chat_task(counting(600))
    assert "500/600" in capsys.readouterr().err


def test_a_task_travels_to_another_process():
    task = tiny_chat_task(valid=counting(2))
    assert examples(pickle.loads(pickle.dumps(task))) == examples(task)


@pytest.mark.parametrize("lora", [None, 8])
def test_a_base_model_learns_to_answer_and_stop_in_plain_transformers(lora, tmp_path):
    base = tiny_tokenizer(None)
    model = tiny_model(base, initializer_range=0.2 if lora else 0.02)
    task = tiny_chat_task(counting(3), valid=counting(3), tokenizer=base, model=model, template="chatml")
    run = sl.train(task, tmp_path / "run", steps=80, lr=1e-2, lora=lora, precision="fp32", eval_every=80)
    tokenizer, saved = (auto.from_pretrained(run.model_dir) for auto in (AutoTokenizer, AutoModelForCausalLM))
    prompt = tokenizer.apply_chat_template(
        chat("Count to three"), add_generation_prompt=True, return_tensors="pt"
    )
    reply = saved.generate(**prompt)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == "one two three<|im_end|>"
    prompts = ["Count to three", "", chat("Count to one")]
    assert sl.Responder(tmp_path / "run").reply(prompts) == ["one two three", "", "one"]
    assert run.outputs.prediction.tolist() == ["one", "one two", "one two three"]


def test_a_split_or_resumed_run_ends_alike(tmp_path):
    def trained(name, steps=4, **options):
        task = tiny_chat_task(max_length=64)
        schedule = sl.schedule("constant", lr=1e-3, warmup=0, steps=steps)
        run = sl.train(
            task, tmp_path / name, schedule=schedule, batch_tokens=130, precision="fp32", **options
        )
        return run.history.loss.tolist(), task.model.lm_head.weight

    losses, weights = trained("whole")
    assert trained("split", micro_batch_tokens=1)[0] == pytest.approx(losses, rel=1e-5)
    trained("resumed", steps=2)
    assert torch.equal(trained("resumed")[1], weights)


def test_replies_refuse_what_cannot_be_answered(capsys):
    tokenizer = tiny_tokenizer()
    responder = sl.Responder(tiny_model(tokenizer, max_position_embeddings=32), tokenizer=tokenizer)
    for prompts, message in (("Hi", "brackets"), ([chat("a", "b")], "own message"), (["z" * 40], "Shorten")):
        with pytest.raises(sl.InputError, match=message):
            responder.reply(prompts)
    responder.reply(["Hi"], max_new_tokens=2)
    assert "was cut at the limit" in capsys.readouterr().err


def test_the_viewer_shows_roles_loss_and_boundaries():
    rows = [
        [{"role": "system", "content": "Be"}, *chat(HOSTILE, "one")],
        chat("a", "two"),
        chat("b", "three"),
    ]
    page = Driver(sl.BatchViewer(tiny_chat_task(rows)))
    tags = page.markup.tags
    assert sum(attributes.get("role") == "separator" for _, attributes in tags) == 2
    chips = [attributes for _, attributes in tags if ", id " in attributes.get("title", "")]
    assert {(chip["title"].split(",")[0], "border-bottom:3px" in chip["style"]) for chip in chips} == {
        *((role, False) for role in ("prompt", "system", "user")),
        ("target", True),
    }
    assert all(f"line {line}" in page.text for line in (1, 2, 3)) and "6 tokens trained on" in page.text
    assert not [name for name, attributes in tags if attributes.get("src") == "x"]


def test_the_viewer_marks_a_cut_example():
    task = tiny_chat_task([chat("a", "z" * 60), chat("a", "b")], max_length=40)
    assert "line 1 ✂ text truncated" in Driver(sl.BatchViewer(task)).text


def test_the_panel_shows_replies_and_answers_a_typed_prompt(tmp_path):
    task = tiny_chat_task(counting(2), valid=counting(2))
    panel = sl.TrainingPanel(task, tmp_path / "run", steps=60, lr=1e-2, precision="fp32", eval_every=60)
    page = Driver(panel)
    page.click("Start")
    panel.wait()
    assert "Count to two one two one two" in page.text
    [question] = [part for part in visible_parts(panel) if type(part).__name__ == "Textarea"]
    question.value = "Count to two"
    page.click("Try")
    assert page.text.endswith("from update 60 one two")


def test_the_command_line_trains_and_replies(tmp_path, capsys):
    tokenizer = tiny_tokenizer(None)
    for part in (tokenizer, tiny_model(tokenizer)):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "rows.csv").write_text("q,a\nCount to one,one\nCount to two,one two\n")
    (tmp_path / "prompts.txt").write_text("Count to two\n\nCount to one\n")
    command = f"train chat --model {tmp_path}/base --train {tmp_path}/rows.csv --output-dir {tmp_path}/run"
    command += " --columns q a --template gemma --steps 60 --lr 1e-2 --precision fp32"
    assert main(command.split()) == 0
    capsys.readouterr()
    assert main(["reply", f"{tmp_path}/run", f"{tmp_path}/prompts.txt", "--json"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [json.loads(line)["completion"] for line in lines] == ["one two", "", "one"]


def test_a_routers_loss_is_trained_too(tmp_path):
    tokenizer, options = tiny_tokenizer(), {"num_local_experts": 2, "output_router_logits": True}
    task = tiny_chat_task(tokenizer=tokenizer, model=tiny_model(tokenizer, "mixtral", **options))
    with torch.no_grad():
        own = float(task.model(**next(task.batches(batch_tokens=60))).loss)
    run = sl.train(task, tmp_path, steps=1, batch_tokens=60, precision="fp32")
    assert run.history["loss"][0] == pytest.approx(own, 1e-4)


def test_lora_trains_a_templates_tokens_that_a_base_model_has_already(tmp_path):
    task = tiny_chat_task(template="chatml")
    end, table = (
        task.tokenizer.convert_tokens_to_ids("<|im_end|>"),
        task.model.lm_head.weight.detach().clone(),
    )
    sl.train(task, tmp_path, steps=2, lora=2)
    assert not task.report.tokens_added and not torch.equal(task.model.lm_head.weight[end], table[end])


def test_a_pad_token_without_a_row_is_refused():
    model = tiny_model(tokenizer := tiny_tokenizer())
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    with pytest.raises(sl.InputError, match="resize_token_embeddings"):
        tiny_chat_task(tokenizer=tokenizer, model=model)


def test_a_prompt_that_fills_the_limit_is_dropped_and_the_loss_stays_finite():
    rows = [chat("z" * 14, "b"), chat("z" * 15, "b")]
    task = tiny_chat_task(rows, tokenizer=tiny_tokenizer(PLAIN), max_length=16)
    assert (list(examples(task)), taught(task)) == ([1], ["b"])
    assert [bool(task.model(**batch).loss.isfinite()) for batch in task.batches(batch_tokens=16)] == [True]


def test_a_prompt_that_is_too_long_is_named_with_the_blank_ones_counted():
    tokenizer = tiny_tokenizer()
    responder = sl.Responder(tiny_model(tokenizer, max_position_embeddings=32), tokenizer=tokenizer)
    with pytest.raises(sl.InputError, match="Prompt number 3 "):
        responder.reply(["", "one", "z" * 40])


TURNS = [chat("Count to one", "one", "Count to two", "one two"), chat("Count to three", "one two three")]


def test_every_answer_is_scored_and_a_metric_can_choose_the_best_model(tmp_path):
    bad = [*chat("Count to two", "five"), *chat("Count to one", "one")]
    bad[1]["weight"] = 0
    task = tiny_chat_task(
        [*TURNS, bad], valid=[*TURNS, bad], best_by="chrf", generation={"max_new_tokens": 6}
    )
    run = sl.train(task, tmp_path, steps=60, lr=1e-2, precision="fp32", eval_every=30)
    assert run.outputs.line.tolist() == [1, 1, 2, 3]
    assert run.outputs.source.tolist() == [f"Count to {word}" for word in ("one", "two", "three", "one")]
    assert run.outputs.prediction.tolist() == ["one", "one two", "one two three", "one"]
    assert run.metrics["rouge1"] == 1 and run.metrics["chrf"] == run.validation.chrf.max() == 100


def test_a_run_that_scored_only_last_answers_goes_on_in_that_way(tmp_path, monkeypatch):
    def trained(steps):
        task = tiny_chat_task(valid=TURNS, generation={"max_new_tokens": 2})
        return sl.train(task, tmp_path, schedule=sl.schedule("constant", lr=1e-3, warmup=0, steps=steps))

    with monkeypatch.context() as earlier:
        match_run = sl.Chat.match_run
        earlier.setattr(sl.Chat, "match_run", lambda task, _: match_run(task, {}))
        description = trained(1).task_description
    assert description["scored rows"] == 2 and "scored answers" not in description
    assert trained(2).outputs.source.tolist() == ["Count to two", "Count to three"]


def test_a_metric_on_few_answers_is_called_noisy():
    assert "from only 4 answers" in str(tiny_chat_task(valid=counting(9), best_by="chrf").report)
    assert "noisy" not in str(tiny_chat_task(valid=counting(9), best_by="chrf", scored_rows=None).report)
