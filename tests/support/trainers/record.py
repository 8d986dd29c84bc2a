"""Has real trainers write adapters for the tiny models beside this file, and records their log-probabilities.

The trainers' requirements clash, so each runs on a CPU in an environment of its own:

    python -m venv /tmp/mlx && /tmp/mlx/bin/pip install 'mlx[cpu]' mlx-lm==0.32.2
    /tmp/mlx/bin/python tests/support/trainers/record.py mlx_lm

| Argument            | Environment                                   |
| ------------------- | --------------------------------------------- |
| models, wrappers    | the project's own                             |
| old_multimodal      | transformers==4.49.0 peft==0.14.0             |
| mlx_lm              | mlx[cpu] mlx-lm==0.32.2                       |
| torchtune           | torchtune==0.6.1 torchao==0.10.0              |
| llamafactory        | llamafactory==0.9.5; torchaudio may be empty  |
| axolotl             | axolotl==0.21.0                               |
| verl                | verl==0.9.1                                   |
| unsloth             | unsloth==2026.10.9                            |

A recorder yields (the adapter's folder, its model, the log-probabilities of TOKENS under the trainer's own model).
"""

import functools
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).resolve().parent
TOKENS = [5, 9, 33, 4, 21, 7, 7, 18, 30, 3, 11, 27, 27, 8, 36, 14]
WORDS = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz0123456789"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
SIZES |= {"rope_theta": 1e4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {"llama": {}, "qwen2": {"tie_word_embeddings": True}, "mixtral": {"num_local_experts": 3}, "phi3": {}}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
TEXTS = [" ".join(WORDS[4 + (row * 7 + column**2) % 36] for column in range(12)) for row in range(8)]
# Large or not data: the state for resuming, logs, and copies of the base's weights.
LEFT_OUT = (
    "optimizer.*",
    "scheduler.pt",
    "rng_state*",
    "training_args.bin",
    "README.md",
    "*.log",
    "model*.safetensors",
)
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
OFFLINE |= {"AXOLOTL_DO_NOT_TRACK": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "HF_DATASETS_OFFLINE": "1"}


def shake(model, select=lambda name: "lora_b" in name.lower() or "magnitude" in name):
    """Stands in for training, since a fresh B is zero."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if select(name):
                tensor.add_(0.15 * torch.randn_like(tensor))
    return model


def scores(model):
    import torch

    with torch.no_grad():
        output = model.eval()(torch.tensor([TOKENS]))
    return getattr(output, "logits", output)[0].float().log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]].tolist()


def base():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("llama")


def with_lora(model, **options):
    from peft import LoraConfig, get_peft_model

    return shake(
        get_peft_model(model, LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": PROJECTIONS} | options))
    )


def in_peft(folder):
    from peft import PeftModel

    return scores(PeftModel.from_pretrained(base(), folder))


def write_texts(file):
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text("".join(json.dumps({"text": text}) + "\n" for text in TEXTS))


def run(module, *arguments):
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def models():
    import torch
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), WORDS, strict=False))
    for family, fields in MODELS.items():
        torch.manual_seed(1)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | fields))
        shake(model, lambda _: True).save_pretrained(HERE / "models" / family)
        config = HERE / "models" / family / "config.json"  # mlx-lm and transformers 4 know only the older field
        config.write_text(json.dumps(json.loads(config.read_text()) | {"rope_theta": SIZES["rope_theta"]}, indent=2))
        PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(HERE / "models" / family)


def mlx_lm():
    import mlx.core as mx
    from mlx_lm import load

    write_texts("data/train.jsonl")
    tables = {"keys": ["self_attn.k_proj", "model.embed_tokens", "lm_head"]}
    for name, family, kind, layers, options in (
        ("lora", "llama", "lora", 1, {}),
        ("dora", "qwen2", "dora", 2, {}),
        ("tables", "llama", "lora", 2, tables),
        ("tied", "qwen2", "lora", 2, tables),
        ("experts", "mixtral", "lora", 1, {}),
    ):
        config = {"model": family, "train": True, "data": "data", "adapter_path": name, "fine_tune_type": kind}
        config |= {"num_layers": layers, "iters": 4, "batch_size": 2, "learning_rate": 0.02}
        config["lora_parameters"] = {"rank": 3, "scale": 5.0, "dropout": 0.1} | options
        Path("config.yaml").write_text(json.dumps(config))
        run("mlx_lm", "lora", "--config", "config.yaml")
        logits = load(family, adapter_path=name)[0](mx.array([TOKENS]))[0]
        rows = (logits - mx.logsumexp(logits, -1, keepdims=True)).tolist()
        yield name, family, [row[token] for row, token in zip(rows, TOKENS[1:], strict=False)]


def torchtune():
    import torchtune
    from torchtune.models.llama2 import lora_llama2
    from torchtune.models.phi3 import lora_phi3
    from torchtune.models.qwen2 import lora_qwen2
    from torchtune.training import FullModelHFCheckpointer

    script = Path(torchtune.__file__).parents[1] / "recipes/lora_finetune_single_device.py"
    recipe = runpy.run_path(str(script))["LoRAFinetuneRecipeSingleDevice"]
    attention = ["q_proj", "k_proj", "v_proj", "output_proj"]
    sizes = {"vocab_size": len(WORDS), "num_layers": 2, "num_heads": 4, "num_kv_heads": 2, "embed_dim": 24}
    sizes |= {"max_seq_len": 64, "intermediate_dim": 20, "lora_rank": 2, "lora_alpha": 6}
    builders = {
        "llama": ("LLAMA2", lora_llama2, {}),
        "qwen2": ("QWEN2", lora_qwen2, MODELS["qwen2"] | {"rope_base": 1e4}),
        "phi3": ("PHI3_MINI", lora_phi3, {}),
    }
    for name in ("llama_lora", "llama_dora", "qwen2_lora", "phi3_dora"):
        model_type, build, fields = builders[family := name.partition("_")[0]]
        model = build(attention, True, use_dora=name.endswith("dora"), **sizes | fields)
        saver = FullModelHFCheckpointer(family, ["model.safetensors"], model_type, name)
        model.load_state_dict(saver.load_checkpoint()["model"], strict=False)
        for module in model.modules():
            getattr(module, "initialize_dora_magnitude", lambda: None)()
        state = SimpleNamespace(_model=shake(model), _checkpointer=saver, total_epochs=1, _lora_rank=2, _lora_alpha=6)
        vars(state).update(_lora_attn_modules=attention, _apply_lora_to_mlp=True, _apply_lora_to_output=False)
        state._save_adapter_weights_only = True
        recipe.save_checkpoint(state, epoch=0)
        yield name, family, scores(model)


def llamafactory():
    from llamafactory.train.tuner import run_exp

    write_texts("data/texts.jsonl")
    listed = {"texts": {"file_name": "texts.jsonl", "columns": {"prompt": "text"}}}
    Path("data/dataset_info.json").write_text(json.dumps(listed))
    arguments = {"model_name_or_path": "llama", "stage": "pt", "do_train": True, "dataset": "texts", "cutoff_len": 16}
    arguments |= {"finetuning_type": "lora", "lora_rank": 2, "lora_target": "all", "additional_target": "lm_head"}
    arguments |= {"loraplus_lr_ratio": 2, "learning_rate": 0.02, "max_steps": 4, "use_cpu": True, "report_to": "none"}
    run_exp(arguments | {"output_dir": "run", "save_steps": 2, "save_total_limit": 1})
    yield "run", "llama", in_peft("run")


def axolotl():
    write_texts("data/texts.jsonl")
    config = {"base_model": "llama", "datasets": [{"path": "data/texts.jsonl", "type": "completion"}]}
    config |= {"adapter": "lora", "lora_r": 2, "lora_alpha": 6, "lora_target_linear": True, "peft_use_rslora": True}
    config |= {"sequence_len": 16, "micro_batch_size": 2, "gradient_accumulation_steps": 1, "learning_rate": 0.02}
    config |= {"max_steps": 4, "save_steps": 4, "bf16": False, "optimizer": "adamw_torch", "output_dir": "run"}
    config |= {"dataset_num_proc": 1, "lora_mlp_kernel": False, "lora_qkv_kernel": False, "lora_o_kernel": False}
    Path("config.yaml").write_text(json.dumps(config))
    run("axolotl.cli.train", "config.yaml")
    yield "run", "llama", in_peft("run")


def unsloth():
    from unsloth import FastLanguageModel  # isort: skip (it must come before transformers)
    import torch

    model, tokenizer = FastLanguageModel.from_pretrained("llama", 64, dtype=torch.float32, load_in_4bit=False)
    model = shake(FastLanguageModel.get_peft_model(model, r=2, lora_alpha=6))
    model.save_pretrained("lora")
    tokenizer.save_pretrained("lora")
    yield "lora", "llama", scores(model)


def one_rank():
    import torch.distributed

    torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=0, world_size=1)
    return torch.distributed.init_device_mesh("cpu", (1,), mesh_dim_names=("fsdp",))


def verl():
    """Its training loop needs GPUs, so this uses its checkpoint manager and its merger."""
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoTokenizer
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    model = with_lora(base(), target_modules="all-linear", task_type="CAUSAL_LM")
    for name, tensor in model.named_parameters():  # the merger rounds to bfloat16
        tensor.data = tensor.data.to(torch.bfloat16).float() if "lora_" in name else tensor.data
    expected = scores(model)
    fully_shard(model, mesh=one_rank())
    contents, tokenizer = {"save_contents": ["model"]}, AutoTokenizer.from_pretrained("llama")
    FSDPCheckpointManager(model, processing_class=tokenizer, checkpoint_config=contents).save_checkpoint("actor")
    for name in ("merged", "merged_without_meta"):
        run("verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", "actor", "--target_dir", name)
        Path("actor/lora_train_meta.json").unlink(missing_ok=True)
        yield f"{name}/lora_adapter", "llama", expected


def llava(name, **options):
    from transformers import CLIPVisionConfig, LlamaConfig, LlavaConfig, LlavaForConditionalGeneration

    vision = CLIPVisionConfig(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    config = LlavaConfig(vision_config=vision, text_config=LlamaConfig(**SIZES), image_token_index=39)
    model, text = LlavaForConditionalGeneration(config), base()
    if hasattr(model, "lm_head"):  # since transformers 4.52
        model.model.language_model, model.lm_head = text.model, text.lm_head
    else:
        model.language_model = text
    model = with_lora(model, **options)
    model.save_pretrained(name, save_embedding_layers=False)
    return name, "llama", scores(model)


def old_multimodal():
    yield llava("text", target_modules=r"language_model\.(model\.layers\.1\..*_proj|lm_head)")
    yield llava("with_vision")


def wrappers():
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.nn.parallel import DistributedDataParallel

    yield llava(
        "multimodal",
        target_modules=r"(?!.*vision).*language_model.*_proj",
        modules_to_save=["lm_head"],
        alpha_pattern={r"language_model\.layers\.1\..*": 11},
    )
    yield llava("multimodal_with_vision")

    # Layers that are compiled before PEFT sees them put _orig_mod in the config too.
    model = base()
    for index, layer in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(layer, backend="eager")
    model = with_lora(model, target_modules="all-linear", alpha_pattern={"1._orig_mod.mlp.up_proj": 15})
    model.save_pretrained("compiled_first")
    yield "compiled_first", "llama", scores(model)

    one_rank()
    sharded = functools.partial(FullyShardedDataParallel, use_orig_params=True, device_id=torch.device("cpu"))
    for name, inner, outer in (
        ("compiled_layers", torch.compile, lambda model: model),
        ("compiled_ddp", lambda layer: layer, lambda model: torch.compile(DistributedDataParallel(model))),
        ("fsdp", checkpoint_wrapper, sharded),
    ):
        model = with_lora(base())
        expected, layers = scores(model), model.base_model.model.model.layers
        for index, layer in enumerate(layers):
            layers[index] = inner(layer)
        # As training loops do. state_dict() would remove FSDP's and checkpointing's names, but not torch.compile's.
        trained = {key: each.detach().clone() for key, each in outer(model).named_parameters() if "lora_" in key}
        model.peft_config["default"].save_pretrained(name)
        torch.save(trained, f"{name}/adapter_model.bin")
        yield name, "llama", expected


def record(tool):
    target, expected = HERE / tool, {}
    shutil.rmtree(target, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(shutil.copytree(HERE / "models", scratch, dirs_exist_ok=True))  # so that files hold relative paths
        for name, model, values in globals()[tool]():
            shutil.copytree(name, target / name, ignore=shutil.ignore_patterns(*LEFT_OUT))
            expected[name] = {"model": model, "tokens": TOKENS, "scores": [round(value, 6) for value in values]}
    (target / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    os.environ |= OFFLINE
    models() if sys.argv[1] == "models" else record(sys.argv[1])
