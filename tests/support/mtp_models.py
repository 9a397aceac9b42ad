"""Small random models with a layer for multi-token prediction, which transformers builds and runs."""

import json
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpModel

from tests.support import architectures, ggufs

_OWN_NAMES = {"eh_proj": "eh_proj", "enorm": "enorm", "hnorm": "hnorm", "post_norm": "shared_head.norm"}
_QWEN_NAMES = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "post_norm": "norm"}


@dataclass
class SavedMtp:
    """A checkpoint with its MTP layer under the names that it is published with."""

    folder: Path
    model: transformers.PreTrainedModel
    mtp: MtpModel

    @torch.no_grad()
    def draft_logits(self, accepted, drafts):
        """Return the logits before each draft token and after the last. The layer goes on from its own output."""
        hidden = self.model.get_decoder()(input_ids=torch.tensor([accepted[:-1]]), use_cache=False).last_hidden_state
        rows = []
        for count in range(len(drafts) + 1):
            ids = torch.tensor([accepted[1:] + drafts[:count]])
            output = self.mtp.forward_layer(0, hidden, torch.arange(1, ids.shape[1] + 1)[None], None, input_ids=ids)
            rows.append(self.mtp.shared_head(output[0, -1]))
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
        return torch.stack(rows).numpy()

    def as_gguf(self, other):
        """llama.cpp's converter stores the layer as one more block, whatever its names were."""
        other.mkdir()
        config = json.loads((self.folder / "config.json").read_text())
        text = config.get("text_config", config)
        layers = text["num_hidden_layers"]
        text["num_hidden_layers"] += 1
        prefix = f"model.layers.{layers}."
        for key in {"layer_types", "mlp_layer_types"} & text.keys():
            text[key].append(text[key][-1])
        (other / "config.json").write_text(json.dumps(config))
        tensors = safetensors.torch.load_file(self.folder / "model.safetensors")
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(("mtp.", prefix))}
        own_names = {module: f"blk.{layers}.nextn.{name.replace('.', '_')}" for module, name in _OWN_NAMES.items()}
        tensors |= _named(self.mtp, prefix, own_names)
        safetensors.torch.save_file(tensors, other / "model.safetensors")
        return ggufs.convert(other, other / "model.gguf", keys={".nextn_predict_layers": 1})


def save(name, folder, logit_scale=1):
    model = architectures.build(architectures.CASES[name])
    text = model.config.get_text_config()
    model.lm_head.weight.data *= logit_scale
    model.save_pretrained(folder)
    text.num_mtp_layers = 1
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := getattr(text, key, None):
            setattr(text, f"mtp_{key}", kinds[-1:])
    mtp = MtpModel(model, 1).eval()
    generator = torch.Generator().manual_seed(1)
    for tensor_name, tensor in mtp.layers.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        tensor.copy_(tensor + 0.15 * noise if "norm" in tensor_name else 0.1 * noise)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    if name.startswith("qwen"):
        tensors |= _named(mtp, "mtp.layers.0.", {module: f"mtp.{own}" for module, own in _QWEN_NAMES.items()})
    else:
        prefix = f"model.layers.{text.num_hidden_layers}."
        tensors |= _named(mtp, prefix, {module: prefix + own for module, own in _OWN_NAMES.items()})
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return SavedMtp(folder, model, mtp)


def _named(mtp, prefix, own_names):
    """Return its tensors: the decoder layer's under `prefix`, with each expert apart, and the rest by `own_names`."""
    tensors = {}
    for name, tensor in mtp.layers[0].state_dict().items():
        module, _, rest = name.partition(".")
        if module != "mtp_block":
            tensors[f"{own_names[module]}.{rest}"] = tensor
        elif rest.startswith("mlp.experts."):
            for index, expert in enumerate(tensor):
                parts = {"down": expert} if "down" in rest else dict(zip(("gate", "up"), expert.chunk(2), strict=True))
                tensors |= {f"{prefix}mlp.experts.{index}.{part}_proj.weight": rows for part, rows in parts.items()}
        else:
            tensors[prefix + rest] = tensor
    return {name: tensor.clone() for name, tensor in tensors.items()}
