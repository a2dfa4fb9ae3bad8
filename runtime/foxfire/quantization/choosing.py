"""Tries the 8-bit modes, fastest first, and takes the first whose measured error is small enough."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx

from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import Source, load
from foxfire.passes import optimize
from foxfire.quantization.modes.applying import DEFAULT_BLOCK_SIZE, Modes
from foxfire.quantization.modes.static import StaticSettings
from foxfire.quantization.profiling import Profile, histograms_for, record_histograms, samples_of
from foxfire.quantization.sampling.histograms import Histogram
from foxfire.quantization.sampling.runner import Runner
from foxfire.quantization.sampling.samples import Feed, Samples, feeds, halves, sample_count, token_mask, with_progress
from foxfire.quantization.sampling.worst import WorstError, as_array

# A cosine of 0.98.
MAX_ERROR = 0.2
# The errors of rows have a long tail, so unseen ones will be worse. A mode must keep them to this share of the limit.
_ROW_MARGIN = 0.5
# Ranges fit the samples that they came from. Fewer samples than the first number cannot show that they fit others,
# and fewer than the second must show it.
_MIN_STATIC_SAMPLES, _AMPLE_SAMPLES = 4, 64
# A mode that is this many times over the limit, after this many samples, is not measured on the rest.
_HOPELESS, _MIN_SAMPLES_TO_GIVE_UP = 2, 16


@dataclass(frozen=True)
class Trial:
    """A mode that was considered. `error` is that of the worst output, or None if it was not measured.

    `has_margin` says that it is within the limit, and its rows well within.
    """

    mode: str
    block_size: int | None
    error: float | None
    reason: str
    has_margin: bool = False

    @property
    def title(self) -> str:
        return f"{self.mode} in blocks of {self.block_size}" if self.block_size else self.mode

    def __str__(self) -> str:
        return f"{self.title}: {self.reason}"


@dataclass(frozen=True)
class Choice:
    """`chosen` is the one of the `trials` that made `model`."""

    model: onnx.ModelProto
    chosen: Trial
    trials: tuple[Trial, ...]


class _Candidate(NamedTuple):
    trial: Trial
    model: onnx.ModelProto | None = None

    @property
    def error(self) -> float:
        return math.inf if self.trial.error is None else self.trial.error

    @property
    def has_margin(self) -> bool:
        return self.trial.has_margin


def choose(
    model: Source,
    samples: Samples | None = None,
    *,
    profile: Profile | None = None,
    max_error: float = MAX_ERROR,
    tables: str = "ui8fused",
    fp16_accumulation: bool = False,
    exclude: Collection[str] = (),
    progress: bool = False,
) -> Choice:
    """The model in the fastest 8-bit mode that keeps every output within `max_error` on every sample.

    Rows must keep a margin; if no mode's do, the most accurate one is taken. It is refused if none is within the limit.
    Without `samples`, those that `profile` was made from are used. A profile that was read from a file has none, and
    the error is then only estimated.
    """
    check_max_error(max_error)
    modes = Modes(load(model), tables, fp16_accumulation, exclude)
    histograms = None if profile is None else histograms_for(profile, modes.original)
    profiled = () if profile is None else samples_of(profile)
    if samples is None and not profiled:
        if histograms is None:
            message = "choosing a mode needs samples or a profile; without them, name dynamic or weight-only"
            raise FoxfireError(Status.INVALID_VALUE, message)
        return _choose_unmeasured(modes, histograms, max_error)
    chooser = _Chooser(modes, profiled if samples is None else samples, max_error, progress)
    trials, best = [], None
    for candidate in chooser.candidates(histograms, profiled):
        trials.append(candidate.trial)
        if candidate.error <= max_error and (best is None or candidate.has_margin or candidate.error < best.error):
            best = candidate
            if best.has_margin:
                break
    if best is not None and best.model is not None:
        return Choice(best.model, best.trial, tuple(trials))
    message = f"no 8-bit mode keeps the error within {max_error * 100:.3g}% ({'; '.join(map(str, trials))})"
    advice = "try float16, or name a mode to have it anyway, and exclude the layers at which its error jumps"
    raise FoxfireError(Status.INVALID_VALUE, f"{message}: {advice}")


def check_max_error(max_error: float) -> None:
    if not 0 < max_error < math.inf:
        raise FoxfireError(Status.INVALID_PROPERTY, f"max_error must be a share above 0, such as 0.1, got {max_error}")


def _choose_unmeasured(modes: Modes, histograms: Mapping[str, Histogram | None], max_error: float) -> Choice:
    model, expected = modes.static(histograms, StaticSettings())
    static = Trial("static", None, None, f"not measured; the profile suggests an error of {expected:.1%}")
    if expected <= max_error:
        return Choice(model, static, (static,))
    safer = Trial("weight-only", None, None, "not measured; it rounds no activation")
    return Choice(modes.weight_only(), safer, (static, safer))


class _Chooser:
    def __init__(self, modes: Modes, samples: Samples, max_error: float, progress: bool) -> None:
        self._modes, self._max_error, self._progress = modes, max_error, progress
        self._function = optimize(modes.original)
        self._reference = Runner(self._function)
        runs = feeds(self._function, samples, None)  # A generator may fill one buffer again and again.
        self._runs = [copy.deepcopy(run) for run in runs] if isinstance(samples, Iterator) else list(runs)

    def candidates(
        self, histograms: Mapping[str, Histogram | None] | None, profiled: Sequence[Feed]
    ) -> Iterator[_Candidate]:
        if histograms is None:
            histograms, profiled = self._ranges(self._runs), self._runs
        yield self._static(histograms, profiled)
        if _has(model := self._modes.dynamic(), "MatMulInteger"):
            yield self._measured("dynamic", model)
        yield self._measured("weight-only", self._modes.weight_only())
        if _has(model := self._modes.weight_only(8, DEFAULT_BLOCK_SIZE), "MatMulNBits"):
            yield self._measured("weight-only", model, DEFAULT_BLOCK_SIZE)

    def _ranges(self, runs: Sequence[Feed]) -> dict[str, Histogram | None]:
        return record_histograms(self._function, with_progress(runs, "Profiling" if self._progress else None), bins=1)

    def _static(self, histograms: Mapping[str, Histogram | None], profiled: Sequence[Feed]) -> _Candidate:
        """`profiled` are the samples that the ranges came from, if they are known."""
        count = sum(sample_count(self._function, run) for run in profiled)
        is_doubtful = 0 < count < _AMPLE_SAMPLES
        first, second = halves(self._function, profiled) if is_doubtful else ([], [])
        if is_doubtful and (count < _MIN_STATIC_SAMPLES or not second):
            return _Candidate(Trial("static", None, None, "too few samples to tell whether their ranges fit others"))
        try:
            model = self._in_ranges(histograms)
            candidate = self._measured("static", model)
            if not is_doubtful or candidate.error > self._max_error:
                return candidate
            pairs = (first, second), (second, first)
            tests = [(self._in_ranges(self._ranges(seen)), unseen) for seen, unseen in pairs]
            worst, count = self._compare("static", tests)
            crossed = self._judge("static", None, worst, f"{_samples(count)}, each half in the other's ranges")
        except FoxfireError as error:  # Such as a range that is not finite. A fault of the samples will come again.
            return _Candidate(Trial("static", None, None, error.message))
        return max(candidate, crossed._replace(model=model), key=lambda each: (not each.has_margin, each.error))

    def _in_ranges(self, histograms: Mapping[str, Histogram | None]) -> onnx.ModelProto:
        return self._modes.static(histograms, StaticSettings())[0]

    def _measured(self, mode: str, model: onnx.ModelProto, block_size: int | None = None) -> _Candidate:
        worst, count = self._compare(mode, [(model, self._runs)])
        return self._judge(mode, block_size, worst, _samples(count))._replace(model=model)

    def _compare(
        self, mode: str, tests: Sequence[tuple[onnx.ModelProto, Sequence[Feed]]]
    ) -> tuple[Mapping[str, WorstError], int]:
        """The errors by output when each model is given its runs, and the number of samples that it took."""
        worst, count, next_look = defaultdict[str, WorstError](WorstError), 0, _MIN_SAMPLES_TO_GIVE_UP
        runners = [(Runner(load(model)), runs) for model, runs in tests]
        work = [(runner, run) for runner, runs in runners for run in runs]
        for runner, run in with_progress(work, f"Trying {mode}" if self._progress else None):
            expected, got = self._reference.outputs(run), runner.outputs(run)
            for name in expected.keys() & got.keys():
                worst[name].add(as_array(expected[name]), as_array(got[name]), token_mask(run))
            count += sample_count(self._function, run)
            if count >= next_look:
                if any(each.error() > _HOPELESS * self._max_error for each in worst.values()):
                    break
                next_look = 2 * count
        return worst, count

    def _judge(self, mode: str, block_size: int | None, worst: Mapping[str, WorstError], basis: str) -> _Candidate:
        error, name = max(((each.error(), name) for name, each in worst.items()), default=(0.0, ""))
        if error == math.inf:
            reason = f"output {name!r} changes its shape, or where it is zero, NaN or infinite"
            return _Candidate(Trial(mode, block_size, error, reason))
        if not any(each.compared for each in worst.values()):
            message = "the original's outputs are all empty, NaN or infinite on these samples"
            raise FoxfireError(Status.INVALID_VALUE, f"{message}, so nothing can be measured")
        reason = f"error {error:.1%} at worst, in output {name!r}, on {basis}"
        row_error = max(each.row_error() for each in worst.values())
        is_within, rows_have_margin = error <= self._max_error, row_error <= _ROW_MARGIN * self._max_error
        if is_within and not rows_have_margin:
            reason += f"; no margin, as a row (padding included) is {row_error:.1%} off"
        return _Candidate(Trial(mode, block_size, error, reason, is_within and rows_have_margin))


def _samples(count: int) -> str:
    return f"{count} sample{'s' * (count != 1)}"


def _has(model: onnx.ModelProto, op_type: str) -> bool:
    return any(node.op_type == op_type for node in model.graph.node)
