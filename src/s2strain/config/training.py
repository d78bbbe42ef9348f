"""What it means to change each of transformers' training arguments. Ours say so where they are declared."""

from .keys import Effect, Key, Trait

OPTIMIZER_KEYS = ("learning_rate", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
SCHEDULE_KEYS = ("lr_scheduler_type", "lr_scheduler_kwargs")

_EFFECTS = {
    Effect.HARMLESS: """
        output_dir do_train do_eval do_predict resume_from_checkpoint ignore_data_skip
        restore_callback_states_from_checkpoint logging_strategy logging_steps logging_first_step log_on_each_node
        logging_nan_inf_filter log_level log_level_replica include_num_input_tokens_seen disable_tqdm
        skip_memory_metrics debug report_to run_name project trackio_space_id trackio_bucket_id trackio_static_space_id
        push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision
        save_strategy save_steps save_total_limit save_only_model save_on_each_node enable_jit_checkpoint
        eval_strategy eval_steps eval_delay eval_on_start per_device_eval_batch_size eval_do_concat_batches
        eval_use_gather_object eval_accumulation_steps include_for_metrics batch_eval_metrics use_cache
        gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs
        torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps full_determinism
        use_cpu local_rank ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ddp_backend ddp_timeout dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers
        dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns
    """,
    Effect.SCORING: """
        predict_with_generate prediction_loss_only generation_config generation_max_length generation_num_beams
        bf16_full_eval fp16_full_eval
    """,
    Effect.LENGTH: "max_steps num_train_epochs",
    Effect.SELECTION: "load_best_model_at_end metric_for_best_model",
    Effect.BATCHES: """
        seed data_seed per_device_train_batch_size gradient_accumulation_steps auto_find_batch_size sortish_sampler
        train_sampling_strategy length_column_name dataloader_drop_last
    """,
    Effect.TUNING: """
        learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon lr_scheduler_type lr_scheduler_kwargs
        warmup_steps max_grad_norm label_smoothing_factor average_tokens_across_devices neftune_noise_alpha
        bf16 fp16 tf32 use_liger_kernel liger_kernel_config accelerator_config label_names
    """,
    Effect.FIXED: "optim optim_args optim_target_modules fsdp fsdp_config deepspeed parallelism_config",
}
_TRAITS = {
    Trait.OF_MODEL | Trait.DECIDES_SCORES: "label_smoothing_factor",
    Trait.OF_SCORING: "load_best_model_at_end metric_for_best_model",
    Trait.OF_SCORING | Trait.OF_GENERATION | Trait.DECIDES_SCORES: """
        generation_config generation_max_length generation_num_beams
    """,
    Trait.ON_CARD: """
        learning_rate lr_scheduler_type warmup_steps weight_decay optim num_train_epochs max_steps bf16 fp16 seed
        per_device_train_batch_size gradient_accumulation_steps sortish_sampler label_smoothing_factor
    """,
    Trait.UNSTORED: "resume_from_checkpoint hub_token",
}
_ALIASES = {"generation_num_beams": ("num_beams",)}


def _declared(name: str, effect: Effect) -> Key:
    traits = Trait.NONE
    for own, names in _TRAITS.items():
        if name in names.split():
            traits |= own
    return Key("", effect, traits, _ALIASES.get(name, ()))


INHERITED_KEYS = {name: _declared(name, effect) for effect, names in _EFFECTS.items() for name in names.split()}
