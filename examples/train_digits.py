"""Train the demo classifier from random weights, and write it to the file named on the command line."""

import sys

import numpy as np

import foxfire
from foxfire.training import Trainer
from foxfire_server.demo import MODEL, load_digits

BATCH = 32
random = np.random.default_rng(0)
images, labels = load_digits("train")

trainer = Trainer(MODEL, "cross_entropy", learning_rate=0.05, momentum=0.9, l2_decay=0.001, batch_size=BATCH)
for name, weight in trainer.weights.items():
    spread = (2 / weight[0].size) ** 0.5 if weight.ndim > 1 else 0
    trainer.weights[name] = random.normal(0, spread, weight.shape)

for epoch in range(8):
    batches = np.array_split(random.permutation(len(labels)), len(labels) // BATCH)
    losses = [trainer.step({"image": images[rows]}, labels[rows]) for rows in batches]
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

path = sys.argv[1] if len(sys.argv) > 1 else "digits.onnx"
trainer.save(path)
images, labels = load_digits("held_out")
(logits,) = foxfire.Session(path).run(None, {"image": images})
print(f"held-out accuracy of {path}: {np.mean(logits.argmax(1) == labels):.1%}")
