"""Fine-tune on a JSON Lines file of {"source": ..., "target": ...}, and score by BLEU before and after.

    python examples/translate.py --data pairs.jsonl --prefix "translate English to French: " --output_dir runs/fr
    torchrun --nproc_per_node 2 examples/translate.py ...

Any training argument works as a flag.
"""

from dataclasses import dataclass

from datasets import load_dataset
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq, HfArgumentParser

from s2strain import Seq2SeqTrainer, Seq2SeqTrainingArguments, TextMetrics, get_logger


@dataclass
class Task:
    data: str
    model: str = "google-t5/t5-small"
    prefix: str = ""
    held_out: int = 200


def main(trainer_class=Seq2SeqTrainer):
    parser = HfArgumentParser((Task, Seq2SeqTrainingArguments))
    parser.set_defaults(sortish_sampler=True, predict_with_generate=True, generation_max_length=128)
    task, args = parser.parse_args_into_dataclasses()
    tokenizer = AutoTokenizer.from_pretrained(task.model)

    def tokenise(rows):
        sources = [task.prefix + source for source in rows["source"]]
        return tokenizer(sources, text_target=rows["target"], truncation=True, max_length=128)

    # The "target" column stays, so BLEU is computed against the raw text.
    with args.main_process_first():
        data = load_dataset("json", data_files=task.data, split="train").map(tokenise, batched=True)
        data = data.train_test_split(task.held_out, seed=0)

    trainer = trainer_class(
        model=AutoModelForSeq2SeqLM.from_pretrained(task.model),
        args=args,
        data_collator=DataCollatorForSeq2Seq(tokenizer),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=tokenizer,
        compute_metrics=TextMetrics("bleu", "chrf"),
    )
    before = trainer.evaluate()["eval_bleu"]
    trainer.train()
    after = trainer.evaluate()["eval_bleu"]
    trainer.save_model()
    get_logger().info(f"BLEU went from {before:.2f} to {after:.2f} in {trainer.state.tokens_seen:,} tokens.")
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
