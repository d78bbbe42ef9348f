"""What it means to change each key between two runs in one folder."""

from collections.abc import Iterable
from dataclasses import MISSING, fields
from enum import Enum, auto
from pathlib import Path

from ..arguments import Seq2SeqTrainingArguments
from .job import Job
from .values import Values


class Effect(Enum):
    HARMLESS = auto()
    """Takes effect, and leaves the training as it was."""
    SCORING = auto()
    """What is scored and how. Takes effect; checkpoints are scored again if their scores would not compare."""
    LENGTH = auto()
    SELECTION = auto()
    """Which step is saved."""
    READING = auto()
    """Where the training rows are. Harmless if they are the same rows."""
    BATCHES = auto()
    """Which tokens a step trains on. Needs consent, and then the trainer's ``ignore_data_skip``."""
    TUNING = auto()
    """Needs consent, and applies to the steps that are left."""
    FIXED = auto()
    """A checkpoint cannot follow it."""


GENERATION = ("generation_config", "generation_max_length", "generation_num_beams")
VALIDATION = (
    *GENERATION,
    *("use_stemmer", "eval_subset_size", "target_language_from", "forced_bos_token", "label_smoothing_factor"),
)
"""With the rows, these decide an evaluation's scores."""
MODEL_IDENTITY = (
    "model_name_or_path",
    "tokenizer_name",
    "model_revision",
    "lora_r",
    "lora_alpha",
    "lora_target_modules",
    "student_encoder_layers",
    "student_decoder_layers",
)
OPTIMIZER = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")

_KEYS = {
    Effect.HARMLESS: """
        output_dir cache_dir trust_remote_code do_train do_eval do_predict resume_from_checkpoint ignore_data_skip
        restore_callback_states_from_checkpoint overwrite_output_dir sweep_trials sweep_space
        logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter log_level
        log_level_replica include_num_input_tokens_seen disable_tqdm metric_digits skip_memory_metrics debug
        report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
        push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
        save_strategy save_steps save_total_limit save_only_model save_on_each_node enable_jit_checkpoint
        eval_strategy eval_steps eval_delay eval_on_start evaluation_strategy evaluate_during_training
        per_device_eval_batch_size eval_do_concat_batches eval_use_gather_object eval_accumulation_steps
        include_for_metrics batch_eval_metrics save_predictions fast_decoding lean_loss use_cache gather_for_eval
        gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps full_determinism
        cuda_graphs use_cpu local_rank xla_launch ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers
        ddp_static_graph ddp_backend ddp_timeout dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context
        dataloader_in_order remove_unused_columns
    """,
    Effect.SCORING: """
        validation_file validation_target_file test_file test_target_file max_eval_samples max_predict_samples
        val_max_target_length metrics use_stemmer predict_with_generate prediction_loss_only eval_subset_size
        confidence validation_sets whisper_normalizer
        generation_config generation_max_length generation_num_beams target_language_from bf16_full_eval fp16_full_eval
    """,
    Effect.LENGTH: "max_steps num_train_epochs early_stopping_patience",
    Effect.SELECTION: "load_best_model_at_end metric_for_best_model greater_is_better",
    Effect.READING: """
        train_file train_target_file encoding dataset_name dataset_config_name demo_data source_column target_column
        has_header delimiter tsv_quoting sheet plain_text max_train_samples train_sets audio_folder language_column
        task_column
    """,
    Effect.BATCHES: """
        source_prefix source_lang target_lang max_source_length max_target_length seed data_seed
        per_device_train_batch_size gradient_accumulation_steps max_tokens_per_batch auto_find_batch_size
        sortish_sampler sortish_buffer_size train_sampling_strategy group_by_length length_column_name
        dataloader_drop_last xla_buckets xla_spmd dataset_weights sampling_temperature language task
    """,
    Effect.TUNING: """
        learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon lr_scheduler_type lr_scheduler_kwargs
        warmup_steps warmup_ratio max_grad_norm label_smoothing_factor label_smoothing weigh_steps_by_tokens
        average_tokens_across_devices neftune_noise_alpha dropout attention_dropout activation_dropout lora_dropout
        bf16 fp16 tf32 use_liger_kernel liger_kernel_config accelerator_config label_names forced_bos_token
        teacher distill_weight distill_temperature
    """,
    Effect.FIXED: """
        model_name_or_path tokenizer_name model_revision freeze_encoder freeze_embeds lora_r lora_alpha
        lora_target_modules optim optim_args optim_target_modules fsdp fsdp_config deepspeed parallelism_config
        student_encoder_layers student_decoder_layers
    """,
}
EFFECTS = {key: effect for effect, keys in _KEYS.items() for key in keys.split()}
_DEFAULTS = {
    option.name: option.default_factory() if option.default_factory is not MISSING else option.default
    for option in (*fields(Seq2SeqTrainingArguments), *fields(Job))
}


def effect_of(key: str) -> Effect:
    """An option that a later transformers adds is refused until it is listed here."""
    return EFFECTS.get(key, Effect.FIXED)


def value_of(values: Values, key: str) -> object:
    return values.get(key, _DEFAULTS.get(key))


def changed_keys(earlier: Values, now: Values) -> list[str]:
    """Writing out a default, scaling the weights, or spelling a folder's path in another way, is no change."""

    def plain(values: Values, key: str) -> object:
        value = value_of(values, key)
        if key == "dataset_weights" and isinstance(value, dict):
            return {name: round(weight / sum(value.values()), 12) for name, weight in value.items()}
        is_folder = key in ("model_name_or_path", "tokenizer_name", "teacher") and value and Path(str(value)).is_dir()
        return Path(str(value)).resolve() if is_folder else value

    return sorted(key for key in {*earlier, *now} if plain(earlier, key) != plain(now, key))


def with_effect(keys: Iterable[str], *effects: Effect) -> list[str]:
    return [key for key in keys if effect_of(key) in effects]
