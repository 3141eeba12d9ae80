import json
import re
import shutil
import socket
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import ModelCard, constants
from markdown_it import MarkdownIt
from tiny_jobs import JOBS, build
from tiny_models import LANGUAGES, PAIRS
from tiny_tasks import translation

import seqlab as sl

BRIEF = {"generation": {"max_new_tokens": 6}}


def card_of(run):
    return ModelCard.load(run.model_dir / "README.md")


@pytest.fixture(scope="module")
def run(tiny_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("cards")
    base = shutil.copytree(tiny_folder("nllb"), root / "base")
    (base / "README.md").write_text("---\nlicense: cc-by-nc-4.0\nbase_model: someone/nllb\n---\n")
    task = sl.Translation(base, PAIRS, src_lang="eng_Latn", tgt_lang="yor_Latn", valid=PAIRS[:2], **BRIEF)
    return sl.train(task, root / "exp1", steps=2)


def test_the_card_has_data_settings_tokens_and_scores_and_users_text_stays_text(tiny_folder, tmp_path):
    pairs, prefix = [("Thank you", "ɓa aɓa"), ("Empty", "")], "``` <img src=x> "
    options = {"valid": pairs[:1], "prefix": prefix, "generation": {"max_new_tokens": 2}}
    card = card_of(
        sl.train(translation(tiny_folder("t5"), pairs=pairs, **options), tmp_path, steps=2, lr=0.003)
    )
    assert (card.data.library_name, card.data.tags, card.data.license) == ("transformers", ["seqlab"], None)
    for fact in (
        "kept 1 of 2 examples",
        "empty target",
        "lr: 0.003",
        "chrF++: ",
        "tgt_lang: de",
        "ɓ",
        prefix,
    ):
        assert fact in card.text
    assert str(tiny_folder("t5")) not in card.content
    assert "<img" not in MarkdownIt().render(card.text)


def test_the_card_has_the_hubs_metadata(run):
    data = card_of(run).data
    assert (data.language, data.pipeline_tag) == (["eng", "yor"], "translation")
    assert (data.base_model, data.license) == ("someone/nllb", "cc-by-nc-4.0")
    scores = {each.metric_name: each.metric_value for each in data.eval_results}
    assert scores["chrF++"] == pytest.approx(run.metrics["chrf"], abs=1e-4)


@pytest.mark.parametrize("source", ["folder", "model_dir"])
def test_the_card_names_the_run_that_the_model_came_from(run, tmp_path, source):
    task = sl.Translation(getattr(run, source), PAIRS, src_lang="eng_Latn", tgt_lang="yor_Latn")
    card = card_of(sl.train(task, tmp_path, steps=1))
    assert "started from: the run exp1, at update 2" in card.text
    assert (card.data.base_model, card.data.license) == ("someone/nllb", "cc-by-nc-4.0")
    assert str(run.folder.parent) not in card.content


def snippet_output(run, monkeypatch):
    [code] = [each.content for each in MarkdownIt().parse(card_of(run).text) if each.info == "python"]
    assert "seqlab" not in code
    monkeypatch.chdir(run.model_dir)
    exec(code, names := {})
    return names


@pytest.mark.parametrize("job", JOBS)
def test_the_snippet_runs_in_plain_transformers(job, folders, tmp_path, monkeypatch):
    run = sl.train(build(job, folders), tmp_path, steps=1)
    output, text = snippet_output(run, monkeypatch)["output"], "Your text goes here."
    users = {
        "translation": lambda: sl.Translator(run.model_dir).translate([text]),
        "summarization": lambda: sl.Summarizer(run.model_dir).summarize([text]),
        "chat": lambda: sl.Responder(run.model_dir).reply([text]),
    }
    assert [output.strip()] == users[job]() if job in users else output


@pytest.mark.parametrize("family", ["nllb", "mbart50"])
def test_the_snippet_reads_a_new_source_language_as_training_did(family, tiny_folder, tmp_path, monkeypatch):
    code = {"nllb": "bkw_Latn", "mbart50": "bkw_XX"}[family]
    pairs = [("Your text goes here.", "Danke")]
    task = sl.Translation(tiny_folder(family), pairs, src_lang=code, tgt_lang=LANGUAGES[family][1], **BRIEF)
    names = snippet_output(sl.train(task, tmp_path, steps=1), monkeypatch)
    assert names["tokenizer"](names["text"]).input_ids == next(task.batches())["input_ids"][0].tolist()


class StandIn(BaseHTTPRequestHandler):
    """As much of the Hub's API as an upload uses. Its server has `repositories`: whether each is private."""

    def _reply(self, status, **content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        private = self.server.repositories.get(name)
        self._reply(404) if private is None else self._reply(200, id=name, private=private)

    def do_POST(self):
        body, hub = self.rfile.read(int(self.headers["Content-Length"])), self.server
        if self.headers["Authorization"] != "Bearer stand-in":
            self._reply(401, error="Invalid token")
        elif self.path == "/api/repos/create":
            asked = json.loads(body)
            name = f"{asked.get('organization') or 'ada'}/{asked['name']}"
            status = 409 if name in hub.repositories else 200
            hub.repositories.setdefault(
                name, bool(asked.get("private") or asked.get("visibility") == "private")
            )
            self._reply(status, url=f"{hub.address}/{name}")
        elif "/preupload/" in self.path:
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            self._reply(200, files=[{"path": each["path"], **modes} for each in json.loads(body)["files"]])
        elif "/commit/" in self.path:
            files = (each["value"] for each in map(json.loads, body.splitlines()) if each["key"] == "file")
            hub.files |= {each["path"]: b64decode(each["content"]) for each in files}
            name = re.search("models/(.*)/commit", self.path)[1]
            self._reply(200, commitUrl=f"{hub.address}/{name}/commit/{'0' * 40}", commitOid="0" * 40)
        else:
            self._reply(200 if self.path == "/api/validate-yaml" else 404)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.address, server.repositories, server.files = f"http://127.0.0.1:{server.server_port}", {}, {}
        resolve = socket.getaddrinfo

        def only_the_stand_in(host, port, *rest, **named):
            assert (host, port) == server.server_address
            return resolve(host, port, *rest, **named)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        monkeypatch.setattr(constants, "ENDPOINT", server.address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_pushed_model_is_private_and_opens_without_its_validation_texts(run, hub, tmp_path):
    mine = sl.load_run(shutil.copytree(run.folder, tmp_path / "run"))
    (mine.model_dir / "LICENSE").write_text("Mine")
    (mine.model_dir / ".git").mkdir()
    (mine.model_dir / ".git" / "config").write_text("Not for the Hub")
    result = sl.evaluate(mine, PAIRS[:2])
    address = mine.push_to_hub(
        "nllb-yo", license="cc0-1.0", scores={"News <b>": result.scores}, token="stand-in"
    )
    assert (address, hub.repositories) == (f"{hub.address}/ada/nllb-yo", {"ada/nllb-yo": True})
    assert "LICENSE" in hub.files and not {"training.json", ".git/config"} & hub.files.keys()
    assert not any(PAIRS[0][1].encode() in content for content in hub.files.values())
    card = ModelCard(hub.files["README.md"].decode())
    assert card.data.license == "cc0-1.0" and 'name = "ada/nllb-yo"' in card.text
    assert {each.dataset_name for each in card.data.eval_results} == {"validation set", "News <b>"}
    assert result.signatures["chrf"] in card.text and "<b>" not in MarkdownIt().render(card.text)
    assert card_of(mine).content == card_of(run).content
    (tmp_path / "copy").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "copy" / name).write_bytes(content)
    assert sl.evaluate(tmp_path / "copy", PAIRS[:2]).scores == result.scores


def test_nothing_is_sent_to_a_public_repository_unless_asked(run, hub):
    hub.repositories["ada/open"] = False
    with pytest.raises(sl.InputError, match="exists and is public"):
        run.push_to_hub("ada/open", token="stand-in")
    with pytest.raises(sl.InputError, match="hf auth login"):
        run.push_to_hub("ada/other", token="wrong")
    with pytest.raises(sl.InputError, match="not a name"):
        run.push_to_hub("a b/c/d", token="stand-in")
    assert hub.files == {}
    run.push_to_hub("ada/open", private=False, token="stand-in")
    assert "model.safetensors" in hub.files
