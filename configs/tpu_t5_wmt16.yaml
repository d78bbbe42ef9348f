# One process drives all chips of a TPU host. For one process on each chip: --xla_spmd false --xla_launch
format: 1
model_name_or_path: google-t5/t5-base
dataset_name: wmt/wmt16
dataset_config_name: ro-en
source_lang: en
target_lang: ro
source_prefix: "translate English to Romanian: "
max_source_length: 128
truncation: end
max_target_length: 128
output_dir: runs/tpu-t5-wmt16
xla_spmd: true
xla_buckets: 4
bf16: true
per_device_train_batch_size: 32
per_device_eval_batch_size: 32
learning_rate: 3e-4
warmup_steps: 500
num_train_epochs: 1
logging_steps: 100
eval_steps: 1000
save_steps: 1000
save_total_limit: 2
