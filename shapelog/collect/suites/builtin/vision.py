"""Image classifiers from torchvision and timm."""

from typing import Any

import torch
import torch.nn.functional as F

from shapelog._util.errors import unknown
from shapelog.collect.suites.builtin.steps import Stepper
from shapelog.collect.suites.builtin.table import MODELS, Model
from shapelog.collect.suites.protocol import ModelStep, Request


def check_name(model: Model) -> None:
    if model.library == "timm":
        import timm

        names = timm.list_models()
    else:
        import torchvision

        names = torchvision.models.list_models(module=torchvision.models)
    if model.source.partition(".")[0] not in names:  # timm's names may end in a weights tag
        raise unknown(f"{model.library} classifier", model.source, names)


def build(model: Model, request: Request, batch_size: int, device: str) -> ModelStep:
    training = request.mode == "train"
    make = _timm if model.library == "timm" else _torchvision
    network, image_shape, classes, optimizer = make(model.source, device)
    images = torch.randn(batch_size, *image_shape, device=device)
    labels = torch.randint(classes, (batch_size,), device=device)
    soft_labels = request.model in MODELS and model.library == "torchvision"  # as in torchbench

    def loss(output: Any) -> torch.Tensor:
        logits = output[0] if isinstance(output, tuple) else output  # auxiliary heads follow
        if request.summed_loss:
            return logits.sum()
        return F.cross_entropy(logits, torch.rand_like(logits) if soft_labels else labels)

    step = Stepper(network.train(training), [images], {}, loss, optimizer if training else None)
    return ModelStep(step=step, roots=step, batch_size=batch_size)


def _torchvision(name: str, device: str) -> tuple:
    from torchvision import models

    network = models.get_model(name, weights=None).to(device)
    preset = models.get_model_weights(name).DEFAULT
    side = preset.transforms().crop_size[0]
    optimizer = torch.optim.Adam(network.parameters())
    return network, (3, side, side), len(preset.meta["categories"]), optimizer


def _timm(name: str, device: str) -> tuple:
    import timm.optim

    network = timm.create_model(name, pretrained=False).to(device)
    optimizer = timm.optim.create_optimizer_v2(
        network, "sgd", 1e-4, weight_decay=1e-4, momentum=0.9
    )
    classes = network.num_classes or network.num_features
    return network, network.default_cfg["input_size"], classes, optimizer
