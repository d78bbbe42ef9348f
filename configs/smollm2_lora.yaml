# SmolLM2 learns, through LoRA, to say a made-up travel booking as a sentence. A few minutes on 2 CPU cores.
format: 1
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
demo_data: true
max_train_samples: 320
source_prefix: "Say this booking as one sentence. "
max_target_length: 32
output_dir: runs/smollm2
lora_r: 8
per_device_train_batch_size: 8
per_device_eval_batch_size: 32
learning_rate: 1e-3
num_train_epochs: 1
logging_steps: 10
eval_on_start: true
save_total_limit: 1
