"""A tiny random model of any architecture, and what s2strain does with it. Run it to write models.md's table."""

import logging
import re
from functools import cache
from unittest.mock import patch

import torch
import toys
import transformers as hf
from transformers.models.auto import modeling_auto as auto

from s2strain.generation.eligibility import check_search
from s2strain.models import NotApplicable

PAGE = toys.ROOT / "docs/reference/models.md"
CAUSAL = ("llama", "qwen2", "qwen3", "mistral", "gpt2", "gemma2", "gemma3_text", "phi3", "gpt_neox", "opt")
CAUSAL += ("smollm3", "mixtral", "qwen3_moe", "olmo2", "granite", "falcon", "bloom", "mamba")
LISTS = {
    "text": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "speech": auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "causal": {name: auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name] for name in CAUSAL},
}
# Two lists name some classes.
CLASSES = {cls: (kind, name) for kind, classes in LISTS.items() for name, cls in classes.items()}
VOCABULARY = len(toys.WORDS)
SIZES = {
    1: "speech_encoder_layers word_timestamp_layer word_boundary_layer",
    2: """encoder_layers num_encoder_layers encoder_num_hidden_layers num_blocks num_filters
        num_hidden_layers num_layers n_layer decoder_layers num_decoder_layers decoder_num_hidden_layers
        num_key_value_heads num_kv_heads encoder_num_key_value_heads decoder_num_key_value_heads
        num_local_experts num_experts num_experts_per_tok num_global_tokens n_groups n_routed_experts""",
    4: """num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads encoder_num_attention_heads
        decoder_num_attention_heads speech_encoder_attention_heads block_size local_radius attention_window""",
    8: "mamba_num_heads mamba_head_dim ssm_state_size chunk_size head_dim d_kv dim_head query_pre_attn_scalar",
    32: """hidden_size d_model n_embd hidden_dim word_embed_proj_dim encoder_hidden_size intermediate_size d_ff ffn_dim
        encoder_ffn_dim decoder_ffn_dim moe_intermediate_size speech_encoder_intermediate_size conv_channels
        output_dim projector_hidden_size downsample_hidden_size linear_dim prompt_mid_dim cross_attention_hidden_size
        audio_hidden_size codebook_dim codebook_size upsample_groups vector_quantization_hidden_dimension""",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size",
}
TOKENS = {"pad_token_id": toys.PAD, "eos_token_id": toys.EOS, "bos_token_id": toys.BOS}
TOKENS |= {"decoder_start_token_id": toys.BOS, "forced_eos_token_id": None}
COMPOSED = {"encoder-decoder": ("bert", "bert"), "speech-encoder-decoder": ("wav2vec2", "bert")}
CHANGES = {
    "fun_asr_nano": lambda values: values["adaptor_config"].update(intermediate_size=8),
    "moonshine": lambda values: values.update(encoder_num_key_value_heads=4, decoder_num_key_value_heads=4),
    "moonshine_streaming": lambda values: values.update(num_key_value_heads=4),
    "whisper": lambda values: values.update(max_source_positions=16),
}
# Many ends, so that rows finish at different steps.
OPTIONS = {"max_new_tokens": 8, "eos_token_id": [toys.EOS, 7, 13, 21, 22, 30]}


def shrunk(values):
    values = dict(values)
    for size, names in SIZES.items():
        values |= {name: size for name in names.split() if isinstance(values.get(name), int)}
    for name, value in values.items():
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            values[name] = shrunk(value)
        elif name in ("layer_types", "no_rope_layers", "mlp_layer_types", "sliding_windows") and value:
            values[name] = [value[0], value[-1]]
        elif name == "conv_dim":
            values[name] = [8] * len(value)
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int) and value >= VOCABULARY:
            values[name] = toys.UNK
    return values | {name: token for name, token in TOKENS.items() if name in values}


def config_of(name):
    if name in COMPOSED:
        return hf.CONFIG_MAPPING[name].from_encoder_decoder_configs(*map(config_of, COMPOSED[name]), **TOKENS)
    values = shrunk(hf.CONFIG_MAPPING[name]().to_dict())
    CHANGES.get(name, len)(values)
    return hf.CONFIG_MAPPING[name].from_dict(values)


def build(cls):
    config = config_of(CLASSES[cls][1])
    with torch.device("meta"):
        outline = getattr(hf, cls)(config)
    check_search(outline)
    assert outline.num_parameters() < 3e7
    torch.manual_seed(0)
    net = getattr(hf, cls)(config).eval()
    with torch.no_grad():
        for name, weight in net.named_parameters():
            if weight.ndim == 2 and weight.requires_grad and "A_log" not in name:
                weight.normal_(0, 0.3)
    for name, token in TOKENS.items():
        setattr(net.generation_config, name, token)
        if config.is_encoder_decoder and getattr(config, name, None) is None:
            setattr(net.config, name, token)
    return net


def rows_for(net):
    """Models that can read text get text. The others get sound of one length."""
    rows, generator = toys.rows(6), torch.Generator().manual_seed(0)
    if not net.config.is_encoder_decoder:
        return toys.chats(6)
    if (name := net.main_input_name.replace("inputs", "input_values")) == "input_ids":
        return rows
    shape = (1600,) if name == "input_values" else feature_shape(net.config)
    return [{name: torch.randn(shape, generator=generator), "labels": row["labels"]} for row in rows]


def feature_shape(config):
    if config.model_type == "whisper":
        return config.num_mel_bins, 2 * config.max_source_positions
    names = ("input_feat_per_channel", "feature_projection_input_dim", "num_mel_bins")
    owners = (config, getattr(config, "encoder_config", None))
    return 64, next(getattr(owner, name) for name in names for owner in owners if hasattr(owner, name))


def collator(net):
    def collate(rows):
        if "input_ids" in rows[0]:
            return dict(hf.DataCollatorForSeq2Seq(toys.tokenizer(), net)(rows))
        return toys.features_collator(next(iter(rows[0])))(rows)

    return collate


def by_transformers(net, rows, **options):
    """The tokens and the loss of one batch, with no part of s2strain."""
    batch = collator(net)(rows)
    inputs, skip = {name: value for name, value in batch.items() if "labels" not in name and "decoder" not in name}, 0
    if not net.config.is_encoder_decoder:
        prompts = [{"input_ids": toys.prompt_of(row)} for row in rows]
        inputs = toys.tokenizer().pad(prompts, padding_side="left", return_tensors="pt")
        skip = inputs["input_ids"].shape[1]
    with torch.no_grad():
        return net.generate(**inputs, **options)[:, skip:], net(**batch, use_cache=False).loss.item()


@cache
def outcome(cls):
    """How it generates and how it gets its loss. Asserts that the results are those of transformers."""
    try:
        net = build(cls)
    except NotApplicable as reason:
        return f"`generate`: {reason}".replace(cls, "it"), "not run"
    rows, said = rows_for(net), []
    first = int(net.config.is_encoder_decoder and net.config.model_type != "whisper")
    prompt = {"decoder_input_ids": torch.tensor([[toys.BOS, 5]] * 6)} if "CohereAsrV2" in cls else {}
    for beams in (1, 2):
        ids, loss = by_transformers(net, rows, num_beams=beams, **prompt, **OPTIONS)
        run = toys.trainer(net, data_collator=collator(net), predict_with_generate=True)
        with patch.object(logging.getLogger("s2strain"), "info", said.append):
            output = run.predict(rows, num_beams=beams, **prompt, **OPTIONS)
        ends = OPTIONS["eos_token_id"]
        assert toys.trimmed(output.predictions, ends, first) == toys.trimmed(ids, ends, first)
        assert abs(output.metrics["test_loss"] - loss) < 1e-4 * loss
    fallen = [f"`generate`: {line.partition(': ')[2][:-1]}" for line in said if "decoder falls back" in line]
    tier = "own forward" if any("own forward" in line for line in said) else "native"
    lean = not any("lean loss falls back" in line for line in said)
    return (*fallen, tier)[0].replace(cls, "it"), "lean" if lean else "full logits"


def table():
    groups = {}
    for cls, (kind, name) in CLASSES.items():
        groups.setdefault(outcome(cls), {}).setdefault(kind, []).append(name)
    lines = [f"With transformers {hf.__version__}:\n", "| Generation | Loss | `model_type` |", "|---|---|---|"]
    for result in sorted(groups, key=lambda result: ("`" in result[0], result[0], result[1] != "lean")):
        names = "<br>".join(f"**{kind}:** {', '.join(names)}" for kind, names in groups[result].items())
        lines.append(f"| {' | '.join(result)} | {names} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"With transformers .*\n\n(\|.*\n)+", lambda _: table(), PAGE.read_text()))
