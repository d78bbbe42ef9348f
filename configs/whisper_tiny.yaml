# whisper-tiny learns to hear a synthetic voice. A few minutes on 2 CPU cores.
# First make the clips: python examples/make_speech.py
format: 1
model_name_or_path: openai/whisper-tiny
train_file: runs/spoken/train.csv
validation_file: runs/spoken/validation.csv
language: en
whisper_normalizer: true
max_target_length: 32
output_dir: runs/whisper-tiny
freeze_encoder: true
per_device_train_batch_size: 4
learning_rate: 1e-4
warmup_steps: 4
num_train_epochs: 1
logging_steps: 10
eval_on_start: true
save_total_limit: 1
