"""Tiny models and data, and answers worked out without s2strain."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import s2strain

PAD, EOS, UNK, BOS = 0, 1, 2, 3
WORDS = ["<pad>", "</s>", "<unk>", "<s>", *(f"w{number}" for number in range(4, 40))]
FAMILIES = ["t5", "flan", "mt5", "bart", "mbart", "marian", "pegasus", "m2m100"]
LLAMAS = ["llama", "mistral", "qwen2", "qwen3", "smollm3"]
ROOT = Path(__file__).parent.parent


def tokenizer():
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", EOS)])
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>", "bos_token": "<s>"}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, model_input_names=["input_ids", "attention_mask"], **special
    )


def model(family="t5", seed=0, dropout=0.0, layers=2, cls=None, **changes):
    """Weights are large enough that outputs depend on the source and end at different lengths."""
    common = {"vocab_size": len(WORDS), "pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    if family in ("t5", "flan", "mt5"):
        sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_heads": 2, "num_layers": layers, "dropout_rate": dropout}
        gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if family == "flan" else {}
        options = {**common, **sizes, **gated, "decoder_start_token_id": PAD, **changes}
        config = (hf.MT5Config if family == "mt5" else hf.T5Config)(**options)
    elif family in LLAMAS:
        sizes = {"hidden_size": 16, "head_dim": 4, "intermediate_size": 32, "num_hidden_layers": layers}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_dropout": dropout}
        config = hf.AutoConfig.for_model(family, **{**common, **sizes, "no_rope_layer_interval": 2, **changes})
    elif family == "gpt2":
        drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
        config = hf.GPT2Config(n_embd=16, n_layer=layers, n_head=2, n_positions=128, **common, **drops)
    else:
        sizes = {"d_model": 16, "max_position_embeddings": 128, "dropout": dropout, "attention_dropout": 0.0}
        for side in ("encoder", "decoder"):
            sizes |= {
                f"{side}_layers": layers,
                f"{side}_attention_heads": 2,
                f"{side}_ffn_dim": 32,
                f"{side}_layerdrop": 0.0,
            }
        options = {"decoder_start_token_id": EOS, "scale_embedding": family != "bart", "forced_eos_token_id": None}
        config = hf.AutoConfig.for_model(
            family.replace("m2m100", "m2m_100"), **{**common, **sizes, **options, **changes}
        )
    torch.manual_seed(seed)
    auto = hf.AutoModelForCausalLM if family in ("gpt2", *LLAMAS) else hf.AutoModelForSeq2SeqLM
    built = cls(config) if cls else auto.from_config(config)
    embedding = 0.6 if family in ("t5", "flan", "mt5") else 0.3
    with torch.no_grad():
        for name, weight in built.named_parameters():
            if weight.requires_grad and "norm" not in name and ".ln_" not in name:
                weight.normal_(0, 0.05 if weight.ndim == 1 else embedding if len(weight) == len(WORDS) else 0.6)
        if hasattr(built, "final_logits_bias"):
            built.final_logits_bias.normal_(0, 0.3)
        built.get_output_embeddings().weight[EOS] *= 1.5
    return built.eval()


def rows(count, seed=0, longest=12):
    rng = np.random.default_rng(seed)
    made = []
    for _ in range(count):
        source, target = ([*rng.integers(4, len(WORDS), rng.integers(1, longest)).tolist(), EOS] for _ in range(2))
        made.append({"input_ids": source, "attention_mask": [1] * len(source), "labels": target})
    return made


def chats(count, seed=0, longest=12):
    """Rows for a decoder-only model: a prompt without labels, then an answer."""
    pairs = ((row["input_ids"][:-1], row["labels"]) for row in rows(count, seed, longest))
    return [{"input_ids": a + b, "attention_mask": [1] * len(a + b), "labels": [-100] * len(a) + b} for a, b in pairs]


def prompt_of(chat):
    return chat["input_ids"][: chat["labels"].count(-100)]


def text(ids):
    return " ".join(WORDS[token] for token in ids if token > BOS)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def collate(batch):
    return dict(hf.DataCollatorForSeq2Seq(tokenizer())(batch))


def trainer(net=None, train=None, evaluation=None, cls=s2strain.Seq2SeqTrainer, stock=False, **options):
    """Options that the trainer takes go to it, and the rest to its arguments."""
    names = (
        "teacher data_collator compute_metrics compute_loss_func callbacks model_init generation_kwargs train_lengths "
        "preprocess_logits_for_metrics processing_class"
    )
    own = {"processing_class": tokenizer(), "data_collator": hf.DataCollatorForSeq2Seq(tokenizer())}
    own |= {name: options.pop(name) for name in names.split() if name in options}
    defaults = {"output_dir": "out", "use_cpu": True, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    args = (hf if stock else s2strain).Seq2SeqTrainingArguments(**{**defaults, **options})
    net = model() if net is None and "model_init" not in own else net
    return (hf.Seq2SeqTrainer if stock else cls)(net, args, train_dataset=train, eval_dataset=evaluation, **own)


def token_mean_loss(net, data, smoothing=0.0):
    """Row by row, so that there is no padding and no batch."""
    total = 0
    for row in data:
        labels = torch.tensor([row["labels"]])
        logits = net(input_ids=torch.tensor([row["input_ids"]]), labels=labels).logits[0]
        total = total + torch.nn.functional.cross_entropy(logits, labels[0], reduction="sum", label_smoothing=smoothing)
    return total / sum(len(row["labels"]) for row in data)


def distillation_terms(net, teacher, data, temperature=2.0, smoothing=0.0):
    """Cross-entropy and T^2 x KL for each token, row by row."""
    entropy = divergence = count = 0
    for row in data:
        inputs = {name: torch.tensor([row[name]]) for name in row if name != "attention_mask"}
        ours, theirs, labels = net(**inputs).logits[0], teacher(**inputs).logits[0].detach(), inputs["labels"][0]
        if not net.config.is_encoder_decoder:
            ours, theirs, labels = ours[:-1], theirs[:-1], labels[1:]
        real = labels != -100
        student, taught = (torch.distributions.Categorical(logits=each[real] / temperature) for each in (ours, theirs))
        divergence = divergence + temperature**2 * torch.distributions.kl_divergence(taught, student).sum()
        entropy = entropy + torch.nn.functional.cross_entropy(ours, labels, reduction="sum", label_smoothing=smoothing)
        count += real.sum()
    return entropy / count, divergence / count


def gradient_norm(net, loss):
    gradients = torch.autograd.grad(loss, [p for p in net.parameters() if p.requires_grad], allow_unused=True)
    return torch.cat([g.flatten() for g in gradients if g is not None]).norm().item()


def trimmed(sequences, ends=(EOS,), skip=1):
    """Each sequence up to its first EOS, without padding after it."""
    result = []
    for ids in np.asarray(sequences).tolist():
        stop = next((place + 1 for place in range(skip, len(ids)) if ids[place] in ends), len(ids))
        ids = ids[:stop]
        while ids and ids[-1] == PAD:
            ids.pop()
        result.append(ids)
    return result


def generated(net, data, **options):
    """``model.generate`` on one row at a time."""
    ends = np.ravel(options.get("eos_token_id", EOS)).tolist()
    outputs = (net.generate(input_ids=torch.tensor([row["input_ids"]]), **options) for row in data)
    return [ids for output in outputs for ids in trimmed(output, ends)]


def real_tokens(data):
    return sum(len(row["input_ids"]) + len(row["labels"]) for row in data)


def logged(run, key):
    return [line[key] for line in run.state.log_history if key in line]


def same_weights(first, second):
    return all(
        torch.equal(a, b) for a, b in zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    )


def environment(**changes):
    path = os.pathsep.join([str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **changes}


def python(*arguments, ranks=1, check=True, cwd=None, **variables):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    command = [sys.executable, *(launcher if ranks > 1 else []), *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=1200, cwd=cwd)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done


class PlainMean(s2strain.Seq2SeqTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def summed(outputs, labels, num_items_in_batch):
    total = torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total / num_items_in_batch


def lora(net, **options):
    import peft

    torch.manual_seed(1)
    targets = ["q", "v", "wo"] if "t5" in net.config.model_type else ["q_proj", "v_proj", "fc2", "up_proj"]
    task = "SEQ_2_SEQ_LM" if net.config.is_encoder_decoder else "CAUSAL_LM"
    config = {"task_type": task, "r": 2, "target_modules": targets, "init_lora_weights": False, **options}
    return peft.get_peft_model(net, peft.LoraConfig(**config))


class OnTheFly(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows, self.read = rows, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        self.read.append(row)
        return self.rows[row]


def lengths_of(rows):
    return [(len(row["input_ids"]), len(row["labels"])) for row in rows]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Copier(hf.T5ForConditionalGeneration):
    """Its output is its input, so that a right score is known to be perfect."""

    def generate(self, input_ids, **options):
        return torch.nn.functional.pad(input_ids, (1, 0))


def save_job(net, data, folder=Path(), name="model"):
    """A model's folder, and pairs.jsonl beside it."""
    net.save_pretrained(folder / name)
    tokenizer().save_pretrained(folder / name)
    pairs = ({"source": text(row["input_ids"]), "target": text(row["labels"])} for row in data)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


def features_collator(name):
    def collate(rows):
        labels = [torch.tensor(row["labels"]) for row in rows]
        return {
            name: torch.stack([row[name] for row in rows]),
            "labels": torch.nn.utils.rnn.pad_sequence(labels, True, -100),
        }

    return collate


def whisper(seed=0, **changes):
    special = {"pad_token_id": 1, "eos_token_id": 1, "bos_token_id": 1, "decoder_start_token_id": 3}
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = hf.WhisperConfig(
        vocab_size=40,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=10,
        max_target_positions=24,
        init_std=0.5,
        **{**sizes, **special, **changes},
    )
    torch.manual_seed(seed)
    net = hf.WhisperForConditionalGeneration(config).eval()
    tables = {"lang_to_id": {"<|en|>": 35, "<|fr|>": 36}, "task_to_id": {"transcribe": 37, "translate": 38}}
    net.generation_config = hf.GenerationConfig(
        is_multilingual=True, no_timestamps_token_id=39, max_length=12, **tables, **special
    )
    return net
