"""Other tools' names and conventions, so that a script moves over by changing its imports.

Each name is imported on first use. docs/moving-over.md says what becomes of every option.
"""

from typing import Any as _Any

from seqlab import _import_name

_MODULES = {
    "process": "xtuner",
    "process_hf_dataset": "xtuner",
    **dict.fromkeys(
        (
            f"{name}_map_fn"
            for name in (
                "default alpaca alpaca_zh openorca stack_exchange code_alpaca tiny_codes sql arxiv colors "
                "medical law_reference crime_kg_assitant pretrain openai wizardlm llava llava_image_only oasst1"
            ).split()
        ),
        "xtuner_maps",
    ),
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
    "DEFAULT_IMAGE_TOKEN": "xtuner_tokens",
    "DEFAULT_PAD_TOKEN_INDEX": "xtuner_tokens",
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
