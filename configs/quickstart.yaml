# t5-small learns to say a made-up travel booking as a sentence. A few minutes on 2 CPU cores.
format: 1
model_name_or_path: google-t5/t5-small
demo_data: true
source_prefix: "describe: "
max_target_length: 32
metrics: [bleu, chrf]
output_dir: runs/quickstart
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
learning_rate: 5e-4
num_train_epochs: 1
logging_steps: 10
eval_steps: 20
eval_on_start: true
save_steps: 20
save_total_limit: 1
