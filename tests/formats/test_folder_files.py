"""Every file in an adapter's folder is applied, or named in a warning, unless it cannot change the answers."""

from manylora.formats.beside import can_matter


def test_a_name_tells_whether_a_file_can_matter():
    matter = """adapter_config.json adapter_model.safetensors trainable_params.bin value_head.safetensors config.json
        generation_config.json tokenizer.model merges.txt chat_template.json additional_chat_templates/rag.jinja
        model.safetensors.index.json model.lora_config.npy mp_rank_00/model_weights.ckpt tuned.gguf params.p"""
    inert = """optimizer.pt scheduler.pt rng_state_3.pth training_args.bin trainer_state.json README.md .gitattributes
        runs/today/events.out.tfevents.1 checkpoint-90/adapter_model.safetensors ref/adapter_config.json loss.png
        global_step9/mp_rank_00_model_states.pt pytorch_model_fsdp.bin all_results.json zero_to_fp32.py"""
    assert [name for name in (matter + " " + inert).split() if can_matter(name)] == matter.split()
