"""Downloads SmolLM2-360M-Instruct and writes it as GGUF, without PyTorch: convert.py OUTPUT"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
CANNOT_DOWNLOAD = 3


def download(name: str) -> bytes:
    try:
        return Path(hf_hub_download(REPOSITORY, name)).read_bytes()
    except Exception as error:  # the hub's client raises many kinds, and all mean the same here
        print(f"cannot download {name} of {REPOSITORY}: {error}", file=sys.stderr)
        sys.exit(CANNOT_DOWNLOAD)


def write_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def write_vocabulary(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def tensors(weights: bytes, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in sorted(safetensors.deserialize(weights)):
        if stored["dtype"] != "BF16":
            raise ValueError(f"{name} is {stored['dtype']}, not BF16")
        # numpy has no bfloat16, which is the upper half of a float32.
        values = (np.frombuffer(stored["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
        values = values.reshape(stored["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            values = values[paired_rows(len(values), head_size)]
        yield names.get_name(name, try_suffixes=(".weight",)), values


def paired_rows(rows: int, head_size: int) -> list[int]:
    """Rotary embedding turns row i of a head with row i + half in these weights, but neighbours in llama.cpp."""
    half = head_size // 2
    return [head + row + offset for head in range(0, rows, head_size) for row in range(half) for offset in (0, half)]


def main(output: Path) -> None:
    config, tokenizer = json.loads(download("config.json")), json.loads(download("tokenizer.json"))
    unfinished = output.with_suffix(".partial")
    writer = gguf.GGUFWriter(unfinished, "llama")
    write_shape(writer, config)
    write_vocabulary(writer, config, tokenizer)
    for name, values in tensors(download("model.safetensors"), config):
        kind = gguf.GGMLQuantizationType.Q8_0 if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
