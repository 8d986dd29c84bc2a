"""An adapter that was trained on a multimodal class is applied to its text model, and the reverse."""

import pytest
from families import MULTIMODAL, config_of
from tiny import TOLERANCE, assert_serves, expected_scores, load_base, make_adapter, prompts, save_model
from transformers import AutoModelForCausalLM

from manylora import LLM, ManyLoraError
from manylora.errors import ManyLoraWarning

pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("ignore:adapter .* was trained on")]
(PROMPT,) = prompts(30)


@pytest.fixture(scope="module", params=MULTIMODAL)
def models(request, tmp_path_factory):
    """A multimodal checkpoint, and one of only its text model."""
    root = tmp_path_factory.mktemp("multimodal")
    whole = load_base(save_model(root / "whole", config_of(request.param)))
    whole.config.text_config.tie_word_embeddings = False
    text = AutoModelForCausalLM.from_config(whole.config.text_config)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    text.save_pretrained(root / "text")
    return root / "whole", root / "text"


def options_for(layers):
    """These patterns match only the paths of the class that is trained."""
    options = {"target_modules": rf"{layers}\.\d+\..*(_proj|_qkv)", "alpha_pattern": {rf"^{layers}\.1\..*": 3}}
    return options | {"modules_to_save": [f"{layers}.0.input_layernorm"]}


def test_an_adapter_of_either_class_is_applied_to_either_checkpoint(models, tmp_path):
    whole, text = models
    adapters = {
        "of whole": (whole, make_adapter(tmp_path / "a", whole, **options_for("model.language_model.layers"))),
        "of text": (text, make_adapter(tmp_path / "b", text, **options_for("model.layers"))),
    }
    for base in models:
        with LLM(base, {name: folder for name, (_, folder) in adapters.items()}, launcher="threads") as llm:
            plain, *scores = llm.score([PROMPT] * 3, [None, *adapters])
        for found, trained in zip(scores, adapters.values(), strict=True):
            assert found == pytest.approx(expected_scores(*trained, PROMPT), abs=TOLERANCE)
            assert found != pytest.approx(plain, abs=0.1)


def test_vision_tensors_are_named_and_are_not_enough(models, tmp_path):
    whole, text = models
    adapter = make_adapter(tmp_path / "all", whole, target_modules="all-linear")
    blind = make_adapter(tmp_path / "vision", whole, target_modules=r".*(vision_tower|visual)\..*\.(q_proj|qkv)")
    with LLM(text, launcher="threads") as llm:
        with pytest.warns(ManyLoraWarning, match="tensors for .*(vision_tower|visual).*, which are left out"):
            llm.add_adapter("all", adapter)
        assert_serves(llm, whole, {"all": adapter})
        with pytest.raises(
            ManyLoraError, match=r"tensors only for .(vision_tower|visual)., so it would have no effect"
        ):
            llm.add_adapter("vision", blind)
