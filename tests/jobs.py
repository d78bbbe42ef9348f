"""Projects for chat and speech in the current folder, with tiny models whose tokenizers spell every byte."""

import csv
import io
from pathlib import Path

import numpy as np
import project
import torch
import toys
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CHATML = (
    "{% for m in messages %}<|s|>{{ m.role }}\n{{ m.content }}<|e|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|s|>assistant\n{% endif %}"
)
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
COMMON = """
cache_dir: cache
output_dir: out
learning_rate: 1e-3
max_steps: 4
eval_steps: 2
save_steps: 2
logging_steps: 1
metric_digits: 9
per_device_train_batch_size: 3
metric_for_best_model: loss
use_cpu: true
"""


def chat_tokenizer(template=CHATML):
    """It has no pad token, its end token is not the template's, and it joins a space to the "a" after it."""
    vocabulary = {token: number for number, token in enumerate([*BYTES, "Ġa"])}
    core = Tokenizer(models.BPE(vocabulary, [("Ġ", "a")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<|x|>", "<|s|>", "<|e|>"])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<|x|>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def turns(*texts, system=None):
    own = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *own] if system else own


CHATS = [turns(f"q{n}" + "?" * n, f"a{n}") for n in range(5)]
CHATS += [turns("hi", "an a", "why" * n, "so", system="be") for n in range(1, 4)]


def create_chat(family="llama", template=CHATML):
    tokenizer = chat_tokenizer(template)
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": None, "bos_token_id": None}
    sizes = {"vocab_size": len(tokenizer), "initializer_range": 0.3, **ids}
    if family == "gpt2":
        config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=96, **sizes)
    else:
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.LlamaConfig(attention_dropout=0.1, **shape, **sizes)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained("talker")
    tokenizer.save_pretrained("talker")
    project.write_rows("chats.jsonl", ({"messages": chat, "source": "some forum"} for chat in CHATS))
    files = "".join(f"{split}_file: chats.jsonl\n" for split in ("train", "validation", "test"))
    Path("chat.yaml").write_text(f"model_name_or_path: talker\nmax_target_length: 8\n{files}{COMMON}")


def plain_answers(folder, prompts, net=None):
    net = net or hf.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, answers = hf.AutoTokenizer.from_pretrained(folder), []
    for prompt in prompts:
        inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
        ids = net.generate(**inputs)[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(ids, skip_special_tokens=True).strip())
    return answers


SPECIAL = ["<|startoftranscript|>", "<|en|>", "<|fr|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
# The file, its rate and channels, the transcript and the language.
CLIPS = [
    (f"clips/{n}.{('wav', 'flac', 'mp3')[n % 3]}", (16000, 44100, 22050)[n % 3], 1 + n % 2, f"a{n} b" + "c" * n, code)
    for n, code in enumerate(["en", "French", "fr", "en-GB", "en", "fr"])
]


def sound(number, rate=16000, seconds=0.6):
    time = np.arange(int(rate * seconds)) / rate
    return (0.4 * np.sin(2 * np.pi * (300 + 400 * number) * time * (1 + time))).astype(np.float32)


def write_clip(path, samples, rate=16000):
    import soundfile

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)


class _Pipe(io.RawIOBase):
    """A writer cannot go back to fill in its header."""

    def __init__(self, file):
        self.write = file.write

    def writable(self):
        return True


def encode(path, samples, rate, container, codec, piped=False, **options):
    """As FFmpeg's users do: phones, browsers and scripts."""
    import av

    with open(path, "wb") as file, av.open(_Pipe(file) if piped else file, "w", container, options=options) as writer:
        stream = writer.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = rate
        frame.pts = 0
        writer.mux([*stream.encode(frame), *stream.encode(None)])


def create_speech():
    """The model hears one second."""
    tokenizer = hf.WhisperTokenizer({token: number for number, token in enumerate([*BYTES, "<|endoftext|>"])}, [])
    tokenizer.add_special_tokens({"additional_special_tokens": SPECIAL, "pad_token": "<|endoftext|>"})
    start, english, french, translate, transcribe, no_times = tokenizer.convert_tokens_to_ids(SPECIAL)
    special = {f"{name}_token_id": tokenizer.eos_token_id for name in ("pad", "eos", "bos")}
    special["decoder_start_token_id"] = start
    shape = (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in shape}
    sizes |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 20}
    config = hf.WhisperConfig(vocab_size=len(tokenizer), init_std=0.5, dropout=0.1, **sizes, **special)
    config.begin_suppress_tokens = None
    torch.manual_seed(0)
    net = hf.WhisperForConditionalGeneration(config)
    net.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        no_timestamps_token_id=no_times,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"transcribe": transcribe, "translate": translate},
        # So that outputs are text that can be compared.
        suppress_tokens=[number for number, token in enumerate(BYTES) if not (token.isascii() and token.isalnum())],
        **special,
    )
    net.save_pretrained("listener")
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(8, chunk_length=1), tokenizer).save_pretrained("listener")
    Path("listener/normalizer.json").write_text('{"colour": "color"}')
    for number, (name, rate, channels, *_) in enumerate(CLIPS):
        write_clip(f"data/{name}", np.stack([sound(number, rate)] * channels, 1), rate)
    write_table("data/clips.csv", [(name, text, language) for name, _, _, text, language in CLIPS])
    files = "".join(f"{split}_file: data/clips.csv\n" for split in ("train", "validation", "test"))
    Path("speech.yaml").write_text(f"model_name_or_path: listener\n{files}{COMMON}")


def write_table(path, rows, header=("path", "sentence", "language")):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([header, *rows])


def plain_features(processor, path):
    import soundfile
    import soxr

    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return processor(soxr.resample(samples.mean(1), rate, 16000), sampling_rate=16000, return_tensors="pt")


def plain_transcripts(folder, net=None, **options):
    net = net or hf.WhisperForConditionalGeneration.from_pretrained(folder)
    processor, texts = hf.AutoProcessor.from_pretrained(folder), []
    for name, *_, language in CLIPS:
        ids = net.generate(**plain_features(processor, f"data/{name}"), **{"language": language[:2].lower(), **options})
        texts.append(processor.decode(ids[0], skip_special_tokens=True).strip())
    return texts


SETS = """
model_name_or_path: model
max_target_length: 8
train_sets:
  big: {file: big.jsonl, source_prefix: "w30 "}
  small: {file: small.jsonl, source_prefix: "w31 "}
validation_sets:
  big: dev.jsonl
  small: {file: small.jsonl, max_samples: 3}
dataset_weights: {big: 1, small: 1}
"""


def create_mixture():
    project.create()
    project.write_rows("big.jsonl", project.pairs(project.TRAIN[:20]))
    project.write_rows("small.jsonl", project.pairs(project.TRAIN[20:]))
    Path("mixture.yaml").write_text(SETS + COMMON)


def multilingual(cls=hf.MBart50Tokenizer):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *(f"▁{word}" for word in toys.WORDS[4:])]
    tokenizer = cls(vocab=[(piece, -1.0) for piece in pieces], src_lang="en_XX")
    ids = {"pad_token_id": 1, "eos_token_id": 2, "bos_token_id": 0, "decoder_start_token_id": 2}
    return toys.model("mbart", layers=1, vocab_size=len(tokenizer), **ids), tokenizer


def with_prefix(rows, word):
    return [{**row, "input_ids": [toys.WORDS.index(word), *row["input_ids"]]} for row in rows]


def snippet_of(folder):
    return Path(folder, "README.md").read_text().split("```python\n")[1].split("```")[0]
