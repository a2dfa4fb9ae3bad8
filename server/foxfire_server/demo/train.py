"""Train the demo classifier: `python -m foxfire_server.demo.train`, with torch and scikit-learn installed."""

from collections import OrderedDict

import numpy as np
import sklearn.datasets
import torch
from torch import nn

from foxfire_server.demo import DATA, MODEL, load_digits

_HELD_OUT, _EPOCHS, _BATCH = 360, 30, 64


def split_data() -> None:
    digits = sklearn.datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = digits.images[order, None].astype(np.uint8), digits.target[order].astype(np.uint8)
    np.savez_compressed(
        DATA,
        train_images=images[_HELD_OUT:],
        train_labels=labels[_HELD_OUT:],
        held_out_images=images[:_HELD_OUT],
        held_out_labels=labels[:_HELD_OUT],
    )


def train() -> nn.Module:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    layers: dict[str, nn.Module] = {
        "conv1": nn.Conv2d(1, 16, 3, padding=1),
        "relu1": nn.ReLU(),
        "pool1": nn.MaxPool2d(2),
        "conv2": nn.Conv2d(16, 32, 3, padding=1),
        "relu2": nn.ReLU(),
        "pool2": nn.MaxPool2d(2),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(128, 10),
    }
    model = nn.Sequential(OrderedDict(layers))
    images, labels = map(torch.from_numpy, load_digits("train"))
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(_EPOCHS):
        for batch in torch.randperm(len(labels)).split(_BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    split_data()
    model = train()
    images, labels = map(torch.from_numpy, load_digits("held_out"))
    print(f"held-out accuracy: {(model(images).argmax(1) == labels).float().mean():.1%}")
    torch.onnx.export(
        model,
        (images,),
        MODEL,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,  # This exporter names nodes after the layers, and records no paths in the file.
    )


if __name__ == "__main__":
    main()
