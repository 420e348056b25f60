"""What to tell someone who gives an option of vLLM's that is not taken."""

from collections.abc import Collection
from fnmatch import fnmatchcase

from splitserve.common.config.settings import flag_name
from splitserve.from_vllm.options import OPTIONS, SHORTHANDS

_SEVERAL_HOSTS = (
    "Start `splitserve decode` on each host with --nnodes, --node-rank and --leader HOST:PORT, "
    "behind a `splitserve router`"
)
# Each pattern is a list of whole names, in which * stands for anything. The first match counts.
_ADVICE = {
    # We have it, under another name or in another place.
    "nnodes node_rank master_addr master_port headless -n -r": _SEVERAL_HOSTS,
    "data_parallel_* dp_* -dp?": "Use --dp on one host, or several workers behind one router",
    "api_server_count -asc": "Start several `splitserve router` behind a load balancer",
    "kv_transfer_config": "Use --prefill 1, or `splitserve prefill` and `splitserve decode`",
    "kv_events_config": "Give a worker --kv-events-port and --kv-events-topic",
    "swap_space kv_offloading_backend": "Use --host-cache-gb",
    "num_gpu_blocks_override": "Use --kv-cache-gb",
    "max_num_scheduled_tokens": "Use --max-batch-tokens",
    "max_num_active_seqs": "Use --max-running",
    "max_num_queued_*": "Use --max-queue",
    "shutdown_timeout": "Use --drain-timeout",
    "*distributed_timeout_seconds watchdog_config": "Use --step-timeout and --peer-timeout",
    "*fault_tolerance*": "Requests always fail over. See --max-failovers",
    "device_ids": "Use --first-gpu, or set CUDA_VISIBLE_DEVICES",
    "*quantization_config allow_deprecated_quantization": "Use --quantize",
    "speculative_model num_speculative_tokens ngram_prompt_lookup_*": (
        "Use --speculate and --speculate-tokens"
    ),
    "compilation_config optimization_level *cudagraph_capture_size* max_seq_len_to_capture "
    "performance_mode -cc -O*": "Nothing is compiled ahead. --no-cuda-graphs turns graphs off",
    "profiler_config *nvtx*": "Use --profile-dir",
    "grpc": "gRPC is always served, on --grpc-port",
    "uds": "Use --host and --http-port",
    "hf_token": "Set HF_TOKEN",
    "download_dir": "Set HF_HUB_CACHE",
    "code_revision tokenizer_revision": "Use --revision, which covers all of a checkpoint",
    "seed": "Give each request a seed, which makes its reply the same on every run",
    "uvicorn_log_level logging_config log_config_file log_error_stack": (
        "Use --log-level and --log-format"
    ),
    "max_log_len enable_log_* disable_access_log_for_endpoints": "Use --log-requests",
    "collect_detailed_traces": "Use --otlp-endpoint, whose traces cover every stage",
    "allow_credentials allowed_methods allowed_headers": "Use --allowed-origins alone",
    "ssl_* enable_ssl_refresh": "Use --tls-cert and --tls-key alone",
    "tool_strict_level": "Set strict on a tool in the request",
    "default_chat_template_kwargs": "Send chat_template_kwargs, or use --chat-template",
    "override_generation_config": "Send those values, or edit generation_config.json",
    "hf_overrides hf_config_path config_format tokenizer rope_scaling rope_theta "
    "disable_sliding_window": "Serve a folder with the config and the tokenizer that you want",
    "enable_force_include_usage": "Send stream_options with include_usage",
    "*sleep* enable_cumem_allocator enable_nccl_comm_suspend": (
        "A worker can always be suspended, through the admin routes"
    ),
    "*_metrics *_metrics_* custom_histogram_buckets enable_server_load_tracking *engine_logging "
    "enable_logging_iteration_details": "/metrics and /v1/workers always have all there is",
    # It is not needed.
    "guided_decoding_* structured_outputs_config": "Structured output always uses llguidance",
    "reasoning_config reasoning_effort_map enable_reasoning anthropic_* cohere_* response_role "
    "chat_template_content_format exclude_tools_when_tool_choice_none": (
        "The chat template decides that. See --chat-template"
    ),
    "*mamba*cache* mamba_block_size *mamba*checkpoint *replayssm*": (
        "Recurrent state is always cached, in float32. See --state-cache-gb"
    ),
    "prefix_* disable_hybrid_kv_cache_manager kv_sharing_fast_prefill swa_bounded_replay "
    "calculate_kv_scales kv_cache_dtype_skip_layers": (
        "The cache has only --kv-dtype, --block-size and --kv-cache-gb"
    ),
    "long_prefill_* max_*_partial_prefills scheduler_reserve_full_isl watermark "
    "prefill_schedule_interval num_scheduler_steps stream_interval": (
        "The scheduler has only --max-batch-tokens and --max-running"
    ),
    "safetensors_* model_loader_extra_config ignore_patterns use_tqdm_on_load pt_load_* "
    "max_parallel_loading_workers enable_ep_weight_filter": (
        "Each rank reads just its own part of the weights, with nothing to tune"
    ),
    "renderer_num_workers h11_* sse_keep_alive_interval *_docs disable_frontend_multiprocessing "
    "fail_on_environ_validation fingerprint_* enable_tokenizer_info_endpoint max_logprobs": (
        "The router has no such setting"
    ),
    "*lora*": "Adapters have only --lora, --max-loras, --max-lora-rank and --lora-target-modules",
    "numa_*": "Run splitserve under numactl",
    "root_path middleware": "Put a reverse proxy in front of the router",
    # We lack it.
    "allowed_media_domains": "Use --media-hosts",
    "allowed_local_media_path": "The server opens no files for clients. Send images inline",
    "mm_* *_mm_* media_* ec_*": "See --encode and --image-cache-gb in docs/images.md",
    "video_* enable_prompt_embeds": "Only text and images are served",
    "task convert pooler_config diffusion_config enable_flash_late_interaction -dc": (
        "Only models that generate text token by token are served"
    ),
    "cpu_offload_* offload_*": "Weights are never offloaded. Use --quantize, --tp or --pp",
    "*context_parallel_size dcp_* cp_* -dcp -pcp": "There is no context parallelism. Use --tp",
    "*eplb* *elastic_ep* expert_placement_strategy all2all_backend *dbo* ubatch_size "
    "disable_nccl_for_dp_synchronization": "Expert parallelism has only --ep and --dp",
    "*_plugin *_cls logits_processors model_impl model_class_overrides tool_server "
    "trust_request_chat_template ray_*": "Only splitserve's own code is run",
    "skip_tokenizer_init tokens_only enable_scale_out": (
        "The tokenizer is always loaded, and a prompt can always be token ids"
    ),
    "*_backend attention_config kernel_config ir_op_priority monokernel jit_monitor_* "
    "enable_flashinfer_autotune disable_cascade_attn mamba_ssu_algorithm use_fp64_gumbel "
    "enable_hc_sp enable_batch_sharded_sampling enable_shm_tensor_arena -ac": (
        "The kernels are chosen by --kernels alone"
    ),
    "return_sampling_mask enable_trace_replay watermark_config "
    "engram_config aux_output_config additional_config weight_transfer_config "
    "return_tokens_as_token_ids": ("splitserve has nothing like it"),
    "config": "Use `splitserve serve`, which reads that file",
}


def option_name(flag: str) -> str:
    """As a keyword: `--no-enforce-eager` is enforce_eager. An unknown short flag stays as it is."""
    if flag.startswith("--"):
        return flag[2:].replace("-", "_").removeprefix("no_")
    return next((name for name, option in OPTIONS.items() if option.short == flag), flag)


def advice_for(name: str, settings: Collection[str]) -> str | None:
    """A sentence, for a command that has those `settings`. None unless the option is vLLM's."""
    option = OPTIONS.get(SHORTHANDS.get(name, name).partition(".")[0])
    if option is None:
        matches = (text for names, text in _ADVICE.items() if _is_among(name, names))
        return next(matches, None)
    if option.needless:
        return f"Drop it: {option.needless}"
    if option.setting == name != "model":  # so it is a flag of ours, given to the wrong command
        return None
    ours = "MODEL" if option.setting == "model" else flag_name(option.setting)
    return f"Use {ours}" if option.setting in settings else f"Ours is {ours}, of `splitserve up`"


def _is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
