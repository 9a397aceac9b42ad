"""The weights of a model's embeddings, layers and LM head, under the names that the worker's graphs know them by."""

from shardwright.model.blueprint import Blueprint
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.storage import ModuleWeights, WeightRole


def embedding(model: Blueprint, catalog: TensorCatalog) -> ModuleWeights:
    picker = WeightPicker(catalog)
    picker.matrices("embedding", model.hidden_size, {"token_embd": model.vocab_size}, role=WeightRole.EMBEDDING)
    if model.per_layer_input_size:
        size = model.per_layer_input_size * len(model.layers)
        picker.matrices(
            "per_layer_embedding", size, {"per_layer_token_embd": model.vocab_size}, role=WeightRole.EMBEDDING
        )
        picker.matrices("per_layer_projection", model.hidden_size, {"per_layer_model_proj": size}, role=WeightRole.GATE)
        picker.vector("per_layer_norm", "per_layer_proj_norm.weight", model.per_layer_input_size)
    return picker.weights


def lm_head(model: Blueprint, catalog: TensorCatalog, may_be_tied: bool) -> ModuleWeights:
    picker = WeightPicker(catalog)
    if model.hyper_connection:
        model.hyper_connection.pick_collapse_weights(picker, model.hidden_size)
    if model.has_input_norms:
        picker.vector("norm", "output_norm.weight", model.hidden_size)
    if model.pooling:
        catalog.ignore("output.weight")
        return picker.weights
    matrix = "token_embd" if may_be_tied and not picker.has("output.weight") else "output"
    picker.matrices("lm_head", model.hidden_size, {matrix: model.vocab_size}, role=WeightRole.EMBEDDING)
    return picker.weights


def layer(model: Blueprint, catalog: TensorCatalog, index: int) -> ModuleWeights:
    picker = WeightPicker(catalog, f"blk.{index}.")
    hidden_size = model.hidden_size
    mixer, feed_forward = model.layers[index].mixer, model.layers[index].feed_forward
    if model.hyper_connection:
        model.hyper_connection.pick_weights(picker, hidden_size, "attn")
        model.hyper_connection.pick_weights(picker, hidden_size, "ffn")
    if model.has_input_norms:
        picker.vector("mixer_norm" if mixer.is_present else "ffn_norm", "attn_norm.weight", hidden_size)
    mixer.pick_weights(picker, hidden_size)
    if model.output_norms:
        picker.vector("mixer_out_norm", "post_attention_norm.weight", hidden_size)
        picker.vector("ffn_out_norm", "post_ffw_norm.weight", hidden_size)
    if mixer.is_present and feed_forward.is_present and model.has_input_norms:
        # Where there is only one norm between the two blocks, files name it after either.
        is_ffn_norm = model.output_norms or picker.has("ffn_norm.weight")
        picker.vector("ffn_norm", "ffn_norm.weight" if is_ffn_norm else "post_attention_norm.weight", hidden_size)
    feed_forward.pick_weights(picker, hidden_size)
    if model.per_layer_input_size:
        picker.matrices("input_gate", hidden_size, {"inp_gate": model.per_layer_input_size}, role=WeightRole.GATE)
        picker.matrices("input_out", model.per_layer_input_size, {"proj": hidden_size}, role=WeightRole.GATE)
        picker.vector("input_out_norm", "post_norm.weight", hidden_size)
    if model.output_scales:
        picker.vector("output_scale", "layer_output_scale.weight", 1)
    return picker.weights
