"""Networks for sound."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.models.seeded.images import Residual


class FrameScorer(nn.Module):
    """A spectrum by convolution, a small encoder, and one step of an LSTM."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self.padding, bins = window // 4, window // 2 + 1
        self.spectrum = nn.Conv1d(1, 2 * bins, window, window // 2, bias=False)
        sizes = (bins, 128, 1), (128, 64, 2), (64, 64, 2), (64, 128, 1)
        self.encoder = nn.Sequential(*(nn.Sequential(nn.Conv1d(a, b, 3, step, 1), nn.ReLU()) for a, b, step in sizes))
        self.memory, self.head = nn.LSTM(128, 128), nn.Conv1d(128, 1, 1)

    def forward(self, frame: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        real, imaginary = self.spectrum(functional.pad(frame[:, None], (0, self.padding), "reflect")).chunk(2, 1)
        features = self.encoder((real**2 + imaginary**2).sqrt()).permute(2, 0, 1)
        _, (hidden, cell) = self.memory(features, (state[:1], state[1:]))
        return self.head(hidden.relu().permute(1, 2, 0)).sigmoid().mean(2), torch.cat([hidden, cell])


class Conformer(nn.Module):
    """From samples to letters, with the spectrum in the graph."""

    def __init__(self, width: int = 144) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(512))
        self.register_buffer("bands", torch.rand(80, 257) ** 8)
        self.subsample = nn.Sequential(nn.Conv1d(80, width, 3, 2), nn.ReLU(), nn.Conv1d(width, width, 3, 2), nn.ReLU())
        self.attentions = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, activation=functional.silu, batch_first=True)
            for _ in range(4)
        )
        self.convolutions = nn.ModuleList(
            Residual(
                *(nn.Conv1d(width, 2 * width, 1), nn.GLU(1), nn.Conv1d(width, width, 31, padding=15, groups=width)),
                *(nn.BatchNorm1d(width), nn.SiLU(), nn.Conv1d(width, width, 1)),
            )
            for _ in range(4)
        )
        self.head = nn.Linear(width, 32)

    def forward(self, samples: Tensor) -> Tensor:
        spectrum = torch.stft(samples, 512, 160, window=self.window, return_complex=False)  # type: ignore[arg-type]
        x = self.subsample((self.bands @ spectrum.square().sum(-1) + 1e-3).log())
        for attention, convolution in zip(self.attentions, self.convolutions, strict=True):
            x = convolution(attention(x.transpose(1, 2)).transpose(1, 2))
        return self.head(x.transpose(1, 2)).log_softmax(-1)
