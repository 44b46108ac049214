"""Fine-tune a pretrained ResNet-18 on MNIST digits for a few QAT steps, and convert it to int8.

The ImageNet weights are timm's, by Ross Wightman (Apache 2.0): 47 MB from the Hugging Face hub.

Run: pip install ".[examples]" && python examples/qat/finetune_resnet.py
"""

from typing import Annotated

import digits
import networks
import torch
import training
import typer
from torch import nn

CHECKPOINT = "timm/resnet18.a1_in1k"
BATCH = 25
#: Of each colour, as the checkpoint expects.
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def pretrained() -> networks.ResNet18:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
    except ImportError as error:
        raise SystemExit(f'The weights need {error.name}: pip install ".[examples]"') from None
    try:
        path = hf_hub_download(CHECKPOINT, "model.safetensors")
    except OSError as error:
        raise SystemExit(f"Could not download {CHECKPOINT}: {error}") from None
    network = networks.ResNet18()
    network.load_state_dict(load_file(path))
    return network


def as_photographs(data: digits.Digits, size: int) -> digits.Digits:
    """The digits enlarged, in three colours, and normalised as ImageNet was."""
    enlarged = nn.functional.interpolate(data.images, size, mode="bilinear")
    return data._replace(images=(enlarged - MEAN) / DEVIATION)


def main(
    steps: Annotated[int, typer.Option(min=1, help="In float, and then as many of QAT.")] = 25,
    size: Annotated[int, typer.Option(min=1, help="The images' height and width.")] = 64,
    seed: int = 0,
    stock: Annotated[bool, typer.Option(help="Train without te-ops.")] = False,
) -> None:
    torch.manual_seed(seed)
    data = tuple(as_photographs(part, size) for part in digits.load())
    network = pretrained()
    network.fc = nn.Linear(network.fc.in_features, 10)
    network.to(memory_format=torch.channels_last)
    # Observed ranges start from the first batch and move slowly, so they would clip a new head.
    training.train(network, data[0], steps=steps, batch=BATCH, rate=0.05)
    model = networks.prepare_qat(network)
    print(training.fit_and_convert(model, data, stock=stock, steps=steps, batch=BATCH, rate=0.02))


if __name__ == "__main__":
    typer.run(main)
