"""Tensor-parallel greedy text generation. Start it with torchrun or `allfold run`."""

import argparse
import datetime
import json
import os
import statistics
import time
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from collectives import Collectives, Fused, TorchDistributed, Unfused
from llama import Config, Shard, Weights
from torch import Tensor

import allfold

RANDOM_PROMPT = list(range(1, 9))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--random", metavar="LAYERS,HIDDEN,HEADS,KV_HEADS,MLP,VOCABULARY", help="random weights")
    add("--prompt", default="Explain in three sentences why the sky is blue.")
    add("--tokens", type=int, default=64, help="how many to generate")
    add(
        "--collective",
        nargs="+",
        choices=["allfold", "allfold-unfused", "torch"],
        default=["allfold"],
        help="several take turns; torch is torch.distributed",
    )
    add("--repeats", type=int, default=1, help="timed runs of each; the median is printed")
    add("--device", choices=["auto", "cpu"], default="auto")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="CPU: float32, GPU: bfloat16")
    add("--eager", action="store_true", help="on a GPU, do not capture the decode step")
    add("--timeout", type=float, default=300, help="seconds to wait for a rank")
    add("--json", action="store_true", help="print the tokens and rates as JSON")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.repeats < 1:
        parser.error("--tokens must be at least 2, and --repeats at least 1")
    return arguments


def random_model(shape: str, device: torch.device, dtype: torch.dtype) -> tuple[Config, Weights]:
    layers, hidden, heads, kv_heads, mlp, vocabulary = map(int, shape.split(","))

    def weights(name: str, size: tuple[int, ...]) -> Tensor:
        if len(size) == 1:
            return torch.ones(size, device=device, dtype=dtype)
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        return (torch.randn(size, generator=generator, device=device) / size[1] ** 0.5).to(dtype)

    config = Config(layers, hidden, heads, kv_heads, mlp, vocabulary, hidden // heads, tied=False)
    return config, weights


def stored_model(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Config, Weights]:
    from huggingface_hub import snapshot_download
    from safetensors import safe_open

    patterns = ["config.json", "model*.safetensors"]
    folder = Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=patterns))
    files = [safe_open(path, "pt") for path in folder.glob("model*.safetensors")]
    where = {key: file for file in files for key in file.keys()}  # noqa: SIM118
    config = Config.read(folder / "config.json")
    return config, lambda key, _: where[key].get_tensor(key).to(device, dtype)


def encode(model: str, prompt: str) -> tuple[Any, list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    if not tokenizer.chat_template:
        return tokenizer, tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer, tokenizer.encode(text, add_special_tokens=False)


class Decoder:
    """Extends one sequence. Its state is on the device, so the host never waits between tokens."""

    def __init__(self, model: Shard, ranks: Collectives, comm: allfold.Communicator) -> None:
        self.model, self.ranks, self.comm = model, ranks, comm
        self.tokens = torch.zeros(len(model.slots), dtype=torch.long, device=model.device)
        self.position = self.tokens.new_zeros(1)
        self.graph: torch.cuda.CUDAGraph | None = None

    def step(self) -> None:
        token = self.model.next_token(self.tokens[self.position], self.position, self.ranks)
        self.position += 1
        self.tokens.index_copy_(0, self.position, token)

    def capture(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        # thread_local lets the watchdog thread of PyTorch's NCCL go on polling.
        with self.comm.capture(), torch.cuda.graph(self.graph, capture_error_mode="thread_local"):
            self.step()

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], float]:
        """Returns `count` tokens, and the tokens per second after the first."""
        start = len(prompt)
        self.tokens[:start] = torch.tensor(prompt)
        first = self.model.next_token(self.tokens[:start], self.model.slots[:start], self.ranks)
        self.tokens[start : start + 1] = first
        self.position.fill_(start)
        self.comm.barrier()
        self.comm.wait()
        step = self.step if self.graph is None else self.graph.replay
        began = time.perf_counter()
        for _ in range(count - 1):
            step()
        self.comm.wait()  # On a GPU, this is where a failed rank shows.
        rate = (count - 1) / (time.perf_counter() - began)
        return self.tokens[start : start + count].tolist(), rate


@torch.inference_mode()
def run(arguments: argparse.Namespace, comm: allfold.Communicator) -> None:
    device = torch.device(comm.device)
    dtype = getattr(torch, arguments.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    if arguments.random:
        tokenizer, prompt = None, RANDOM_PROMPT
        config, weights = random_model(arguments.random, device, dtype)
    else:
        tokenizer, prompt = encode(arguments.model, arguments.prompt)
        config, weights = stored_model(arguments.model, device, dtype)
    model = Shard(config, weights, comm.rank, comm.world_size, len(prompt) + arguments.tokens)

    kinds: dict[str, Collectives] = {
        "allfold": Fused(comm),
        "allfold-unfused": Unfused(comm),
        "torch": TorchDistributed(),
    }
    decoders = {name: Decoder(model, kinds[name], comm) for name in arguments.collective}
    for decoder in decoders.values():
        decoder.generate(prompt[:2], 2)  # Libraries set themselves up on first use.
        if device.type == "cuda" and not arguments.eager:
            decoder.capture()
    turns = [
        {name: decoder.generate(prompt, arguments.tokens) for name, decoder in decoders.items()}
        for _ in range(arguments.repeats)
    ]
    comm.clear_captures()
    if comm.rank == 0:
        tokens = {name: turns[-1][name][0] for name in decoders}
        rates = {name: [turn[name][1] for turn in turns] for name in decoders}
        if arguments.json:
            print(json.dumps({"prompt": prompt, "tokens": tokens, "tokens_per_second": rates}))
        else:
            show(tokenizer, tokens[arguments.collective[0]], rates)


def show(tokenizer: Any, tokens: list[int], rates: dict[str, list[float]]) -> None:
    if tokenizer is not None:
        end = tokenizer.eos_token_id
        print(tokenizer.decode(tokens[: tokens.index(end)] if end in tokens else tokens))
    for name, runs in rates.items():
        spread = f" (from {min(runs):.1f} to {max(runs):.1f})" if len(runs) > 1 else ""
        print(f"{name}: {statistics.median(runs):.1f} tokens/s{spread}")


def main() -> None:
    arguments = parse_arguments()
    on_gpu = arguments.device == "auto" and torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    with allfold.Communicator.from_env(device=device, timeout=arguments.timeout) as comm:
        if on_gpu:
            torch.cuda.set_device(comm.device)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // comm.world_size))
        if "torch" in arguments.collective:
            timeout = datetime.timedelta(seconds=arguments.timeout)
            dist.init_process_group("nccl" if on_gpu else "gloo", timeout=timeout)
        run(arguments, comm)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
