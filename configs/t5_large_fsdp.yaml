# torchrun --nproc_per_node 4 -m s2strain train configs/t5_large_fsdp.yaml
# On cards without bf16, set it to false: T5 overflows in fp16.
format: 1
model_name_or_path: google-t5/t5-large
dataset_name: wmt/wmt16
dataset_config_name: ro-en
source_lang: en
target_lang: ro
source_prefix: "translate English to Romanian: "
max_source_length: 128
truncation: end
max_target_length: 128
output_dir: runs/t5-large-fsdp
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
per_device_eval_batch_size: 16
learning_rate: 1e-4
warmup_steps: 500
num_train_epochs: 1
bf16: true
eval_subset_size: 500
eval_steps: 1000
save_steps: 1000
save_total_limit: 2
fsdp: true
fsdp_config:
  version: 2
  auto_wrap_policy: TRANSFORMER_BASED_WRAP
  transformer_layer_cls_to_wrap: [T5Block]
  state_dict_type: FULL_STATE_DICT
