# SmolLM2 learns, through LoRA, to write a section of a doctor's note, from half of MTS-Dialog by Ben Abacha, Yim, Fan
# and Lin (EACL 2023, CC BY 4.0).
# git clone https://github.com/abachaa/MTS-Dialog
format: 1
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
train_file: MTS-Dialog/Main-Dataset/MTS-Dialog-TrainingSet.csv
validation_file: MTS-Dialog/Main-Dataset/MTS-Dialog-ValidationSet.csv
test_file: MTS-Dialog/Main-Dataset/MTS-Dialog-TestSet-1-MEDIQA-Chat-2023.csv
source_template: "{dialogue}\n\nWrite the {section_header} section of the doctor's note."
target_column: section_text
max_train_samples: 600
max_source_length: 512
generation_max_length: 256
output_dir: runs/scribe
lora_r: 16
learning_rate: 1e-3
num_train_epochs: 1
per_device_train_batch_size: 8
