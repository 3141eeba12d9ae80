"""See what a sequence model will be trained on, mend it, and train it fast.

The names in `__all__`, with `seqlab.compat`, are the public interface. Each is imported on first use,
so `import seqlab` loads no torch.
"""

__version__ = "0.1.0"

from importlib import import_module as _import_module
from typing import Any as _Any

_MODULES = {
    "InputError": "errors",
    "read_parallel": "corpora.parallel",
    "read_summaries": "corpora.summaries",
    "read_documents": "corpora.documents",
    "read_conversations": "corpora.conversations",
    "write_sample": "corpora.samples",
    "audit": "corpora.audit.audit",
    "split": "corpora.splits",
    "coverage": "vocab.coverage",
    "extend_tokenizer": "vocab.extension",
    "trim_vocabulary": "vocab.trimming",
    "restore_vocabulary": "vocab.trimming",
    "Corpus": "corpora.weighted",
    "back_translate": "inference.back_translation",
    "Translator": "inference.translator",
    "Summarizer": "inference.summarizer",
    "Responder": "inference.responder",
    "translation_scores": "metrics.translation",
    "rouge": "metrics.rouge",
    "schedule": "training.schedules",
    "train": "training.loop",
    "prepare_once": "distributed.broadcast",
    "Task": "training.task",
    "Output": "training.task",
    "Report": "training.report",
    "Batch": "batching.batch",
    "Side": "batching.batch",
    "Run": "runs.run",
    "load_run": "runs.run",
    "estimate": "training.estimate",
    "find_lr": "training.lr_finder",
    "compare": "experiments.compare",
    "evaluate": "experiments.evaluate",
    "load_evaluation": "experiments.evaluation",
    "run_recipe": "experiments.recipes.running",
    "Translation": "tasks.translation",
    "Summarization": "tasks.summarization",
    "Chat": "tasks.chat.task",
    "CoverageExplorer": "widgets.coverage_explorer",
    "ScheduleExplorer": "widgets.schedule_explorer",
    "BatchViewer": "widgets.batch_viewer",
    "TrainingPanel": "widgets.training_panel",
    "OutputExplorer": "widgets.output_explorer",
    "write_shards": "shards.writing",
    "ShardLoader": "shards.loader",
    "MaskedLM": "tasks.masked_lm.task",
    "Denoising": "tasks.denoising.task",
    "CausalLM": "tasks.causal_lm.task",
    "Denoiser": "objectives.denoisers",
    "read_tokens": "shards.token_files",
    "write_tokens": "shards.token_writing",
}
__all__ = list(_MODULES)


def _import_name(package: str, modules: dict[str, str], name: str) -> _Any:
    if name not in modules:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(_import_module(f"{package}.{modules[name]}"), name)


def __getattr__(name: str) -> _Any:
    return _import_module("seqlab.compat") if name == "compat" else _import_name(__name__, _MODULES, name)


def __dir__() -> list[str]:
    return [*__all__, "compat", "__version__"]
