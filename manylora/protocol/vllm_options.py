"""What becomes of each of vLLM's arguments. The one table serves `manylora serve` and `manylora.vllm`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from manylora.errors import ManyLoraError


@dataclass(frozen=True)
class Rule:
    ours: str | None = None  # the option that it sets
    spellings: Mapping[str, str | None] = field(default_factory=dict)  # our word for a value; None is the default
    why: str = ""  # why it is not needed, or why it is refused
    accepted: tuple[str, ...] | None = None  # the only values at which it would change nothing; None for all
    is_switch: bool = False


def _each(names: str, why: str, accepted: tuple[str, ...] | None = None) -> dict[str, Rule]:
    """A rule for each name. A name that ends in ! is a switch: its flag takes no value."""
    return {name.rstrip("!"): Rule(why=why, accepted=accepted, is_switch=name[-1] == "!") for name in names.split()}


_STORED_QUANTIZATIONS = ("awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "gguf")
_FROM_FILES = "the model's own files decide this"

RULES: dict[str, Rule] = {
    # Ours, under another name or with other words for the values.
    "tensor_parallel_size": Rule("tp"),
    "pipeline_parallel_size": Rule("pp"),
    "data_parallel_size": Rule("dp"),
    "max_num_seqs": Rule("max_batch_size"),
    "kv_cache_memory_bytes": Rule("kv_cache_bytes"),
    "dtype": Rule("dtype", {"half": "float16", "float": "float32"}),
    "kv_cache_dtype": Rule("kv_cache_dtype", {"fp8_e4m3": "fp8"}),
    "max_model_len": Rule("max_model_len", {"auto": None, "-1": None}, "the default is the longest that fits"),
    "quantization": Rule(
        "quantization",
        dict.fromkeys((*_STORED_QUANTIZATIONS, "none")),
        "a quantised checkpoint is recognised by its files",
    ),
    # Not needed, at any value.
    **_each("enable_lora!", "adapters are always on"),
    **_each("max_lora_rank lora_extra_vocab_size", "each adapter takes the room of its own rank and vocabulary"),
    **_each("max_loras max_cpu_loras", "adapters are limited by bytes: see adapter_cache_bytes and host_cache_bytes"),
    **_each("enable_auto_tool_choice!", "tool calls are always on"),
    **_each("enable_prefix_caching!", "the prefix cache is always on; a request's cache_salt keeps it apart"),
    **_each("enable_chunked_prefill!", "long prompts are always read in chunks"),
    **_each("trust_remote_code! code_revision", "code that comes with a model is never run"),
    **_each("swap_space", "KV is computed again, never swapped"),
    **_each("block_size", "the size of a KV block is fixed"),
    **_each("scheduling_policy", "a request's priority always applies"),
    **_each("max_logprobs", "the limit on logprobs is not a setting"),
    **_each("distributed_executor_backend", "the launcher option chooses between Ray and threads"),
    **_each("guided_decoding_backend", "llguidance constrains every structured answer"),
    **_each("enable_prompt_tokens_details!", "usage always reports cached tokens"),
    **_each("enable_request_id_headers!", "every response has X-Request-Id"),
    **_each("disable_fastapi_docs!", "there are no documentation pages to turn off"),
    **_each("limit_mm_per_prompt language_model_only!", "only text is served"),
    **_each(
        "compilation_config optimization_level max_seq_len_to_capture max_cudagraph_capture_size attention_backend "
        "disable_custom_all_reduce! async_scheduling! num_scheduler_steps disable_async_output_proc! "
        "disable_cascade_attn! enable_expert_parallel! max_parallel_loading_workers api_server_count",
        "it tunes a part of vLLM that this engine does not have",
    ),
    **_each(
        "disable_log_stats! disable_log_requests! enable_log_requests! disable_uvicorn_access_log! uvicorn_log_level "
        "max_log_len use_tqdm_on_load!",
        "what is logged is not a setting",
    ),
    # Refused, but for the values that change nothing.
    **_each("seed", "give each request its own seed", ("0",)),
    **_each("generation_config", "the model's defaults apply; set others in each request", ("auto",)),
    **_each("override_generation_config", "set these in each request", ("{}",)),
    **_each("default_chat_template_kwargs", "send chat_template_kwargs with each request", ("{}",)),
    **_each("hf_overrides rope_scaling rope_theta hf_config_path", "edit a copy of the model's config.json", ("{}",)),
    **_each("disable_sliding_window! skip_tokenizer_init!", _FROM_FILES, ("false",)),
    **_each("tokenizer_mode config_format", _FROM_FILES, ("auto", "hf")),
    **_each("load_format", _FROM_FILES, ("auto", "safetensors", "pt", "gguf")),
    **_each("model_impl", _FROM_FILES, ("auto", "vllm")),
    **_each("tokenizer_revision", "download that tokenizer, and give its folder as the tokenizer", ()),
    **_each("task runner", "only generation is served", ("auto", "generate")),
    **_each("lora_dtype", "adapters run in the model's dtype", ("auto",)),
    **_each("lora_target_modules", "an adapter is always applied whole", ()),
    **_each("nnodes", "join the nodes with Ray, and give its address", ("1",)),
    **_each("cpu_offload_gb", "weights stay on the device; quantise them, or use more ranks", ("0", "0.0")),
    **_each("num_gpu_blocks_override", "give kv_cache_bytes", ()),
    **_each("kv_transfer_config", "KV stays within one engine", ()),
    **_each("structured_outputs_config", "give reasoning_parser by itself; the rest is not a setting", ("{}",)),
    **_each("logits_processors middleware tool_parser_plugin reasoning_parser_plugin", "there are no plugins", ()),
    **_each("download_dir", "set HF_HUB_CACHE", ()),
    **_each("hf_token", "set HF_TOKEN", ()),
    **_each("chat_template_content_format", "a template gets each message's content as a string", ("auto", "string")),
    **_each("response_role", "answers have the role of the assistant", ("assistant",)),
    **_each(
        "return_tokens_as_token_ids! enable_force_include_usage! exclude_tools_when_tool_choice_none! "
        "trust_request_chat_template!",
        "the server has no such setting",
        ("false",),
    ),
    **_each(
        "ssl_keyfile ssl_certfile ssl_ca_certs ssl_cert_reqs root_path uds allowed_origins allowed_methods "
        "allowed_headers allow_credentials!",
        "leave TLS, CORS, path prefixes and Unix sockets to a proxy",
        ("false",),
    ),
    **_each("config", "give the file's settings as flags", ()),
}


@dataclass
class Translation:
    """Our options, gathered from vLLM's arguments."""

    options: dict[str, object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # a line for each argument that is not needed
    refusals: list[str] = field(default_factory=list)  # these quote no value, since a value may be a secret

    def add(self, label: str, rule: Rule, value: object) -> None:
        word = str(value).lower()
        if rule.ours and (ours := rule.spellings.get(word, value)) is not None:
            self.options[rule.ours] = ours
        elif rule.accepted is None:
            self.notes.append(f"{label} has no effect: {rule.why}")
        elif word in rule.accepted:
            self.notes.append(f"{label} has no effect at this value: {rule.why}")
        else:
            words = " or ".join(each for each in rule.accepted if each not in ("false", "{}", "0.0"))
            self.refusals.append(f"{label} is not supported{words and f' except as {words}'}: {rule.why}")

    def check(self) -> None:
        """Names all the refused arguments at once."""
        if self.refusals:
            raise ManyLoraError(". ".join(self.refusals))
