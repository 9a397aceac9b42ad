"""The weights that a blueprint calls for, under the names that the worker's graphs know them by."""

from itertools import groupby

from shardwright.model.blueprint import Attention, Blueprint, DeltaNet, Experts, Mlp
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.storage import ModuleWeights, Weight, WeightPiece, WeightRole


class _Picker:
    def __init__(self, catalog: TensorCatalog, prefix: str = "") -> None:
        self.part: ModuleWeights = {}
        self.catalog, self.prefix = catalog, prefix

    def has(self, name: str) -> bool:
        return self.catalog.find(self.prefix + name) is not None

    def vector(self, slot: str, name: str, columns: int, rows: int = 1) -> None:
        pieces = self.catalog.take(self.prefix + name, (rows, columns))
        self.part[slot] = (Weight(WeightRole.VECTOR, (columns, rows, 1), pieces),)

    def matrices(
        self,
        slot: str,
        columns: int,
        rows: dict[str, int],
        fused: str | None = None,
        bias: bool = False,
        role: WeightRole = WeightRole.MATRIX,
        experts: int = 0,
    ) -> None:
        """Matrices that take the same input. A file may hold them as one, called `fused`."""
        if fused and self._is_fused(fused, rows):
            rows = {fused: sum(rows.values())}
        stack = (experts,) if experts else ()
        taken = {name: self._take(f"{name}.weight", *stack, count, columns) for name, count in rows.items()}
        # One product is faster than several, but a tensor has one type, and each expert's rows must stay together.
        groups = [list(names) for _, names in groupby(rows, lambda name: name if experts else taken[name][0].kind)]
        weights, biases = [], []
        for names in groups:
            count = sum(rows[name] for name in names)
            pieces = tuple(piece for name in names for piece in taken[name])
            weights.append(Weight(role, (columns, count, experts or 1), pieces, bool(experts)))
            if bias:
                pieces = tuple(piece for name in names for piece in self._take(f"{name}.bias", *stack, rows[name]))
                biases.append(Weight(WeightRole.VECTOR, (count, experts or 1, 1), pieces))
        self.part |= {slot: tuple(weights), f"{slot}.bias": tuple(biases)}

    def _is_fused(self, fused: str, rows: dict[str, int]) -> bool:
        found = self.catalog.find(f"{self.prefix}{fused}.weight")
        # Phi-3's GGUF gives the whole the name of one half.
        return found is not None and (fused not in rows or found.shape[0] == sum(rows.values()))

    def _take(self, name: str, *shape: int) -> tuple[WeightPiece, ...]:
        return self.catalog.take(self.prefix + name, shape)


def embedding(model: Blueprint, catalog: TensorCatalog) -> ModuleWeights:
    pick = _Picker(catalog)
    pick.matrices("table", model.width, {"token_embd": model.vocab_size}, role=WeightRole.TABLE)
    if inputs := model.layer_inputs * len(model.layers):
        pick.matrices("layer_table", inputs, {"per_layer_token_embd": model.vocab_size}, role=WeightRole.TABLE)
        pick.matrices("layer_projection", model.width, {"per_layer_model_proj": inputs}, role=WeightRole.GATE)
        pick.vector("layer_norm", "per_layer_proj_norm.weight", model.layer_inputs)
    return pick.part


def head(model: Blueprint, catalog: TensorCatalog, may_be_tied: bool) -> ModuleWeights:
    pick = _Picker(catalog)
    pick.vector("norm", "output_norm.weight", model.width)
    name = "token_embd" if may_be_tied and not pick.has("output.weight") else "output"
    pick.matrices("table", model.width, {name: model.vocab_size}, role=WeightRole.TABLE)
    return pick.part


def layer(model: Blueprint, catalog: TensorCatalog, index: int) -> ModuleWeights:
    pick, width, this = _Picker(catalog, f"blk.{index}."), model.width, model.layers[index]
    pick.vector("mixer_norm", "attn_norm.weight", width)
    if isinstance(this.mixer, Attention):
        _attention(pick, width, this.mixer)
    else:
        _delta_net(pick, width, this.mixer)
    if model.output_norms:
        pick.vector("mixer_out_norm", "post_attention_norm.weight", width)
        pick.vector("feed_out_norm", "post_ffw_norm.weight", width)
    # Where there is only one norm between the two blocks, files name it after either.
    after_mixer = not model.output_norms and not pick.has("ffn_norm.weight")
    pick.vector("feed_norm", "post_attention_norm.weight" if after_mixer else "ffn_norm.weight", width)
    if this.mlp:
        _mlp(pick, width, this.mlp)
    if this.experts:
        _experts(pick, width, this.experts)
    if this.mlp and this.experts:
        pick.vector("mlp_out_norm", "post_ffw_norm_1.weight", width)
        pick.vector("experts_norm", "pre_ffw_norm_2.weight", width)
        pick.vector("experts_out_norm", "post_ffw_norm_2.weight", width)
        pick.vector("router_norm", "ffn_gate_inp.scale", width)
        pick.vector("expert_scales", "ffn_down_exps.scale", 1, this.experts.count)
    if model.layer_inputs:
        pick.matrices("input_gate", width, {"inp_gate": model.layer_inputs}, role=WeightRole.GATE)
        pick.matrices("input_out", model.layer_inputs, {"proj": width}, role=WeightRole.GATE)
        pick.vector("input_out_norm", "post_norm.weight", width)
    if model.output_scales:
        pick.vector("scale", "layer_output_scale.weight", 1)
    return pick.part


def _attention(pick: _Picker, width: int, attention: Attention) -> None:
    rows = {"attn_q": attention.query_width * (2 if attention.gated else 1)}
    if attention.reads is None:
        rows |= dict.fromkeys(["attn_k"] if attention.keys_are_values else ["attn_k", "attn_v"], attention.key_width)
    else:
        for unused in ("attn_k", "attn_v", "attn_k_norm"):
            pick.catalog.pass_over(f"{pick.prefix}{unused}.weight")
    pick.matrices("qkv", width, rows, "attn_qkv", attention.bias)
    pick.matrices("out", attention.query_width, {"attn_output": width}, bias=attention.out_bias)
    if attention.head_norms:
        pick.vector("query_norm", "attn_q_norm.weight", attention.head_dim)
    if attention.head_norms and attention.reads is None:
        pick.vector("key_norm", "attn_k_norm.weight", attention.head_dim)
    if attention.sinks:
        pick.vector("sinks", "attn_sinks.weight", attention.heads)


def _delta_net(pick: _Picker, width: int, net: DeltaNet) -> None:
    pick.matrices("qkv_gate", width, {"attn_qkv": net.mixed_width, "attn_gate": net.value_width}, "attn_qkv_gate")
    rates = {"ssm_beta": net.value_heads, "ssm_alpha": net.value_heads}
    pick.matrices("rates", width, rates, "ssm_beta_alpha", role=WeightRole.GATE)
    pick.vector("kernel", "ssm_conv1d.weight", net.kernel, net.mixed_width)
    pick.vector("step_bias", "ssm_dt.bias", net.value_heads)
    pick.vector("decay", "ssm_a", net.value_heads)
    pick.vector("value_norm", "ssm_norm.weight", net.head_dim)
    pick.matrices("out", net.value_width, {"ssm_out": width})


def _mlp(pick: _Picker, width: int, mlp: Mlp) -> None:
    pick.matrices("gate_up", width, {"ffn_gate": mlp.width, "ffn_up": mlp.width}, "ffn_up", mlp.bias)
    pick.matrices("down", mlp.width, {"ffn_down": width}, bias=mlp.bias)


def _experts(pick: _Picker, width: int, experts: Experts) -> None:
    count, bias = experts.count, experts.bias
    pick.matrices("router", width, {"ffn_gate_inp": count}, bias=bias, role=WeightRole.GATE)
    rows = {"ffn_gate_exps": experts.width, "ffn_up_exps": experts.width}
    if experts.alternating:
        rows = {"ffn_gate_up_exps": 2 * experts.width}
    pick.matrices("experts_gate_up", width, rows, "ffn_gate_up_exps", bias, experts=count)
    pick.matrices("experts_down", experts.width, {"ffn_down_exps": width}, bias=bias, experts=count)
    if experts.shared:
        pick.matrices("shared_router", width, {"ffn_gate_inp_shexp": 1}, role=WeightRole.GATE)
        pick.matrices("gate_up", width, {"ffn_gate_shexp": experts.shared, "ffn_up_shexp": experts.shared})
        pick.matrices("down", experts.shared, {"ffn_down_shexp": width})
