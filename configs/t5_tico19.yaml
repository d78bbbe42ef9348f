# t5-small learns English-French health texts from the TICO-19 initiative (CC0).
# Get data/TM/all.en-fr.tmx from https://github.com/tico-19/tico-19.github.io, then split it:
# python examples/make_tico19.py all.en-fr.tmx
format: 1
model_name_or_path: google-t5/t5-small
train_file: tico19/train.jsonl
validation_file: tico19/dev.jsonl
test_file: tico19/test.jsonl
source_lang: en
target_lang: fr
source_prefix: "translate English to French: "
output_dir: runs/tico
learning_rate: 3e-4
num_train_epochs: 1
per_device_train_batch_size: 16
filters: [leaked, duplicate, copy, ratio]
