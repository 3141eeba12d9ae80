from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from tiny_tasks import translation

import seqlab as sl


def test_the_card_has_data_settings_tokens_and_scores_and_users_text_stays_text(tiny_folder, tmp_path):
    pairs, prefix = [("Thank you", "ɓa aɓa"), ("Empty", "")], "``` <img src=x> "
    options = {"valid": pairs[:1], "prefix": prefix, "generation": {"max_new_tokens": 2}}
    task = translation(tiny_folder("t5"), pairs=pairs, **options)
    card = ModelCard.load(sl.train(task, tmp_path, steps=2, lr=0.003).model_dir / "README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["seqlab"]}
    for fact in ("kept 1 of 2 rows", "empty target", "lr: 0.003", "chrf: ", "tgt_lang: de", "ɓ", prefix):
        assert fact in card.text
    assert str(tiny_folder("t5")) not in card.text
    assert "<img" not in MarkdownIt().render(card.text)
