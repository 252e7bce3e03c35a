"""Every key of a config, except the `params` of optimizers and schedulers."""

from typing import Any

from shardwise.deepspeed._config.keys import (
    AMOUNT,
    AUTO,
    COUNT,
    DTYPE,
    FLAG,
    INTERVAL,
    POSITIVE,
    TEXT,
    Fate,
    Key,
    honoured,
    is_enabled,
    is_set,
    no_effect,
    one_of,
    under,
    unsupported,
    whole,
)

_MESSAGES = "shardwise sizes and overlaps its own messages"
_FP32_SUMS = "gradients are summed in fp32 and divided once"
_UNITS = "stage 3 gathers one block at a time"
_BUFFERS = "offload manages its own buffers"
_WHOLE_ACTIVATIONS = "each tensor-parallel rank keeps and sends its activations whole"
_NO_TIMERS = "there are no built-in timers or dumps; see `optimizer.last_step`"

_DEVICE = one_of("none", "cpu", "nvme")


def _is_enabled_anywhere(value: Any) -> bool:
    inner = value.values() if isinstance(value, dict) else ()
    return is_enabled(value) or any(_is_enabled_anywhere(v) for v in inner if isinstance(v, dict))


def _is_above_one(value: Any) -> bool:
    """For a parallel size, or a section with one."""
    if isinstance(value, dict):
        sizes = (size for name, size in value.items() if name.endswith(("p_size", "tp")))
        return is_enabled(value) or any(map(_is_above_one, sizes))
    return is_set(value) and value != 1


_TOP = [
    honoured("train_batch_size", COUNT, note="Samples per update, over all ranks"),
    honoured("train_micro_batch_size_per_gpu", COUNT, note="Samples per forward pass and rank"),
    honoured("gradient_accumulation_steps", COUNT, note="Micro-batches per update and rank"),
    honoured("managed_gradient_accumulation", FLAG, True, "If false, every `step()` updates"),
    honoured(
        "gradient_clipping",
        AMOUNT,
        1.0,
        "Limit on the global norm; 0 for none, which was the default before DeepSpeed 0.19.3",
    ),
    honoured("steps_per_print", INTERVAL, note="Updates between two lines of progress"),
    honoured("dataloader_drop_last", FLAG, False, "For `training_data`"),
    honoured(
        "communication_data_type",
        DTYPE,
        note="bf16 is `exchange_bits=16` at stage 0, with `mics_shard_size` or with a 1-bit "
        "optimizer. In any other case gradients are not rounded",
    ),
    *no_effect(_FP32_SUMS, "gradient_predivide_factor", "prescale_gradients", "fp32_allreduce"),
    *no_effect(_MESSAGES, "disable_allgather"),
    *no_effect(
        "any optimizer can be sharded and offloaded",
        "zero_allow_untested_optimizer",
        "zero_force_ds_cpu_optimizer",
    ),
    *no_effect(
        _NO_TIMERS, "dump_state", "log_level", "memory_breakdown", "timers", "wall_clock_breakdown"
    ),
    *no_effect(_BUFFERS, "aio"),
    *no_effect("the environment chooses the devices", "cuda_visible_devices"),
    *no_effect("DeepSpeed does not read it either", "comms_config", "monitor_config"),
    *no_effect("Python's garbage collector is left alone", "disable_python_gc"),
    *no_effect(
        "it tunes a feature that is not in use",
        "data_parallel_size",
        "seq_parallel_communication_data_type",
        "use_data_before_expert_parallelism",
        "vocabulary_size",
    ),
    *unsupported(
        "summed gradients: multiply the loss by the number of ranks",
        "gradient_allreduce_op",
        is_on=lambda value: value != "mean",
    ),
    *unsupported("sparse gradients: use `sparse=False`", "sparse_gradients"),
    *unsupported("sparse attention: build it into the model", "sparse_attention"),
    *unsupported("CUDA graphs", "graph_harvesting"),
    *unsupported("Apex AMP: use `fp16`, `bf16` or `torch_autocast`", "amp", is_on=is_enabled),
    *unsupported(
        "monitoring: log from the script",
        "comet",
        "csv_monitor",
        "tensorboard",
        "wandb",
        is_on=is_enabled,
    ),
    *unsupported(
        "profiling: use `torch.profiler`", "comms_logger", "flops_profiler", is_on=is_enabled
    ),
    *unsupported("autotuning", "autotuning", is_on=is_enabled),
    *unsupported("elastic batch sizes", "elasticity", is_on=is_enabled),
    *unsupported("the hybrid inference engine", "hybrid_engine", is_on=is_enabled),
    *unsupported("progressive layer drop", "progressive_layer_drop", is_on=is_enabled),
    *unsupported("other checkpoint engines", "datastates", "nebula", is_on=is_enabled),
    *unsupported("curriculum learning", "curriculum_learning", "data_efficiency", is_on=is_enabled),
    *unsupported(
        "model compression",
        "compression_training",
        "eigenvalue",
        "quantize_training",
        is_on=_is_enabled_anywhere,
    ),
    *unsupported("weight quantisation", "weight_quantization"),
    Key(
        "compile",
        Fate.UNSUPPORTED,
        "DeepCompile: use `torch.compile`",
        when_off="it only tunes DeepCompile, which is off; the script must compile the model",
        is_on=lambda value: is_enabled(value, switch="deepcompile"),
    ),
    *unsupported(
        "automatic tensor parallelism: split the layers in the script, and pass `mpu`",
        "tensor_parallel",
        is_on=_is_above_one,
    ),
    *unsupported(
        "sequence and expert parallelism",
        "expert_parallel",
        "sequence_parallel_size",
        is_on=_is_above_one,
    ),
]

_FP16 = [
    honoured("enabled", FLAG, False, "fp16 weights with fp32 masters, and a loss scale"),
    honoured("auto_cast", FLAG, False, "Casts floating-point inputs to fp16"),
    honoured("loss_scale", AMOUNT, 0, "A fixed scale; 0 for a dynamic one"),
    honoured("initial_scale_power", whole(0, 127), 16, "The dynamic scale starts at 2 to this"),
    honoured("loss_scale_window", COUNT, 1000, "Clean steps between doublings"),
    honoured("hysteresis", whole(0), 2, "Overflows that it takes to start halving"),
    honoured("min_loss_scale", POSITIVE, 1, "An overflow at this scale is an error"),
    *unsupported("a hysteresis that every clean step restores", "consecutive_hysteresis"),
    *unsupported(
        "fp16 masters: use bf16, with `bf16_master_weights_and_grads`",
        "fp16_master_weights_and_grads",
    ),
]

_BF16 = [
    honoured("enabled", FLAG, False, "bf16 weights with fp32 masters"),
    honoured(
        "bf16_master_weights_and_grads",
        FLAG,
        False,
        "If true, `master_bits=16`: there are no masters. Gradients are still summed in fp32",
    ),
    honoured("bf16_optimizer_states", FLAG, False, "If true, `state_bits=16`: moments are bf16"),
    *no_effect(_FP32_SUMS, "immediate_grad_update"),
    *no_effect(
        "a non-finite gradient always skips the step", "check_grad_overflow", "check_overflow"
    ),
]

_AUTOCAST = [
    honoured("enabled", FLAG, False, "Runs the forward pass under `torch.autocast`"),
    honoured("dtype", DTYPE, note="By default, torch's for the device"),
    *no_effect(_FP32_SUMS, "lower_precision_safe_modules"),
]

_DATA_TYPES = [
    honoured("buffer_dtype", DTYPE, note="By default, buffers keep theirs"),
    honoured("param_dtype", DTYPE, note="Must agree with `fp16` and `bf16`"),
    *no_effect(_FP32_SUMS, "grad_accum_dtype"),
    *unsupported(
        "exceptions to `buffer_dtype`: cast buffers in the script", "keep_in_fp32_modules"
    ),
]

_ACTIVATIONS = [
    honoured(
        "cpu_checkpointing",
        FLAG,
        note="For `checkpointing.configure`: inputs wait in host memory. By default they do not",
    ),
    *no_effect(
        _WHOLE_ACTIVATIONS,
        "contiguous_memory_optimization",
        "number_checkpoints",
        "partition_activations",
    ),
    *no_effect(_NO_TIMERS, "profile", "synchronize_checkpoint_boundary"),
]

_PIPELINE = [
    honoured(
        "activation_checkpoint_interval",
        whole(0),
        note="Above 0, it replaces that of a `PipelineModule`",
    ),
    *no_effect(
        "DeepSpeed does not read it either; pass it to `PipelineModule`",
        "partition",
        "seed_layers",
        "stages",
    ),
    *no_effect(_WHOLE_ACTIVATIONS, "grad_partitioned", "pipe_partitioned"),
    *no_effect("`checkpointing.checkpoint` is never reentrant", "use_reentrant"),
]

_CHECKPOINT = [
    *no_effect("ranks must always agree on the tag", "tag_validation"),
    *no_effect("every checkpoint loads on any number of ranks", "load_universal"),
    *no_effect(
        "each rank writes its own part", "checkpoint_serialization", "parallel_write", "writer"
    ),
    *unsupported("a folder per host: all ranks must save to one", "use_node_local_storage"),
]

_ZERO = [
    honoured("stage", whole(0, 3), 0, "1 shards the state, 2 gradients too, 3 weights too"),
    honoured(
        "mics_shard_size", whole(-1), note="Above 0, the ranks that share a copy of the state"
    ),
    *no_effect(
        _MESSAGES,
        "allgather_bucket_size",
        "allgather_partitions",
        "allgather_size",
        "contiguous_gradients",
        "legacy_stage1",
        "mics_hierarchical_params_gather",
        "overlap_comm",
        "parameter_alignment",
        "reduce_bucket_size",
        "reduce_scatter",
        "round_robin_gradients",
        "sub_group_size",
        "use_multi_rank_bucket_allreduce",
        "zero_hpz_partition_size",
    ),
    *no_effect(
        _UNITS,
        "leaf_module",
        "memory_efficient_linear",
        "override_module_apply",
        "stage3_allgather_sequential",
        "stage3_max_live_parameters",
        "stage3_max_reuse_distance",
        "stage3_model_persistence_threshold",
        "stage3_module_granularity_threshold",
        "stage3_param_persistence_threshold",
        "stage3_prefetch_bucket_size",
        "stage3_use_all_reduce_for_fetch_params",
    ),
    *no_effect(
        "it is for trainers, and `save_16bit_model` always gathers",
        "stage3_gather_16bit_weights_on_model_save",
    ),
    *no_effect(
        "checkpoints hold fp32 masters, and load on any number of ranks",
        "elastic_checkpoint",
        "load_from_fp32_weights",
        "pipeline_loading_checkpoint",
    ),
    *no_effect(
        "shardwise always does this",
        "compute_grad_norm",
        "enable_sanity_checks",
        "ignore_unused_parameters",
    ),
    *no_effect(_NO_TIMERS, "log_trace_cache_warnings"),
    *no_effect(_BUFFERS, "cpu_offload_use_pin_memory", "save_muon_momentum_buffer_in_memory"),
    *unsupported(
        "4-bit gradients (ZeRO++): for 8 bits between nodes, set `mics_shard_size` and pass "
        '`sharding={"exchange_bits": 8}`',
        "zero_quantized_gradients",
        "zeropp_loco_param",
    ),
    *unsupported(
        "quantised weights (ZeRO++): `mics_shard_size` keeps all-gathers inside a node",
        "zero_quantized_nontrainable_weights",
        "zero_quantized_weights",
    ),
    *unsupported("ZenFlow", "zenflow", is_on=lambda value: value is not None),
]

_OFFLOAD_OPTIMIZER = [
    honoured("device", _DEVICE, "none", "Where masters and state are kept"),
    honoured("nvme_path", TEXT, note="The folder for `nvme`"),
    *no_effect(
        _BUFFERS,
        "buffer_count",
        "cpuadam_cores_perc",
        "fast_init",
        "pin_memory",
        "pipeline_read",
        "pipeline_write",
    ),
    *unsupported("partial offload", "ratio", is_on=lambda value: value not in (1, AUTO)),
    *unsupported("SuperOffload", "super_offload"),
]

_OFFLOAD_PARAM = [
    honoured(
        "device", _DEVICE, "none", "Where stage 3 keeps the weights. State leaves the GPU too"
    ),
    honoured("nvme_path", TEXT, note="The folder for `nvme`, unless the state is on `nvme` too"),
    *no_effect(_BUFFERS, "buffer_count", "buffer_size", "max_in_cpu", "pin_memory"),
]

KEYS = {
    **under("", _TOP),
    **under(
        "optimizer", [honoured("type", TEXT), *no_effect("there is one kernel", "legacy_fusion")]
    ),
    **under("scheduler", [honoured("type", TEXT)]),
    **under("fp16", _FP16),
    **under("bf16", _BF16),
    **under("torch_autocast", _AUTOCAST),
    **under("data_types", _DATA_TYPES),
    **under("activation_checkpointing", _ACTIVATIONS),
    **under("pipeline", _PIPELINE),
    **under("checkpoint", _CHECKPOINT),
    **under("zero_optimization", _ZERO),
    **under("zero_optimization.offload_optimizer", _OFFLOAD_OPTIMIZER),
    **under("zero_optimization.offload_param", _OFFLOAD_PARAM),
}

# Other spellings of a key or a section, by today's.
SPELLINGS = {
    "bfloat16": "bf16",
    "optimizer.params.adamw_mode": "optimizer.params.adam_w_mode",
    "zero_optimization.stage3_gather_fp16_weights_on_model_save": (
        "zero_optimization.stage3_gather_16bit_weights_on_model_save"
    ),
    **{path.replace("stage3_", ""): path for path in KEYS if "stage3_" in path},
}

# Former switches: the key that replaced each, and its value when the switch is on.
SWITCHES: dict[str, tuple[str, Any]] = {
    "zero_optimization": ("zero_optimization.stage", 1),
    "zero_optimization.cpu_offload": ("zero_optimization.offload_optimizer.device", "cpu"),
    "zero_optimization.cpu_offload_param": ("zero_optimization.offload_param.device", "cpu"),
    "zero_optimization.cpu_offload_params": ("zero_optimization.offload_param.device", "cpu"),
}
