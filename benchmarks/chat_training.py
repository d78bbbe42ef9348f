"""Stock and s2strain train a chat model on the same random batches, in turns. Each source is answered by its target."""

import argparse
from collections import defaultdict

import common
import tasks
import transformers as hf
from torch.utils.data import DataLoader

import s2strain


class Watch(hf.TrainerCallback):
    """Starts after the first step, which warms up and creates the optimizer's state."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.before = common.reset_peak()
            self.began = common.now()
        self.seconds = common.now() - self.began
        self.mebibytes = (common.peak() - self.before) / 2**20


def chat_rows(options, tokenizer):
    rows = []
    for pair in common.load_pairs(options):
        source = tokenizer.decode(tokenizer(options.prefix + pair["source"]).input_ids[: options.max_source])
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": source}], add_generation_prompt=True
        ).input_ids
        answer = tokenizer(pair["target"] + tokenizer.eos_token).input_ids[: options.max_target]
        ids = prompt + answer
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + answer})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    common.add_data_options(parser, rows=16)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", batch=8, beams=1, sample=False)
    options = parser.parse_args()
    common.describe_machine()
    task = tasks.Chat(options)
    rows = chat_rows(options, task.tokenizer)
    batches = [task.collator(rows[start : start + options.batch]) for start in range(0, len(rows), options.batch)]
    # The first step is not timed.
    loader = DataLoader([task.collator(rows[:1]), *batches], batch_size=None)

    print(f"\n| | seconds a step, stock | s2strain | speed | peak MiB, stock | s2strain |\n{'|---' * 6}|")
    for name in ("All weights", "LoRA"):
        model = task.model()
        watches = defaultdict(list)
        if name == "LoRA":
            import peft

            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        for library in [hf, s2strain] * options.rounds:
            trainer = common.make_trainer(library, model, task.tokenizer, rows, num_train_epochs=1, bf16=options.bf16)
            trainer.get_train_dataloader = lambda: loader
            watch = Watch()
            trainer.add_callback(watch)
            trainer.train()
            watches[library].append(watch)
        seconds = [[watch.seconds / len(batches) for watch in own] for own in watches.values()]
        cells = [*(common.spread(own, 1) for own in seconds), common.ratios(*seconds)]
        cells += [f"{max(watch.mebibytes for watch in own):.0f}" for own in watches.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
