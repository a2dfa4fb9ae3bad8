"""PyTorch's side of `benchmarks.gpu`, in a process of its own because PyTorch pins another release of Triton.

It reads one JSON request a line, and answers each with a line.
"""

import json
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers as hf

from benchmarks.common import time_turn
from benchmarks.models import Feed
from benchmarks.models.inputs import images
from benchmarks.models.seeded.recipes import classifier, export, with_seeded_weights
from foxfire.dtypes import Array

_SMALL = {
    "resnet50": {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8, "num_labels": 10},
    "bert-base": {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 1},
}
_CALLS_TO_RECORD = 3  # torch.compile runs once as it is, and records its CUDA graph in the second call.


class _Bert(torch.nn.Module):
    def __init__(self, **settings: object) -> None:
        super().__init__()
        self.model = hf.BertModel(hf.BertConfig(**settings))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids, attention_mask).pooler_output


def _feed(network: str, batch: int, is_small: bool) -> Feed:
    if network == "resnet50":
        return images(batch, 32, 32) if is_small else images(batch)
    tokens = np.random.default_rng(batch).integers(1000, 30000, (batch, 16 if is_small else 128))
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}


class Peer:
    """With `rehearse`, it has small networks and computes on the processor."""

    def __init__(self, folder: Path, precision: str, rehearse: bool) -> None:
        self._folder, self._rehearse = folder, rehearse
        self._run: Callable[[], Array]
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "fast"

    def load(self, network: str) -> None:
        """Write the network as NETWORK.onnx."""
        settings = _SMALL[network] if self._rehearse else {}
        make = classifier("ResNet", **settings) if network == "resnet50" else lambda: _Bert(**settings)
        sample = _feed(network, 2, self._rehearse)
        export(self._folder / f"{network}.onnx", make, sample)
        self._network, self._model = network, with_seeded_weights(make, sample)

    def prepare(self, batch: int) -> None:
        """Compile for a batch, and write its inputs and its answer."""
        feed, device = _feed(self._network, batch, self._rehearse), "cpu" if self._rehearse else "cuda"
        model = self._model.to(device, memory_format=torch.channels_last)
        if not self._rehearse:
            torch.compiler.reset()
            model = torch.compile(model, mode="reduce-overhead", dynamic=False)
        self._run = lambda: model(*(torch.from_numpy(each).to(device) for each in feed.values())).cpu().numpy()
        for _ in range(_CALLS_TO_RECORD):
            answer = self._run()
        np.savez(self._folder / "inputs.npz", allow_pickle=False, **feed)
        np.save(self._folder / "answer.npy", answer)

    def turn(self) -> float:
        return time_turn(self._run)

    def describe(self) -> str:
        return f"{'no GPU' if self._rehearse else torch.cuda.get_device_name()}, PyTorch {torch.__version__}"


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The exporter and the compiler print.
    warnings.simplefilter("ignore")
    folder, precision, rehearse = json.loads(sys.argv[1])
    peer = Peer(Path(folder), precision, rehearse)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(peer, method)(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    main()
