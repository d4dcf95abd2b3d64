"""The generation example against the unsharded model of transformers, on the CPU."""

import json
import os
import subprocess
import sys
from typing import Any

import pytest

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCRIPT = "examples/python/generate.py"
# The sandbox has no home folder to write to.
os.environ.setdefault("HF_HOME", os.environ.get("TEST_TMPDIR", "/tmp") + "/huggingface")


@pytest.fixture
def transformers() -> Any:
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def launch(launcher: list[str], *flags: str) -> dict[str, Any]:
    command = [*launcher, SCRIPT, "--device=cpu", "--json", *flags]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, env=env, text=True, timeout=280)
    return json.loads(output.splitlines()[-1])


def unsharded(model: Any, prompt: list[int], count: int) -> list[int]:
    import torch

    torch.set_num_threads(1)
    model.generation_config.eos_token_id = None
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def test_a_real_model_under_torchrun(transformers: Any) -> None:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    result = launch(torchrun, "--tokens=20", "--collective", "allfold", "torch")
    expected = unsharded(model, result["prompt"], 20)
    assert result["tokens"] == {"allfold": expected, "torch": expected}


def test_random_weights_on_three_ranks_under_allfold_run(transformers: Any) -> None:
    import torch
    from generate import random_model

    # The ranks get 2, 3 and 3 heads, from groups of 4.
    shape, launcher = "2,64,8,2,100,301", ["cli/allfold", "run", "-n", "3", "--", sys.executable]
    kinds = ["allfold", "allfold-unfused"]
    result = launch(launcher, f"--random={shape}", "--tokens=30", "--collective", *kinds)
    config = transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=8,
        num_key_value_heads=2,
        intermediate_size=100,
        vocab_size=301,
        rms_norm_eps=1e-5,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    _, weights = random_model(shape, torch.device("cpu"), torch.float32)
    model.load_state_dict({name: weights(name, x.shape) for name, x in model.state_dict().items()})
    expected = unsharded(model, result["prompt"], 30)
    assert len(set(expected)) > 5
    assert result["tokens"] == dict.fromkeys(kinds, expected)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
