# Fine-tunes a model for a language that it does not know. Give a value for each ???, as in:
#   seqlab run new-language train=pairs.tsv valid=dev.tsv src_lang=en tgt_lang=yo
version: 1
job: translation
model: google-t5/t5-small
data:
  train: ???
  valid: ???
task:
  src_lang: ???
  tgt_lang: ???
  subwords: auto
  trim: true
