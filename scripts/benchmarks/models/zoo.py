"""The models, with random weights, and a batch for each.

    model, batch = Case("llama", qat=True).build()
    torch.compile(model, backend="te_ops")(*batch).backward()

Widths are those of published models. The transformers keep two layers, and a vocabulary cut to
match, or the head would be most of the step. All else is transformers' default, dropout included.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from torch import nn

LAYERS, VOCABULARY, CLASSES = 2, 4096, 10
#: Left unset, the problem's type is written in the first step, and the second compiles again.
CLASSIFIER: dict[str, Any] = {"num_labels": CLASSES, "problem_type": "single_label_classification"}


class Loss(nn.Module):
    """A transformers model as a function from inputs and labels to its own loss."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, inputs: Any, labels: Any) -> Any:
        return self.network(inputs, labels=labels).loss


def llama() -> Any:
    """SmolLM2-135M's widths."""
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=LAYERS,
        num_attention_heads=9,
        num_key_value_heads=3,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


def bert() -> Any:
    """BERT-Small's widths."""
    config = hf.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=LAYERS,
        num_attention_heads=8,
    )
    return hf.BertForMaskedLM(config)


def vit() -> Any:
    """ViT-S/16's widths."""
    config = hf.ViTConfig(
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=LAYERS,
        num_attention_heads=6,
        **CLASSIFIER,
    )
    return hf.ViTForImageClassification(config)


def resnet18() -> Any:
    config = hf.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], **CLASSIFIER
    )
    return hf.ResNetForImageClassification(config)


def mobilenet_v2() -> Any:
    return hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(**CLASSIFIER))


def efficientnet_b0() -> Any:
    config = hf.EfficientNetConfig(
        width_coefficient=1.0,
        depth_coefficient=1.0,
        hidden_dim=1280,
        dropout_rate=0.2,
        **CLASSIFIER,
    )
    network = hf.EfficientNetForImageClassification(config)
    for module in network.modules():
        # transformers draws the norms' weights near 0, so that the signal dies out.
        if isinstance(module, nn.BatchNorm2d):
            module.reset_parameters()
        # torchao's recipe refuses a padding that is given by name.
        if isinstance(module, nn.Conv2d) and isinstance(name := module.padding, str):
            module.padding = tuple(k // 2 if name == "same" else 0 for k in module.kernel_size)
    return network


def gpt2() -> Any:
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, n_layer=LAYERS, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    return hf.GPT2LMHeadModel(config)


def convnext() -> Any:
    """ConvNeXt-T's widths."""
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(depths=[1, 1, 3, 1], **CLASSIFIER))


def t5() -> Any:
    """T5-Small's widths."""
    config = hf.T5Config(
        vocab_size=VOCABULARY, num_layers=LAYERS, decoder_start_token_id=0, use_cache=False
    )
    return hf.T5ForConditionalGeneration(config)


def under_qat_config(model: Any, batch: tuple[Any, Any]) -> Any:
    """Every linear layer with int8 activations by token, and int4 weights in groups of 32."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    tokens = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False)
    groups = IntxFakeQuantizeConfig(torch.int4, group_size=32)  # type: ignore[attr-defined]
    quantize_(model, QATConfig(activation_config=tokens, weight_config=groups, step="prepare"))
    return model


def under_pt2e(model: Any, batch: tuple[Any, Any]) -> Any:
    from benchmarks.training import pt2e

    return pt2e.quantization_aware(model, batch)


@dataclass(frozen=True)
class Model:
    network: Callable[[], Any]
    shape: tuple[int, ...]  # of a batch of tokens or of images
    quantize: Callable[[Any, tuple[Any, Any]], Any] | None = None


MODELS = {
    "llama": Model(llama, (4, 128), under_qat_config),
    "bert": Model(bert, (4, 128), under_qat_config),
    "vit": Model(vit, (8, 3, 224, 224), under_qat_config),
    "resnet18": Model(resnet18, (8, 3, 128, 128), under_pt2e),
    "mobilenet_v2": Model(mobilenet_v2, (16, 3, 128, 128), under_pt2e),
    "efficientnet_b0": Model(efficientnet_b0, (8, 3, 128, 128), under_pt2e),
}
#: To show how the back end does on models that it was not tuned on. Do not optimise for these.
HELD_OUT = {
    "gpt2": Model(gpt2, (2, 128)),
    "convnext": Model(convnext, (8, 3, 128, 128)),
    "t5": Model(t5, (2, 128)),
}


@dataclass(frozen=True)
class Case:
    name: str
    qat: bool = False
    channels_last: bool = True
    dropout: bool = True

    def __str__(self) -> str:
        return self.name + "-qat" * self.qat

    def build(self) -> tuple[Any, tuple[Any, Any]]:
        """A model in training mode that returns its loss, and its arguments. Alike in each call."""
        entry = (MODELS | HELD_OUT)[self.name]
        torch.manual_seed(0)
        model: Any = Loss(entry.network()).train()
        if not self.dropout:
            _remove_dropout(model)
        if len(entry.shape) == 2:
            tokens = torch.randint(VOCABULARY, entry.shape)
            batch = tokens, tokens.clone()
        else:
            layout = torch.channels_last if self.channels_last else torch.contiguous_format
            images = torch.randn(entry.shape).to(memory_format=layout)
            batch = images, torch.randint(CLASSES, entry.shape[:1])
            model.to(memory_format=layout)
        if self.qat and entry.quantize:
            model = entry.quantize(model, batch)
        return model, batch


def _remove_dropout(model: Any) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        elif isinstance(getattr(module, "dropout", None), float):  # as T5's attention has
            module.dropout = 0.0
