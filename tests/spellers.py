"""Tiny tokenizers of real classes, which know few characters, and tiny models for them that can learn."""

import io
import json
import string
from functools import cache
from pathlib import Path

import jobs
import sentencepiece
import templates
import torch
import transformers as hf
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

KNOWN = string.ascii_letters + string.digits + ".,!:"
TAGS = ["<who>", "<where>"]
PIECES = ["▁", "▁the", "▁cat", *KNOWN]


@cache
def spm():
    """With SentencePiece's usual table of replacements."""
    written = io.BytesIO()
    sentences = iter([" ".join(KNOWN)])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=written, model_type="char", character_coverage=1, minloglevel=2
    )
    model = ModelProto.FromString(written.getvalue())
    model.trainer_spec.model_type = model.trainer_spec.UNIGRAM
    return model


def _spm_files():
    Path("plain.spm").write_bytes(spm().SerializeToString())
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *KNOWN]
    Path("plain.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))


def _bytes(*first):
    return {token: number for number, token in enumerate([*first, *jobs.BYTES])}


def tokenizer(name):
    table = {"_spm_precompiled_charsmap": spm().normalizer_spec.precompiled_charsmap}
    fairseq = ["<s>", "<pad>", "</s>", "<unk>"]
    if name in ("t5", "flan"):
        pieces = ["<pad>", "</s>", "<unk>", *PIECES, "<extra_id_1>", "<extra_id_0>"]
        made = hf.T5Tokenizer([(piece, -3.0) for piece in pieces], extra_ids=2, **table)
    elif name == "mbart":
        made = hf.MBart50Tokenizer([(piece, -3.0) for piece in ("<unk>", "<s>", "</s>", *PIECES)], **table)
    elif name == "nllb":
        vocabulary = {token: number for number, token in enumerate([*fairseq, "▁", *KNOWN, "de"])}
        codes = ["eng_Latn", "deu_Latn", "zho_Hans", "zho_Hant", "nob_Latn", "nno_Latn"]
        made = hf.NllbTokenizer(vocabulary, [("d", "e")], extra_special_tokens=codes, **table)
    elif name == "bart":
        made = hf.BartTokenizer(_bytes(*fairseq), [])
    elif name == "marian":
        _spm_files()
        return hf.MarianTokenizer("plain.spm", "plain.spm", "plain.json")
    elif name == "m2m100":
        _spm_files()
        made = hf.M2M100Tokenizer("plain.json", "plain.spm")
        made.add_special_tokens({"extra_special_tokens": list(made.lang_token_to_id)})
        return made
    else:
        return _byte_level(name)
    made.add_special_tokens({"extra_special_tokens": TAGS}, replace_extra_special_tokens=False)
    return made


def _byte_level(name):
    """For a chat family, or as "endless" for an encoder-decoder: it appends no end token."""
    template, special, ordinary = templates.FAMILIES.get(name, (None, ["</s>", "<pad>"], []))
    core = Tokenizer(models.BPE(_bytes(), []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([*special, *TAGS])
    core.add_tokens(ordinary)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=special[0],
        pad_token=None if template else "<pad>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )


def _config(name, words, width):
    size = max(words.get_vocab().values()) + 1
    ids = {"vocab_size": size, "pad_token_id": words.pad_token_id, "eos_token_id": words.eos_token_id}
    if name in templates.FAMILIES:
        shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 1, "num_attention_heads": 4}
        return hf.LlamaConfig(**shape, **ids, bos_token_id=None, tie_word_embeddings=name in ("qwen3", "gemma"))
    if name in ("t5", "flan", "endless"):
        shape = {"d_model": width, "d_kv": width // 4, "d_ff": 2 * width, "num_heads": 4, "num_layers": 1}
        start = {"decoder_start_token_id": words.pad_token_id, "tie_word_embeddings": name != "flan"}
        return hf.T5Config(**shape, **ids, **start, dropout_rate=0.0)
    shape = {"layers": 1, "attention_heads": 4, "ffn_dim": 2 * width, "layerdrop": 0.0}
    sides = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()}
    ids |= {
        "scale_embedding": False,
        "bos_token_id": 0,
        "decoder_start_token_id": words.eos_token_id,
        "forced_eos_token_id": None,
    }
    family = {"nllb": "m2m_100", "m2m100": "m2m_100"}.get(name, name)
    return hf.AutoConfig.for_model(family, d_model=width, max_position_embeddings=256, dropout=0.0, **sides, **ids)


def _scale_weights(net, gain=2.0):
    """As if pretrained, so that an adapter can steer it, and a frozen head can be sure of a token."""
    width = net.config.hidden_size
    is_t5 = net.config.model_type == "t5"
    with torch.no_grad():
        for name, weight in net.named_parameters():
            if weight.ndim == 2 and "position" not in name and not (is_t5 and ".q." in name):
                weight.normal_(0, 1.0 if "relative" in name else weight.shape[1] ** -0.5)
            elif "position" in name and weight.requires_grad and net.config.model_type == "mbart":
                weight.normal_(0, width**-0.5)
        last = [module for module in net.get_decoder().modules() if "Norm" in type(module).__name__][-1]
        last.weight *= gain * (width**0.5 if getattr(net.config, "scale_decoder_outputs", False) else 1)


def save(name, folder="base", width=64, **generation):
    words = tokenizer(name)
    torch.manual_seed(0)
    auto = hf.AutoModelForCausalLM if name in templates.FAMILIES else hf.AutoModelForSeq2SeqLM
    net = auto.from_config(_config(name, words, width))
    if name == "flan":
        net.lm_head.weight = torch.nn.Parameter(net.lm_head.weight.detach().clone())
    _scale_weights(net)
    net.generation_config.update(**generation)
    net.save_pretrained(folder)
    words.save_pretrained(folder)


def save_whisper(folder="base", width=64):
    """It hears one second, and suppresses quotes, colons and brackets as the real ones do."""
    words = hf.WhisperTokenizer({**_bytes(), "<|endoftext|>": 256}, [])
    words.add_special_tokens({"additional_special_tokens": jobs.SPECIAL, "pad_token": "<|endoftext|>"})
    words.add_tokens([f"<|{step * 0.02:.2f}|>" for step in range(51)])
    start, english, french, translate, transcribe, no_times = words.convert_tokens_to_ids(jobs.SPECIAL)
    ids = dict.fromkeys(("pad_token_id", "eos_token_id", "bos_token_id"), 256) | {"decoder_start_token_id": start}
    shape = {"layers": 1, "attention_heads": 4, "ffn_dim": 2 * width}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in shape.items()}
    sizes |= {"d_model": width, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 96}
    torch.manual_seed(0)
    config = hf.WhisperConfig(vocab_size=len(words), init_std=0.2, begin_suppress_tokens=None, **sizes, **ids)
    net = hf.WhisperForConditionalGeneration(config)
    _scale_weights(net)
    net.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        no_timestamps_token_id=no_times,
        lang_to_id={"<|en|>": english, "<|fr|>": french},
        task_to_id={"transcribe": transcribe, "translate": translate},
        suppress_tokens=[*words.convert_tokens_to_ids(list('":[]{}<>#')), start, translate, transcribe],
        begin_suppress_tokens=[words.convert_tokens_to_ids("Ġ"), 256],
        max_length=96,
        **ids,
    )
    net.save_pretrained(folder)
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(8, chunk_length=1), words).save_pretrained(folder)
