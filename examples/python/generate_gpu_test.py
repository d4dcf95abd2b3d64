"""The generation example's captured decode step, against its eager one on a single rank."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_processes, skip_without_gpu

import allfold

SHAPE, TOKENS = "2,256,8,2,512,1000", 12
KINDS = ["allfold", "allfold-unfused", "torch"]


def sharded() -> dict[str, list[int]]:
    flags = [f"--random={SHAPE}", f"--tokens={TOKENS}", "--dtype=float32", "--timeout=20", "--json"]
    output, _ = run_processes(
        2,
        ["examples/python/generate.py", *flags, "--collective", *KINDS],
        timeout=240,
        # NCCL then accepts two ranks on one GPU, while allfold still sees one machine.
        environment=lambda rank: {"NCCL_HOSTID": f"host{rank}", "ALLFOLD_HOST_ID": "one"},
    )
    line = next(line for line in output.splitlines() if line.startswith('{"prompt"'))
    return json.loads(line)["tokens"]


def unsharded() -> list[int]:
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    from collectives import Unfused
    from generate import RANDOM_PROMPT, Decoder, random_model
    from llama import Shard

    config, weights = random_model(SHAPE, torch.device("cuda:0"), torch.float32)
    model = Shard(config, weights, 0, 1, len(RANDOM_PROMPT) + TOKENS)
    with allfold.Communicator(allfold.UniqueId.new(), 0, 1, device=0) as comm:
        return Decoder(model, Unfused(comm), comm).generate(RANDOM_PROMPT, TOKENS)[0]


def test_captured_decoding_on_two_ranks() -> None:
    skip_without_gpu()
    with ThreadPoolExecutor() as pool:
        tokens = pool.submit(sharded)
        expected = unsharded()
    assert len(set(expected)) > 3
    assert tokens.result() == dict.fromkeys(KINDS, expected)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
