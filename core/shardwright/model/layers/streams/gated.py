"""Qwen's gated residual, a kind of hyper-connection: its sizes and its weights."""

from dataclasses import dataclass

from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.streams.base import BlockName, HyperConnection
from shardwright.model.storage import WeightRole
from shardwright.model.tensor_parallel.cropping import with_rows

_MODULES = {"hc_attn": "attn_hyper_connection", "hc_ffn": "mlp_hyper_connection", "output_hc": "hyper_connection_mixer"}
_TENSORS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}


@dataclass(frozen=True)
class GatedResidual(HyperConnection):
    """A block reads the mean of the normalized streams, each value gated, and adds its output to each with a factor."""

    streams: int
    rank: int  # of the two matrices that make the gates

    replaces_norms = True
    safetensors_names = {
        f"{module}_{tensor}": (f"{stored_module}.{stored_tensor}",)
        for module, stored_module in _MODULES.items()
        for tensor, stored_tensor in _TENSORS.items()
    }

    def pick_weights(self, picker: WeightPicker, hidden_size: int, block: BlockName) -> None:
        name, width = f"hc_{block}", self.streams * hidden_size
        down, inject = f"{name}_down", f"{name}_inject"
        if picker.has(f"{name}_down_inject.weight"):
            picker.matrices(down, width, {f"{name}_down_inject": self.rank + self.streams}, role=WeightRole.SENSITIVE)
            both = picker.weights[down]
            picker.weights[down] = with_rows(both, [range(self.rank)])
            picker.weights[inject] = with_rows(both, [range(self.rank, self.rank + self.streams)])
            picker.weights[f"{inject}.bias"] = ()
        else:
            picker.matrices(down, width, {down: self.rank}, role=WeightRole.SENSITIVE)
            picker.matrices(inject, width, {inject: self.streams}, role=WeightRole.GATE)
        self._pick_norm_and_up(picker, name, width)

    def pick_collapse_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        width = self.streams * hidden_size
        picker.matrices("output_hc_down", width, {"output_hc_down": self.rank}, role=WeightRole.SENSITIVE)
        self._pick_norm_and_up(picker, "output_hc", width)

    def _pick_norm_and_up(self, picker: WeightPicker, name: str, width: int) -> None:
        picker.grouped_vector(f"{name}_norm", f"{name}_norm.weight", self.streams, width // self.streams)
        picker.matrices(f"{name}_up", self.rank, {f"{name}_up": width}, role=WeightRole.SENSITIVE)

    def working_values(self, hidden_size: int) -> int:
        # The shard's input, the streams, their normalized form, the gates, and what is added.
        return 5 * self.streams * hidden_size
