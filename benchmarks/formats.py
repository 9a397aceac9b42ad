"""GGUF files that llama.cpp's own tools made. Arguments: the folders of its programs and of its source."""

import shutil
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import transformers

from benchmarks.common import finish, report
from benchmarks.llama_cpp import LlamaCpp
from shardwright.api.plan import ModelRef
from shardwright.model.formats.gguf import read_gguf
from shardwright.sources import open_source
from shardwright_gateway.model import load_model
from shardwright_gateway.tokenizer.gguf.vocabulary import tokenizer_from_gguf
from tests.support import architectures, models, vocabularies
from tests.support.engine import kl_divergence, logits
from tests.support.local import serve
from tests.support.manifests import manifest
from tests.worker.test_accuracy import TEXT, reference

NEARNESS = 1.1
_QWEN_VOCABULARIES = {"qwen2": "qwen2"} | dict.fromkeys(
    ("qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text"), "qwen35"
)


def smollm(llama, folder):
    original = models.download()
    ids = transformers.AutoTokenizer.from_pretrained(original).encode(TEXT + Path(architectures.__file__).read_text())
    ids = ids[:512]
    expected = reference(original, ids)
    files = {"F16": llama.convert(original, folder / "F16.gguf")}
    files |= {kind: llama.quantize(files["F16"], folder / f"{kind}.gguf", kind) for kind in ("Q8_0", "Q4_0", "Q4_K_M")}
    files["Q4_K_M in parts"] = llama.split(files["Q4_K_M"], folder / "parts")[0]
    for name, file in files.items():
        ours = kl_divergence(expected, logits(file, ids, (10, 20), decoded=0, step=16))
        theirs = kl_divergence(expected, llama.logits(file, ids, step=16))
        with serve(manifest(f"file://{file}", placement={"shardCount": 3})) as served:
            answer = served.chat("What is the capital of France?", max_tokens=20).choices[0].message.content
        figure = f"{ours:.3g} and {theirs:.3g}: {ours / theirs:.2f}; {answer!r}"
        report(f"SmolLM2 {name}: KL, ours and llama.cpp's", figure, ours <= NEARNESS * theirs and "Paris" in answer)


def add_tokenizer(llama, case, folder):
    """Save a tokenizer that the converter accepts for the architecture, and return its size."""
    folder.mkdir()
    if family := _QWEN_VOCABULARIES.get(case.model_type):
        # transformers gives these their own pre-tokenizer, and the converter knows that only with their vocabulary.
        with closing(open_source(ModelRef(source=f"file://{llama.source}/models/ggml-vocab-{family}.gguf"))) as source:
            tokenizer = tokenizer_from_gguf(family, read_gguf(source, source.file, True).metadata)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        return max(tokenizer.get_vocab().values()) + 2
    if case.model_type.startswith("glm"):  # the converter looks these up
        tokenizer = transformers.AutoTokenizer.from_pretrained(models.download())
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"], special_tokens=True)
        tokenizer.save_pretrained(folder)
        return len(tokenizer)
    if not case.model_type.startswith("gemma"):
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(models.download() / name, folder)
        return 49152
    pieces = vocabularies.train_sentencepiece()
    if case.model_type == "gemma3_text":
        (folder / "tokenizer.model").write_bytes(pieces.serialized_model_proto())
    else:
        tokenizer = tokenizer_from_gguf("", vocabularies.header_of_sentencepiece(pieces, add_space_prefix=False))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return len(pieces)


def widened(file, out):
    """Copy a GGUF with its quantized tensors as F32, so that no product rounds its input."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(out, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        data = tensor.data
        writer.add_tensor(tensor.name, gguf.dequantize(data, tensor.tensor_type) if data.dtype == np.uint8 else data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def converted_as_published(llama, name, case, folder):
    """The converter takes DeepSeek V4 only with MXFP4 experts, and makes Q8_0 of FP8. transformers gets those values.

    Products with such types round their inputs, which would hide a small misreading. So the file also runs as F32.
    """
    case = replace(case, settings=case.settings | {"vocab_size": add_tokenizer(llama, case, folder)})
    expected = architectures.save_as_deepseek_does(case, folder, as_held=True)
    file = llama.convert(folder, folder / "model.gguf", "f32")
    exact = logits(widened(file, folder / "widened.gguf"), architectures.IDS, [2])
    architectures.assert_matches(expected, exact)
    report(f"{name} as F32: median error of the logits", f"{np.median(architectures.errors(expected, exact)):.4f}")
    found = logits(file, architectures.IDS, [2])
    error = np.median(architectures.errors(expected, found))
    apart = architectures.errors(logits(folder, architectures.IDS), found).max()
    figure = f"{error:.4f}, and at most {apart:.2g} from its safetensors"
    report(f"{name}: median error of the logits", figure, error < 0.05 and apart < 0.001)


def converted(llama, name, case, folder):
    size = add_tokenizer(llama, case, folder)
    sizes = {key: size for key in ("vocab_size", "vocab_size_per_layer_input") if key in case.settings}
    case = replace(case, settings=case.settings | sizes | {"vocab_size": size})
    expected = architectures.save(case, folder)
    if case.model_type == "qwen3_vl_moe_text":
        folder = architectures.with_experts_transposed(folder, folder.with_name(f"{name}-as-published"))
    has_mtp = case.model_type.startswith(("qwen3_5", "qwen3_next", "qwen4_exp", "glm4_moe"))
    options = ["--no-mtp"] if has_mtp else []  # transformers writes no MTP layers
    file = llama.convert(folder, folder / "model.gguf", "f32", *options)
    found = logits(file, architectures.IDS, [2])
    architectures.assert_matches(expected, found)
    assert load_model(ModelRef(source=f"file://{file}")).tokenizer.encode("Hello").ids
    report(f"{name}: median error of the logits", f"{np.median(architectures.errors(expected, found)):.4f}")


def main(tools, source, *names):
    llama = LlamaCpp(tools, source)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        if not names or "smollm" in names:
            smollm(llama, Path(folder))
        for name, case in architectures.CASES.items():
            if case.in_gguf and (not names or name in names):
                try:
                    check = converted_as_published if name == "deepseek-v4" else converted
                    check(llama, name, case, Path(folder, name))
                except Exception as error:
                    report(name, f"{type(error).__name__}: {str(error)[-400:]}", False)
    finish()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
