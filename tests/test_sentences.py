import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqlab.text.sentences import split_sentences


@pytest.mark.parametrize(
    ("separator", "sentences"),
    [
        (" ", ["Cats sleep.", "Dogs run!", "Do birds fly?"]),
        (" ", ["cats sleep .", "dogs run ."]),
        (" ", ["Dr. J. Smith et al. use e.g. 3.5 kg, see Fig. 2.", "It works."]),
        (" ", ["She left in 2020.", "He didn't.", "Nor did we."]),
        (" ", ['"Stop!" he said.', '"No."', "(She ran.)", "Well... maybe."]),
        (" ", ["1. Everyone is free.", "2. See example.org/a?b=c for more."]),
        (" ", ["« Tu viens ? »", "Oui."]),
        (" ", ["Er sagte: „Komm.“", "Sie kam."]),
        (" ", ["Он спит.", "А. С. Пушкин пишет."]),
        (" ", ["बिल्ली सोती है।", "कुत्ता दौड़ता है॥"]),
        (" ", ["هل تنام؟", "یہ بلی ہے۔", "نعم."]),
        (" ", ["Կատուն քնած է։", "Շունը վազում է։"]),
        (" ", ["ድመት ትተኛለች።", "ውሻ ይሮጣል።"]),
        (" ", ["ကြောင်၊ ခွေး အိပ်သည်။", "ငှက် ပျံသည်။"]),
        (" ", ["ཞི་མི་ཉལ། །", "ཁྱི་རྒྱུག།"]),
        (" ", ["ឆ្មាដេក។", "ឆ្កែរត់។"]),
        ("", ["猫在睡觉。", "“狗呢？”", "它在跑!", "好。"]),
        ("", ["「猫だ。」", "犬です。"]),
        ("\r\n\n", ["A heading", "and a line"]),
        ("", []),
    ],
)
def test_sentences(separator, sentences):
    assert split_sentences(separator.join(sentences)) == sentences


@given(st.text(" \n.!?…。।\"'»)aB1猫") | st.text())
def test_only_white_space_is_lost(text):
    sentences = split_sentences(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence and sentence == sentence.strip() for sentence in sentences)
