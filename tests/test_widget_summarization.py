import pytest
from tiny_models import PAIRS
from widget_driver import Driver, visible_parts

import seqlab as sl

RECORDS = [
    {"document": [english, "It was ɓad."], "summary": [german, "Another."]} for english, german in PAIRS[:4]
]


@pytest.fixture(params=["t5", "led"])
def task(request, tiny_folder):
    options = {"valid": RECORDS[:2], "generation": {"max_new_tokens": 3}, "max_length": 24}
    return sl.Summarization(tiny_folder(request.param), RECORDS, **options)


def test_the_coverage_explorer_shows_documents_and_summaries(tiny_folder):
    page = Driver(sl.CoverageExplorer(tiny_folder("t5"), sl.read_summaries(RECORDS)))
    assert page["Side"].value == "document"
    assert "0.0% come back whole" in page.text and "ɓ" in page.text
    page.set("Side", "summary")
    assert "100.0% come back whole" in page.text


def test_the_batch_viewer_shows_the_tasks_batches(task):
    [batch] = task.batches()
    bearing = int((batch["labels"] != -100).sum())
    text = Driver(sl.BatchViewer(task)).text
    assert f"{int(batch['attention_mask'].sum()) + bearing} tokens, without padding" in text
    assert f"{bearing} tokens trained on" in text


def test_the_panel_trains_on_the_explorers_schedule_and_shows_rouge(task, tmp_path):
    schedule = sl.ScheduleExplorer(task=task).value
    panel = sl.TrainingPanel(task, tmp_path, schedule=schedule)
    page = Driver(panel)
    page.click("Start")
    assert panel.wait().history.lr.tolist() == [schedule(step) for step in range(3)]
    assert "validation mean-rouge" in page.text and "| Another." in page.text
    [question] = [part for part in visible_parts(panel) if type(part).__name__ == "Textarea"]
    question.value = "The cat drinks milk."
    page.click("Try")
    assert f"from update 3 {task.respond(question.value) or '(empty)'}" in page.text
