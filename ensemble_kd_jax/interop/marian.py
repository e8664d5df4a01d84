"""The names of tokens, activations and parameters in Hugging Face's Marian format."""

from collections.abc import Iterator

from ensemble_kd_jax.config.architecture import Activation, Architecture

PAD_TOKEN = "<pad>"
UNK_TOKEN = "<unk>"
EOS_TOKEN = "</s>"
HF_ACTIVATIONS: dict[Activation, str] = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_new", "swish": "swish"}
_LAYER_MODULES = {
    "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.output": ["self_attn.out_proj"],
    "self_norm": ["self_attn_layer_norm"],
    "cross_attention.query": ["encoder_attn.q_proj"],
    "cross_attention.key_value": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_attention.output": ["encoder_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
    "feedforward.up": ["fc1"],
    "feedforward.down": ["fc2"],
    "feedforward_norm": ["final_layer_norm"],
}


def iterate_parameter_names(architecture: Architecture) -> Iterator[tuple[str, list[str]]]:
    """Yield each layer parameter's name, and those of the Hugging Face tensors whose concatenation is its transpose."""
    for stack, layer_count in (("encoder", architecture.encoder_layers), ("decoder", architecture.decoder_layers)):
        for layer in (f"{stack}.layers.{index}" for index in range(layer_count)):
            for module, hf_modules in _LAYER_MODULES.items():
                if stack == "encoder" and module.startswith("cross"):
                    continue
                weight_name = "scale" if module.endswith("norm") else "kernel"
                yield f"{layer}.{module}.{weight_name}", [f"model.{layer}.{name}.weight" for name in hf_modules]
                yield f"{layer}.{module}.bias", [f"model.{layer}.{name}.bias" for name in hf_modules]
