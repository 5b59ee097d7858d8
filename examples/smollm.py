"""SmolLM2-135M-Instruct in NumPy: all of it but the cache and attention."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401 (teaches NumPy the checkpoint's bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import portakern as pk

Array: TypeAlias = NDArray[Any]
# It takes a layer's number, and its new q, k and v as (..., tokens, heads, dim).
Attend: TypeAlias = Callable[[int, Array, Array, Array], Array]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def download() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=FILES))


def load_tokenizer(folder: Path) -> Tokenizer:
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


class Model:
    def __init__(self, folder: Path) -> None:
        self.config = json.loads((folder / "config.json").read_bytes())
        # BLAS multiplies a few rows by a matrix faster if it is stored by columns.
        self.weights = {
            re.sub(r"^model\.|\.weight$", "", name): x.astype(np.float32, order="F")
            for name, x in load_file(folder / "model.safetensors").items()
        }
        self.layers = self.config["num_hidden_layers"]
        self.kv_heads = self.config["num_key_value_heads"]
        self.head_dim = self.config["hidden_size"] // self.config["num_attention_heads"]
        self.cos, self.sin = pk.rope_tables_from_config(
            self.config, self.config["max_position_embeddings"]
        )

    def hidden_states(self, tokens: Array, positions: Array, attend: Attend) -> Array:
        tables = self.cos[positions], self.sin[positions]
        x: Array = self.weights["embed_tokens"][tokens]
        for i in range(self.layers):
            layer = f"layers.{i}"
            h = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (self.heads(h, f"{layer}.self_attn.{n}_proj") for n in "qkv")
            pk.rope(q, *tables, layout="bshd", out=q)
            pk.rope(k, *tables, layout="bshd", out=k)
            h = attend(i, q, k, v).reshape(x.shape)
            x += self.linear(h, f"{layer}.self_attn.o_proj")
            x += self.mlp(self.norm(x, f"{layer}.post_attention_layernorm"), layer)
        return self.norm(x, "norm")

    def logits(self, hidden: Array) -> Array:
        return self.linear(hidden, "embed_tokens")  # The model ties the two matrices.

    def linear(self, x: Array, name: str) -> Array:
        product: Array = x.reshape(-1, x.shape[-1]) @ self.weights[name].T
        return product.reshape(*x.shape[:-1], -1)

    def heads(self, x: Array, name: str) -> Array:
        y = self.linear(x, name)
        return y.reshape(*y.shape[:-1], -1, self.head_dim)

    def norm(self, x: Array, name: str) -> Array:
        mean_square = np.vecdot(x, x)[..., None] / x.shape[-1]
        y: Array = x / np.sqrt(mean_square + self.config["rms_norm_eps"])
        y *= self.weights[name]
        return y

    def mlp(self, x: Array, layer: str) -> Array:
        # SiLU(g) is h + h * tanh(h) for h = g / 2, which cannot overflow as exp can.
        half = self.linear(x, f"{layer}.mlp.gate_proj")
        half *= 0.5
        y = np.tanh(half)
        y += 1
        y *= half
        y *= self.linear(x, f"{layer}.mlp.up_proj")
        return self.linear(y, f"{layer}.mlp.down_proj")
