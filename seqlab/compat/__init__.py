"""Other tools' names and conventions, so that a script moves over by changing its imports.

Each name is imported on first use. docs/moving-over.md says what becomes of every option.
"""

from typing import Any as _Any

from seqlab import _import_name

_MODULES = {
    "process": "xtuner.process",
    "process_hf_dataset": "xtuner.process",
    "build_origin_dataset": "xtuner.configs",
    "map_dataset": "xtuner.steps",
    "add_template_to_dataset": "xtuner.steps",
    "tokenize_dataset": "xtuner.steps",
    "pack_dataset": "xtuner.steps",
    "get_lengths": "xtuner.steps",
    "default_map_fn": "xtuner.maps",
    "alpaca_map_fn": "xtuner.maps",
    "alpaca_zh_map_fn": "xtuner.maps",
    "openorca_map_fn": "xtuner.maps",
    "stack_exchange_map_fn": "xtuner.maps",
    "code_alpaca_map_fn": "xtuner.maps",
    "tiny_codes_map_fn": "xtuner.maps",
    "sql_map_fn": "xtuner.maps",
    "arxiv_map_fn": "xtuner.maps",
    "colors_map_fn": "xtuner.maps",
    "medical_map_fn": "xtuner.maps",
    "law_reference_map_fn": "xtuner.maps",
    "crime_kg_assitant_map_fn": "xtuner.maps",
    "pretrain_map_fn": "xtuner.maps",
    "openai_map_fn": "xtuner.maps",
    "wizardlm_map_fn": "xtuner.maps",
    "llava_map_fn": "xtuner.maps",
    "llava_image_only_map_fn": "xtuner.maps",
    "oasst1_map_fn": "xtuner.maps",
    "msagent_react_map_fn": "xtuner.agents",
    "SYSTEM_TEMPLATE": "xtuner.maps",
    "PROMPT_TEMPLATE": "xtuner.templates",
    "template_map_fn": "xtuner.templates",
    "template_map_fn_factory": "xtuner.templates",
    "encode_fn": "xtuner.tokens",
    "Packer": "xtuner.tokens",
    "default_collate_fn": "xtuner.tokens",
    "IGNORE_INDEX": "xtuner.tokens",
    "IMAGE_TOKEN_INDEX": "xtuner.tokens",
    "DEFAULT_IMAGE_TOKEN": "xtuner.maps",
    "DEFAULT_PAD_TOKEN_INDEX": "xtuner.tokens",
    "HuggingFaceNmtModelTrainer": "machine.trainer",
    "ProgressStatus": "machine.trainer",
    "HuggingFaceNmtEngine": "machine.engine",
    "add_lang_code_to_tokenizer": "machine.codes",
    "get_scheduler": "locost.schedules",
    "get_cosine_schedule_with_warmup": "locost.schedules",
    "get_inverse_power_schedule_with_warmup": "locost.schedules",
    "get_longt5_scheduler": "locost.schedules",
    "get_constant_schedule": "locost.schedules",
    "get_constant_schedule_with_warmup": "locost.schedules",
    "get_optimizer": "locost.schedules",
    "get_special_lr_params": "locost.schedules",
    "DataCollator": "locost.collator",
    "decode_batch_labels": "locost.metrics",
    "eval_rouge": "locost.metrics",
    "compute_loss": "locost.metrics",
    "seed_everything": "locost.environment",
    "read_slurm_env": "locost.environment",
    "get_bert_pretrain_data_loader": "lddl.loader",
    "BertPretrainDataset": "lddl.datasets",
    "BertPretrainBinned": "lddl.datasets",
    "T5Sentinel": "nemo.tokens",
    "add_special_tokens_to_tokenizer": "nemo.tokens",
    "build_train_valid_test_datasets": "nemo.build",
    "validate_cfg": "nemo.config",
    "get_train_valid_test_num_samples": "nemo.config",
    "vocab_size_with_padding": "nemo.config",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> _Any:
    return _import_name(__name__, _MODULES, name)


def __dir__() -> list[str]:
    return list(__all__)
