"""Trains transformers' Marian in bfloat16 with untrained weights. It needs: pip install torch transformers

As a script it prints each job's target tokens per second, as JSON:  python tools/torch_peer.py cuda|cpu JOBS_AS_JSON
"""

import json
import sys
import time
from typing import Any

import torch
import transformers

WARMUP_STEPS = 3
Job = dict[str, Any]  # architecture, vocabulary_size, sentence_length, batch_tokens, seconds and compile.


def create_model(job: Job, device: str) -> transformers.MarianMTModel:
    architecture = job["architecture"]
    options = {"pad_token_id": 0, "decoder_start_token_id": 0, "eos_token_id": 1, "forced_eos_token_id": None}
    for stack in ("encoder", "decoder"):
        options[f"{stack}_layers"] = architecture[f"{stack}_layers"]
        options[f"{stack}_attention_heads"] = architecture["heads"]
        options[f"{stack}_ffn_dim"] = architecture["feedforward"]
    config = transformers.MarianConfig(
        vocab_size=job["vocabulary_size"], d_model=architecture["width"], activation_function="relu", **options
    )
    with torch.device(device):
        return transformers.MarianMTModel(config).to(device)


def measure_training(job: Job, device: str) -> dict[str, object]:
    """All sentences have the mean length and are on the device, so the peer has no padding or loading cost."""
    model = create_model(job, device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    shape = (job["batch_tokens"] // job["sentence_length"], job["sentence_length"])
    source, inputs, labels = torch.randint(2, job["vocabulary_size"], (3, *shape), device=device)

    def compute_loss() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            logits = model(source, decoder_input_ids=inputs, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1)

    forward = torch.compile(compute_loss) if job["compile"] else compute_loss

    def run_steps(min_count: int, min_seconds: float) -> float:
        started_at = time.perf_counter()
        step_count = 0
        while step_count < min_count or time.perf_counter() - started_at < min_seconds:
            forward().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            step_count += 1
        getattr(torch, device).synchronize()
        return step_count * labels.numel() / (time.perf_counter() - started_at)

    run_steps(WARMUP_STEPS, 0)
    name = f"PyTorch {torch.__version__} {'compiled' if job['compile'] else 'eager'}"
    return {"name": name, "rate": run_steps(1, job["seconds"])}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(json.dumps([measure_training(job, sys.argv[1]) for job in json.loads(sys.argv[2])]))
