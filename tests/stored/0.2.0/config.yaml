model_name_or_path: model
train_file: train.jsonl
validation_file: dev.jsonl
test_file: dev.jsonl
source_prefix: "w30 "
cache_dir: cache
max_target_length: 8
num_beams: 2
learning_rate: 3e-2
optim: sgd
max_steps: 6
eval_steps: 2
save_steps: 3
logging_steps: 2
metric_for_best_model: loss
use_cpu: true
