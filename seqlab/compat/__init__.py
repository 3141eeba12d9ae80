"""Other tools' names and conventions, so that a script moves over by changing its imports.

Each name is imported on first use. docs/moving-over.md says what becomes of every option.
"""

from typing import Any as _Any

from seqlab import _import_name

_MODULES = {
    "process": "xtuner",
    "process_hf_dataset": "xtuner",
    "default_map_fn": "xtuner_maps",
    "alpaca_map_fn": "xtuner_maps",
    "alpaca_zh_map_fn": "xtuner_maps",
    "openorca_map_fn": "xtuner_maps",
    "stack_exchange_map_fn": "xtuner_maps",
    "code_alpaca_map_fn": "xtuner_maps",
    "tiny_codes_map_fn": "xtuner_maps",
    "sql_map_fn": "xtuner_maps",
    "arxiv_map_fn": "xtuner_maps",
    "colors_map_fn": "xtuner_maps",
    "medical_map_fn": "xtuner_maps",
    "law_reference_map_fn": "xtuner_maps",
    "crime_kg_assitant_map_fn": "xtuner_maps",
    "pretrain_map_fn": "xtuner_maps",
    "openai_map_fn": "xtuner_maps",
    "wizardlm_map_fn": "xtuner_maps",
    "llava_map_fn": "xtuner_maps",
    "llava_image_only_map_fn": "xtuner_maps",
    "oasst1_map_fn": "xtuner_maps",
    "msagent_react_map_fn": "xtuner_agents",
    "SYSTEM_TEMPLATE": "xtuner_maps",
    "PROMPT_TEMPLATE": "xtuner_templates",
    "template_map_fn": "xtuner_templates",
    "template_map_fn_factory": "xtuner_templates",
    "encode_fn": "xtuner_tokens",
    "Packer": "xtuner_tokens",
    "default_collate_fn": "xtuner_tokens",
    "IGNORE_INDEX": "xtuner_tokens",
    "IMAGE_TOKEN_INDEX": "xtuner_tokens",
    "DEFAULT_IMAGE_TOKEN": "xtuner_maps",
    "DEFAULT_PAD_TOKEN_INDEX": "xtuner_tokens",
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
    "add_special_tokens_to_tokenizer": "nemo_tokens",
    "build_train_valid_test_datasets": "nemo",
    "validate_cfg": "nemo_config",
    "get_train_valid_test_num_samples": "nemo_config",
    "vocab_size_with_padding": "nemo_config",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> _Any:
    return _import_name(__name__, _MODULES, name)


def __dir__() -> list[str]:
    return list(__all__)
