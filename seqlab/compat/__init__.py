"""Other tools' names and conventions, so that a script moves over by changing its imports.

Each name is imported on first use. docs/moving-over.md says what becomes of every option.
"""

from typing import Any as _Any

from seqlab import _import_name

_MODULES = {
    "HuggingFaceNmtModelTrainer": "nmt_trainer",
    "ProgressStatus": "nmt_trainer",
    "HuggingFaceNmtEngine": "nmt_engine",
    "add_lang_code_to_tokenizer": "nmt_codes",
    "get_scheduler": "rates",
    "get_cosine_schedule_with_warmup": "rates",
    "get_inverse_power_schedule_with_warmup": "rates",
    "get_longt5_scheduler": "rates",
    "get_constant_schedule": "rates",
    "get_constant_schedule_with_warmup": "rates",
    "get_optimizer": "rates",
    "get_special_lr_params": "rates",
    "DataCollator": "collator",
    "decode_batch_labels": "measures",
    "eval_rouge": "measures",
    "compute_loss": "measures",
    "seed_everything": "environment",
    "read_slurm_env": "environment",
    "get_bert_pretrain_data_loader": "lddl",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> _Any:
    return _import_name(__name__, _MODULES, name)


def __dir__() -> list[str]:
    return list(__all__)
