"""Each public name of a replaced module is offered, or the manual lists it as left out."""

import re
from pathlib import Path

import pytest

from seqlab import compat

MAP_FUNCTIONS = """alpaca alpaca_zh oasst1 arxiv medical openorca code_alpaca tiny_codes colors law_reference
    crime_kg_assitant sql openai wizardlm stack_exchange msagent_react pretrain default
    llava_image_only llava"""
UPSTREAM = {
    "machine.translation.huggingface": """add_lang_code_to_tokenizer HuggingFaceNmtEngine HuggingFaceNmtModel
        HuggingFaceNmtModelTrainer SilTranslationPipeline AutoGradientAccumulationStepsSeq2SeqTrainer
        prepare_decoder_input_ids_from_labels is_t5_model torch_gather_nd""",
    "LOCOST's utilities": """read_slurm_env seed_everything decode_batch_labels compute_loss eval_rouge
        get_scheduler get_inverse_power_schedule_with_warmup get_optimizer get_longt5_scheduler
        get_constant_schedule get_constant_schedule_with_warmup get_cosine_schedule_with_warmup
        get_special_lr_params DataCollator""",
    "xtuner.dataset.huggingface": """get_lengths build_origin_dataset map_dataset add_template_to_dataset
        tokenize_dataset pack_dataset process process_hf_dataset""",
    "xtuner.dataset.utils": """get_bos_eos_token_ids encode_fn Packer expand2square load_image
        decode_base64_to_image""",
    "xtuner.dataset.map_fns": " ".join(f"{name}_map_fn" for name in MAP_FUNCTIONS.split())
    + " DATASET_FORMAT_MAPPING",
    "xtuner.dataset.collate_fns": "default_collate_fn mmlu_collate_fn",
    "lddl.torch.bert": "BertPretrainDataset BertPretrainBinned get_bert_pretrain_data_loader",
    "megatron_t5_model": "T5Sentinel MegatronT5Model",
}


@pytest.mark.parametrize("module", UPSTREAM)
def test_every_name_is_offered_or_left_out_with_a_reason(module):
    manual = (Path(__file__).parents[1] / "docs/moving-over.md").read_text("utf-8")
    rows = re.findall(
        r"(?m)^\| (.+) \| (.{20,}) \|$", manual.split("## What is left out")[1].split("\n## ")[0]
    )
    left_out = {name for names, _ in rows for name in re.findall(r"`(\w+)`", names)}
    for name in UPSTREAM[module].split():
        assert hasattr(compat, name) != (name in left_out), name


def test_nemos_sentinels():
    assert {each.name: each.value for each in compat.T5Sentinel} == {
        "FIRST": "<extra_id_0>",
        "END": "<extra_id_1>",
    }
