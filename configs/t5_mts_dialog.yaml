# t5-small learns to sum up a doctor's visit, from MTS-Dialog by Ben Abacha, Yim, Fan and Lin (EACL 2023, CC BY 4.0).
# git clone https://github.com/abachaa/MTS-Dialog
format: 1
model_name_or_path: google-t5/t5-small
train_file: MTS-Dialog/Main-Dataset/MTS-Dialog-TrainingSet.csv
validation_file: MTS-Dialog/Main-Dataset/MTS-Dialog-ValidationSet.csv
test_file: MTS-Dialog/Main-Dataset/MTS-Dialog-TestSet-1-MEDIQA-Chat-2023.csv
source_column: dialogue
target_column: section_text
source_prefix: "summarize: "
max_source_length: 512
metrics: [rouge]
filters: [leaked]
output_dir: runs/notes
learning_rate: 1e-3
num_train_epochs: 1
per_device_train_batch_size: 8
generation_config: {max_new_tokens: 256, no_repeat_ngram_size: 3}
