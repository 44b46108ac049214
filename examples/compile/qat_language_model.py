"""Fine-tune a small language model under torchao's QATConfig, and convert it to int8 and int4.

It trains twice from the same seed: in eager PyTorch, and under `backend="te_ops"`.

The weights are Hugging Face's SmolLM2-135M-Instruct (Apache 2.0): 270 MB from their hub. The text
is the part of the language reference that comes with Python, for `help()`. It needs 4 GB of memory.

Run: pip install ".[examples]" && python examples/compile/qat_language_model.py
"""

import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import curves
import torch
import typer
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.qat import QATConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH, TEST_ROWS = 128, 8
#: int8 activations by token, and int4 weights in groups of 32.
SCHEME = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))


def passages() -> torch.Tensor:
    """Shuffled rows of tokens. Topics overlap, so each paragraph is kept once."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    tokens = tokenizer.encode("\n\n".join(dict.fromkeys(paragraphs)), verbose=False)
    rows = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    return rows[torch.randperm(len(rows))]


def fine_tune(batches: tuple[torch.Tensor, ...], test: torch.Tensor, backend: str | None) -> dict:
    model = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype=torch.float32).train()
    # The head shares its weights with the embedding, and stays float.
    layers = model.model.layers
    quantize_(layers, QATConfig(SCHEME, step="prepare"))
    if backend:
        # The 30 layers share one graph, which is quicker to trace than the whole model.
        for layer in layers:
            layer.compile(backend=backend)

    def loss_of(tokens: torch.Tensor) -> torch.Tensor:
        return model(tokens, labels=tokens, use_cache=False).loss

    @torch.no_grad()
    @torch.compiler.set_stance("force_eager")
    def perplexity() -> float:
        return math.exp(loss_of(test))

    scores = {"perplexity before": perplexity()}
    run = curves.train(loss_of, torch.optim.AdamW(model.parameters(), 5e-5, fused=True), batches)
    scores["after"] = perplexity()
    quantize_(layers, QATConfig(SCHEME, step="convert"))
    scores["converted"] = perplexity()
    return run | {"scores": scores}


def main(
    steps: Annotated[int, typer.Option(min=1, max=400)] = 15,
    seed: int = 0,
    backend: str = "te_ops",
    out: Annotated[Path, typer.Option(help="Gets .json and .svg.")] = Path("qat_language_model"),
) -> None:
    torch.manual_seed(seed)
    rows = passages()
    batches, test = rows[:steps].split(1), rows[-TEST_ROWS:]
    runs = {each or "eager": fine_tune(batches, test, each) for each in (None, backend)}
    curves.report(runs, out)


if __name__ == "__main__":
    typer.run(main)
