"""The architectures that can be run, a file for each."""

from shardwright.model.architectures.deepseek.deepseek_v3 import DeepseekV3
from shardwright.model.architectures.deepseek.deepseek_v4 import DeepseekV4
from shardwright.model.architectures.gemma3 import Gemma3
from shardwright.model.architectures.gemma4 import Gemma4, Gemma4Unified
from shardwright.model.architectures.glm.glm4_moe import Glm4Moe
from shardwright.model.architectures.glm.glm4_moe_lite import Glm4MoeLite
from shardwright.model.architectures.glm.glm5_next import Glm5Next
from shardwright.model.architectures.gpt_oss import GptOss
from shardwright.model.architectures.granite import Granite
from shardwright.model.architectures.llama import Llama
from shardwright.model.architectures.minimax_m2 import MiniMaxM2
from shardwright.model.architectures.mistral import Ministral3, Mistral, Mixtral
from shardwright.model.architectures.mistral4 import Mistral4
from shardwright.model.architectures.nemotron_h import NemotronH
from shardwright.model.architectures.phi3 import Phi3
from shardwright.model.architectures.qwen.qwen2 import Qwen2
from shardwright.model.architectures.qwen.qwen3 import Qwen3
from shardwright.model.architectures.qwen.qwen3_5 import Qwen35, Qwen35Moe
from shardwright.model.architectures.qwen.qwen3_moe import Qwen3Moe
from shardwright.model.architectures.qwen.qwen3_next import Qwen3Next
from shardwright.model.architectures.qwen.qwen3_vl import Qwen3Vl, Qwen3VlMoe
from shardwright.model.architectures.qwen.qwen4_exp import Qwen4Exp
from shardwright.model.settings import ModelSettings

ARCHITECTURES: tuple[type[ModelSettings], ...] = (
    Llama,
    Mistral,
    Ministral3,
    Mixtral,
    Mistral4,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Vl,
    Qwen3VlMoe,
    Qwen3Next,
    Qwen35,
    Qwen35Moe,
    Qwen4Exp,
    Gemma3,
    Gemma4,
    Gemma4Unified,
    Phi3,
    GptOss,
    Granite,
    NemotronH,
    Glm4Moe,
    Glm4MoeLite,
    Glm5Next,
    DeepseekV3,
    DeepseekV4,
    MiniMaxM2,
)
