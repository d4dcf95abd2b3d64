"""A Llama-style decoder whose attention heads, MLP and vocabulary are sharded over the ranks."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from collectives import Collectives
from torch import Tensor
from torch.nn.functional import silu

# Returns one whole tensor of a checkpoint, given its name and shape.
Weights = Callable[[str, tuple[int, ...]], Tensor]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    # For one row, OpenBLAS's matrix product is five times slower than its vector product.
    return torch.mv(weight, x[0])[None] if x.is_cpu and len(x) == 1 else x @ weight.T


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocabulary: int
    head_size: int
    epsilon: float = 1e-5
    rope_theta: float = 10000.0
    tied: bool = True

    @staticmethod
    def read(path: Path) -> "Config":
        values = json.loads(path.read_text())
        rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
        if (
            values["model_type"] != "llama"
            or values["hidden_act"] != "silu"
            or rope.get("rope_type", rope.get("type", "default")) != "default"
            or values.get("attention_bias")
            or values.get("mlp_bias")
        ):
            raise SystemExit("the model must be a Llama with no biases and no RoPE scaling")
        hidden, heads = values["hidden_size"], values["num_attention_heads"]
        return Config(
            layers=values["num_hidden_layers"],
            hidden=hidden,
            heads=heads,
            kv_heads=values.get("num_key_value_heads", heads),
            mlp=values["intermediate_size"],
            vocabulary=values["vocab_size"],
            head_size=values.get("head_dim") or hidden // heads,
            epsilon=values["rms_norm_eps"],
            rope_theta=(values | rope).get("rope_theta", 10000.0),
            tied=values.get("tie_word_embeddings", False),
        )


@dataclass(frozen=True)
class Layer:
    qkv: Tensor
    attention_out: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    next_norm: Tensor  # The next layer's first norm, which is fused with this layer's last sum.
    keys: Tensor
    values: Tensor


class Shard:
    """One rank's part of the model, and its cache for one sequence of `length` tokens."""

    def __init__(
        self, config: Config, weights: Weights, rank: int, ranks: int, length: int
    ) -> None:
        if ranks > config.heads:
            raise SystemExit(f"the model has {config.heads} heads, too few for {ranks} ranks")
        self.config, self._weights = config, weights

        def share(count: int) -> range:
            return range(count * rank // ranks, count * (rank + 1) // ranks)

        # Shares need not be equal. A key-value head goes to each rank that has one of its queries.
        self.heads, self.units = share(config.heads), share(config.mlp)
        needed = [head // (config.heads // config.kv_heads) for head in self.heads]
        self.kv_heads = range(needed[0], needed[-1] + 1)
        even = len({needed.count(head) for head in self.kv_heads}) == 1
        self.cache_heads = len(self.kv_heads if even else self.heads)

        table = (config.vocabulary, config.hidden)
        self.embedding = weights("model.embed_tokens.weight", table)
        self.words = share(config.vocabulary)
        head = self.embedding if config.tied else weights("lm_head.weight", table)
        self.output = head[self.words.start : self.words.stop]
        self.device = self.embedding.device
        # Where a rank's groups differ in size, each query head gets its own copy in the cache.
        self.copies = None if even else torch.tensor(needed, device=self.device) - needed[0]

        self.first_norm = weights("model.layers.0.input_layernorm.weight", (config.hidden,))
        self.layers = [self._load_layer(index, length) for index in range(config.layers)]
        self.slots = torch.arange(length, device=self.device)
        exponents = torch.arange(0, config.head_size, 2, device=self.device) / config.head_size
        angles = self.slots[:, None, None] / config.rope_theta**exponents
        self.cos = torch.cat((angles.cos(), angles.cos()), -1).to(self.embedding.dtype)
        self.sin = torch.cat((-angles.sin(), angles.sin()), -1).to(self.embedding.dtype)

    def _load_layer(self, index: int, length: int) -> Layer:
        config, prefix = self.config, f"model.layers.{index}."
        size, hidden = config.head_size, config.hidden

        def part(name: str, dimension: int, count: int, own: range, width: int = 1) -> Tensor:
            shape = (hidden, count * width) if dimension else (count * width, hidden)
            whole = self._weights(f"{prefix}{name}_proj.weight", shape)
            return whole.narrow(dimension, own.start * width, len(own) * width).contiguous()

        qkv = [part("self_attn.q", 0, config.heads, self.heads, size)]
        qkv += [part(f"self_attn.{x}", 0, config.kv_heads, self.kv_heads, size) for x in "kv"]
        gate_up = [part(f"mlp.{x}", 0, config.mlp, self.units) for x in ("gate", "up")]
        last = index + 1 == config.layers
        next_norm = "model.norm" if last else f"model.layers.{index + 1}.input_layernorm"
        return Layer(
            qkv=torch.cat(qkv),
            attention_out=part("self_attn.o", 1, config.heads, self.heads, size),
            mlp_norm=self._weights(f"{prefix}post_attention_layernorm.weight", (hidden,)),
            gate_up=torch.cat(gate_up),
            down=part("mlp.down", 1, config.mlp, self.units),
            next_norm=self._weights(f"{next_norm}.weight", (hidden,)),
            keys=self.embedding.new_zeros(self.cache_heads, length, size),
            values=self.embedding.new_zeros(self.cache_heads, length, size),
        )

    def next_token(self, tokens: Tensor, positions: Tensor, ranks: Collectives) -> Tensor:
        """Feeds `tokens` at `positions`, and returns the likeliest next one, with shape [1].

        Nothing here reads a tensor on the host, so a CUDA graph can capture it.
        """
        epsilon = self.config.epsilon
        rotation = self.cos[positions], self.sin[positions]
        mask = torch.where(self.slots > positions[:, None], -torch.inf, 0).to(self.embedding.dtype)
        mask = mask.repeat(len(self.heads) // self.cache_heads, 1)
        residual = self.embedding[tokens]
        x = torch.rms_norm(residual, self.first_norm.shape, self.first_norm, epsilon)
        for layer in self.layers:
            x = linear(self._attend(layer, x, positions, rotation, mask), layer.attention_out)
            x, residual = ranks.sum_and_norm(x, residual, layer.mlp_norm, epsilon)
            gate, up = linear(x, layer.gate_up).chunk(2, -1)
            x = linear(silu(gate) * up, layer.down)
            x, residual = ranks.sum_and_norm(x, residual, layer.next_norm, epsilon)
        score, word = linear(x[-1:], self.output).max(-1)
        offers = ranks.gather(torch.stack((score.float(), (word + self.words.start).float()), -1))
        return offers[:, 1].gather(0, offers[:, 0].argmax(0, keepdim=True)).long()

    def _attend(
        self, layer: Layer, x: Tensor, positions: Tensor, rotation: tuple[Tensor, ...], mask: Tensor
    ) -> Tensor:
        size, heads, kv_heads = self.config.head_size, len(self.heads), len(self.kv_heads)
        qk, v = linear(x, layer.qkv).view(len(x), -1, size).split((heads + kv_heads, kv_heads), 1)
        qk = torch.addcmul(qk * rotation[0], qk.roll(size // 2, -1), rotation[1])
        q, k = qk.split((heads, kv_heads), 1)
        for cache, new in ((layer.keys, k), (layer.values, v)):
            own = new if self.copies is None else new.index_select(1, self.copies)
            cache.index_copy_(1, positions, own.transpose(0, 1))
        q = q.transpose(0, 1).reshape(self.cache_heads, -1, size)
        scores = torch.baddbmm(mask, q, layer.keys.transpose(1, 2), alpha=size**-0.5)
        mixed = torch.bmm(scores.softmax(-1), layer.values)
        return mixed.view(heads, len(x), size).transpose(0, 1).reshape(len(x), -1)
