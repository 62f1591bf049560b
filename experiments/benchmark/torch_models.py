"""The built-in models in PyTorch, with the weights of their Flax twins."""

from typing import Any

import torch
from torch import nn

# The stem's channels, kernel, stride and padding; whether it pools; the stages' widths and blocks.
RESNETS = {
    "resnet20": ((16, 3, 1, 1), False, (16, 32, 64), 3),
    "resnet20-paper": ((32, 3, 2, 3), True, (16, 32, 64), 3),
    "resnet18": ((64, 7, 2, 3), True, (64, 128, 256, 512), 2),
}


def _layer(inputs: int, outputs: int, kernel: int, stride: int, padding: int) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first, second = _layer(inputs, outputs, 3, stride, 1), _layer(outputs, outputs, 3, 1, 1)
        self.body = nn.Sequential(first, nn.ReLU(inplace=True), second)
        same = stride == 1 and inputs == outputs
        self.shortcut = nn.Identity() if same else _layer(inputs, outputs, 1, stride, 0)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu_(self.body(x) + self.shortcut(x))


def _resnet(name: str, channels: int) -> nn.Module:
    stem, pools, widths, blocks = RESNETS[name]
    layers = [_layer(channels, *stem), nn.ReLU(inplace=True)] + [nn.MaxPool2d(3, 2, 1)] * pools
    inputs = stem[0]
    for stage, width in enumerate(widths):
        for block in range(blocks):
            layers.append(Block(inputs, width, 2 if stage > 0 and block == 0 else 1))
            inputs = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


def make_model(name: str, image: tuple[int, ...], weights: dict[str, Any]) -> nn.Module:
    """`image` is an example's shape, channels last."""
    pixels = image[0] * image[1] * image[2]
    model = (
        nn.Sequential(nn.Flatten(), nn.Linear(pixels, 64), nn.ReLU(), nn.Linear(64, 10))
        if name == "mlp"
        else _resnet(name, image[2])
    )
    # Flax numbers the layers of each kind in the order of their making, as `modules` lists them.
    for flax_name, kind in ("Conv", nn.Conv2d), ("BatchNorm", nn.BatchNorm2d), ("Dense", nn.Linear):
        for number, layer in enumerate(m for m in model.modules() if isinstance(m, kind)):
            state = layer.state_dict()
            for key, array in weights[f"{flax_name}_{number}"].items():
                array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
                state["bias" if key == "bias" else "weight"].copy_(torch.tensor(array))
    return model
