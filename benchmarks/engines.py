"""manylora and its peers behind one face: a context that yields a function from requests to their answers' tokens."""

import contextlib
import os
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import gguf
import httpx
import torch
from workloads import AT_ONCE, KINDS, SHAPES, download

from manylora import LLM, SamplingParams
from manylora.formats.detect import open_adapter
from manylora.formats.gguf.reader import NAMES
from manylora.formats.gguf.writer import write_gguf
from manylora.formats.meta.writer import paired
from manylora.storage.writing import Progress
from manylora.worker.host import usable_cores

_GGUF_NAMES = {ours: theirs for theirs, ours in NAMES.items()}
_GGUF_NAMES |= {"attention_norm": "attn_norm", "mlp_norm": "ffn_norm", "final_norm": "output_norm"}
_GGUF_NAMES |= {"q_norm": "attn_q_norm", "k_norm": "attn_k_norm", "router": "ffn_gate_inp"}


@contextlib.contextmanager
def manylora(workload, root, options):
    def answer(requests):
        params = [SamplingParams(max_tokens=each.new_tokens, temperature=0, ignore_eos=True) for each in requests]
        answers = [[] for _ in requests]
        for piece in llm.stream([each.prompt for each in requests], params, [each.adapter for each in requests]):
            answers[piece.prompt_index] += piece.token_ids
        return answers

    places = min(AT_ONCE, workload.requests)
    with LLM(workload.model(root), workload.adapter_folder(root), max_batch_size=places, **options) as llm:
        yield answer


@contextlib.contextmanager
def peft(workload, root, options):
    """One mixed batch in float32, its fastest type on a CPU without bfloat16 instructions."""
    from peft import PeftModel
    from transformers import AutoConfig, AutoModelForCausalLM

    if len(workload.prompt) > 1:
        raise SystemExit("PEFT runs only requests of one length")
    dtype, folder = getattr(torch, options.get("dtype", "float32")), workload.adapter_folder(root)
    if workload.shape:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[workload.shape]), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(download(), dtype=dtype)
    for name in workload.names[:1]:
        model = PeftModel.from_pretrained(model, folder / name, name)
    for name in workload.names[1:]:
        model.load_adapter(folder / name, name)

    def answer(requests):
        prompts = torch.tensor([each.prompt for each in requests])
        routing = {"adapter_names": [each.adapter for each in requests]} if workload.adapters > 1 else {}
        rules = {"max_new_tokens": requests[0].new_tokens, "do_sample": False, "eos_token_id": None}
        return model.eval().generate(input_ids=prompts, **rules, **routing)[:, prompts.shape[1] :].tolist()

    yield answer


@contextlib.contextmanager
def llamacpp(workload, root, options):
    """`llama-server` from the PATH. It is given the adapters that the requests use, before the clock."""
    model, folder, names = workload.model(root), workload.adapter_folder(root), workload.names
    base = gguf_of(model, root, options.pop("quantization", "F16"))
    adapters = [folder / name / "lora.gguf" for name in names]
    for file in [file for file in adapters if not file.exists()]:
        write_gguf(file, open_adapter(file.parent, model).changes.all_loras(), model.spec, "float16", Progress(1, None))
    places = min(AT_ONCE, workload.requests)
    flags = {"model": base, "threads": usable_cores(), "parallel": places}
    flags |= {"ctx-size": places * max(512, workload.prompt.stop + workload.answer.stop), "cache-ram": 0}
    flags |= {"threads-http": places + 2} | ({"lora": ",".join(map(str, adapters))} if names else {}) | options

    def ask(http, request):
        chosen = [{"id": names.index(request.adapter), "scale": 1}] if names else []
        greedy = {"temperature": 0, "samplers": ["top_k"], "top_k": 1, "ignore_eos": True}
        body = {"prompt": request.prompt, "n_predict": request.new_tokens, "lora": chosen, "cache_prompt": False}
        return (
            http.post("/completion", json=body | greedy | {"return_tokens": True}).raise_for_status().json()["tokens"]
        )

    with _serving(["llama-server", "--lora-init-without-apply"], flags, ask, root / "llama.log") as answer:
        yield answer


@contextlib.contextmanager
def vllm(workload, root, options):
    """A CPU build of `vllm serve` from the PATH, in float32. It is given the adapters before the clock."""
    if workload.shape:
        raise SystemExit("vLLM runs only the 135M model")
    folder, names = workload.adapter_folder(root), workload.names
    flags = {"served-model-name": "base", "dtype": "float32", "max-num-seqs": AT_ONCE}
    flags |= {"max-model-len": workload.prompt.stop + workload.answer.stop}
    command = ["vllm", "serve", download()]
    if names:
        command += ["--enable-lora", "--lora-modules", *(f"{name}={folder / name}" for name in names)]
        flags |= {"max-loras": min(AT_ONCE, len(names)), "max-cpu-loras": len(names)}
        flags |= {"max-lora-rank": max(KINDS[workload.kind][0])}
    variables = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables |= {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}

    def ask(http, request):
        body = {"model": request.adapter or "base", "prompt": request.prompt, "max_tokens": request.new_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
        return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["token_ids"]

    with _serving(command, flags | options, ask, root / "vllm.log", variables) as answer:
        yield answer


@contextlib.contextmanager
def _serving(command, flags, ask, log_file, variables=None):
    """Runs a peer's server on loopback, and yields a function that asks it AT_ONCE requests at a time."""
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        flags = flags | {"host": "127.0.0.1", "port": spare.getsockname()[1]}
    command = [*command, *(str(word) for name, value in flags.items() for word in (f"--{name}", value))]
    http = httpx.Client(base_url=f"http://127.0.0.1:{flags['port']}", timeout=None, trust_env=False)
    with log_file.open("a") as log, ThreadPoolExecutor(AT_ONCE) as pool, http:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (variables or {}))
        try:
            while not _is_ready(http):
                assert server.poll() is None, log_file.read_text()[-4000:]
                time.sleep(0.2)
            yield lambda requests: list(pool.map(lambda request: ask(http, request), requests))
        finally:
            server.terminate()
            server.wait()


def _is_ready(http):
    with contextlib.suppress(httpx.TransportError):
        return http.get("/health").is_success


def gguf_of(model, root, kind):
    """Returns the model's file in one of llama.cpp's types, such as F16, Q8_0 or Q4_0."""
    if not (file := root / f"{model.spec.family}-{model.spec.hidden_size}-{kind}.gguf").exists():
        if kind == "F16":
            _write_base(file, model)
        else:
            subprocess.run(["llama-quantize", gguf_of(model, root, "F16"), file, kind], check=True, capture_output=True)
    return file


def _write_base(file, model):
    """A tied Llama or Qwen3-MoE with plain rotary positions. Prompts are token ids, so its vocabulary is made up."""
    spec = model.spec
    writer = gguf.GGUFWriter(file, family := "qwen3moe" if spec.num_experts else "llama")
    sizes = {"context_length": spec.max_positions, "embedding_length": spec.hidden_size, "block_count": spec.num_layers}
    sizes |= {"feed_forward_length": spec.ffn_size, "attention.head_count": spec.num_heads}
    if spec.num_experts:
        sizes |= {"expert_count": spec.num_experts, "expert_used_count": spec.experts_per_token}
        sizes |= {"expert_feed_forward_length": spec.expert_ffn_size}
        sizes |= {"attention.key_length": spec.head_size, "attention.value_length": spec.head_size}
    for key, size in (sizes | {"attention.head_count_kv": spec.num_kv_heads}).items():
        writer.add_uint32(f"{family}.{key}", size)
    writer.add_layer_norm_rms_eps(spec.norm_epsilon)
    writer.add_rope_freq_base(spec.layers[0].rotary.frequencies[1] ** (-spec.head_size / 2))
    writer.add_tokenizer_model("llama")
    writer.add_add_bos_token(False)
    writer.add_token_list([f"<0x{token:02X}>" if token < 256 else f"t{token}" for token in range(spec.vocab_size)])
    for (layer, name, _), tensor in model.tensors.items():
        kind, _, expert = name.partition(".")
        if expert == "0":
            stack = [model.tensors[layer, kind + suffix, "weight"].read().half() for suffix in spec.expert_suffixes]
            writer.add_tensor(f"blk.{layer}.ffn_{kind}_exps.weight", torch.stack(stack).numpy())
        elif name != "head" and not expert:
            is_paired = name in ("q", "k") and family == "llama"
            values = paired(tensor.read(), spec.head_size) if is_paired else tensor.read()
            values = values.half() if values.dim() == 2 and name != "router" else values.float()
            writer.add_tensor(f"{'' if layer is None else f'blk.{layer}.'}{_GGUF_NAMES[name]}.weight", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


ENGINES = {engine.__name__: engine for engine in (manylora, llamacpp, vllm, peft)}
