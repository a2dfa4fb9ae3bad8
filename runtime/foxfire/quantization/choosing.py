"""Tries the 8-bit modes, fastest first, and takes the first whose measured error is small enough."""

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import Source, load
from foxfire.passes import optimize
from foxfire.quantization.histograms import Histogram
from foxfire.quantization.modes import DEFAULT_BLOCK_SIZE, Modes
from foxfire.quantization.profiling import Profile, histograms_for, record_histograms, samples_of
from foxfire.quantization.runner import Runner
from foxfire.quantization.samples import Feed, Samples, feeds, halves, sample_count, with_progress
from foxfire.quantization.static import StaticSettings
from foxfire.quantization.worst import WorstError, as_array

# A cosine of 0.989, which leaves room for samples that were not seen to stay above 0.98.
MAX_ERROR = 0.15
# Ranges fit the samples that they came from. Fewer samples than the first number cannot show that they fit others,
# and fewer than the second must show it.
_MIN_STATIC_SAMPLES, _AMPLE_SAMPLES = 4, 64
# A mode that is this many times over the limit, after this many samples, is not measured on the rest.
_HOPELESS, _MIN_SAMPLES_TO_GIVE_UP = 2, 16


@dataclass(frozen=True)
class Trial:
    """A mode that was considered. `error` is that of the worst output, or None if it was not measured."""

    mode: str
    block_size: int | None
    error: float | None
    reason: str

    def __str__(self) -> str:
        blocks = f" in blocks of {self.block_size}" if self.block_size else ""
        return f"{self.mode}{blocks}: {self.reason}"


@dataclass(frozen=True)
class Choice:
    """The last of the trials is that of `model`."""

    model: onnx.ModelProto
    trials: tuple[Trial, ...]

    @property
    def mode(self) -> str:
        return self.trials[-1].mode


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

    It is refused if there is none. Without `samples`, those that `profile` was made from are used. A profile that was
    read from a file has none, and the error is then only estimated.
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
    trials = []
    for candidate, trial in chooser.trials(histograms, profiled):
        trials.append(trial)
        if candidate is not None and trial.error is not None and trial.error <= max_error:
            return Choice(candidate, tuple(trials))
    message = f"no 8-bit mode keeps the error within {max_error * 100:.3g}% ({'; '.join(map(str, trials))})"
    advice = "exclude the nodes at which the error jumps, try float16, or name a mode to have it anyway"
    raise FoxfireError(Status.INVALID_VALUE, f"{message}: {advice}")


def check_max_error(max_error: float) -> None:
    if not 0 < max_error < math.inf:
        raise FoxfireError(Status.INVALID_PROPERTY, f"max_error must be a share above 0, such as 0.1, got {max_error}")


def _choose_unmeasured(modes: Modes, histograms: Mapping[str, Histogram | None], max_error: float) -> Choice:
    model, expected = modes.static(histograms, StaticSettings())
    static = Trial("static", None, None, f"not measured; the profile suggests an error of {expected:.1%}")
    if expected <= max_error:
        return Choice(model, (static,))
    safer = Trial("weight-only", None, None, "not measured; it rounds no activation")
    return Choice(modes.weight_only(), (static, safer))


class _Chooser:
    def __init__(self, modes: Modes, samples: Samples, max_error: float, progress: bool) -> None:
        self._modes, self._max_error, self._progress = modes, max_error, progress
        self._function = optimize(modes.original)
        self._reference = Runner(self._function)
        runs = feeds(self._function, samples, None)  # A generator may fill one buffer again and again.
        self._runs = [copy.deepcopy(run) for run in runs] if isinstance(samples, Iterator) else list(runs)

    def trials(
        self, histograms: Mapping[str, Histogram | None] | None, profiled: Sequence[Feed]
    ) -> Iterator[tuple[onnx.ModelProto | None, Trial]]:
        if histograms is None:
            histograms, profiled = self._ranges(self._runs), self._runs
        yield self._static(histograms, profiled)
        model = self._modes.dynamic()
        if _has(model, "MatMulInteger"):
            yield model, self._measured("dynamic", [(model, self._runs)])
        model = self._modes.weight_only()
        yield model, self._measured("weight-only", [(model, self._runs)])
        model = self._modes.weight_only(8, DEFAULT_BLOCK_SIZE)
        if _has(model, "MatMulNBits"):
            yield model, self._measured("weight-only", [(model, self._runs)], DEFAULT_BLOCK_SIZE)

    def _ranges(self, runs: Sequence[Feed]) -> dict[str, Histogram | None]:
        return record_histograms(self._function, with_progress(runs, "Profiling" if self._progress else None), bins=1)

    def _static(
        self, histograms: Mapping[str, Histogram | None], profiled: Sequence[Feed]
    ) -> tuple[onnx.ModelProto | None, Trial]:
        """`profiled` are the samples that the ranges came from, if they are known."""
        count = sum(sample_count(self._function, run) for run in profiled)
        is_doubtful = 0 < count < _AMPLE_SAMPLES
        first, second = halves(self._function, profiled) if is_doubtful else ([], [])
        if is_doubtful and (count < _MIN_STATIC_SAMPLES or not second):
            return None, Trial("static", None, None, "too few samples to tell whether their ranges hold for others")
        try:
            model, _ = self._modes.static(histograms, StaticSettings())
            trial = self._measured("static", [(model, self._runs)])
            if is_doubtful and trial.error is not None and trial.error <= self._max_error:
                crossed = [
                    (self._modes.static(self._ranges(seen), StaticSettings())[0], unseen)
                    for seen, unseen in ((first, second), (second, first))
                ]
                other = self._measured("static", crossed, note=" with each half of the samples in the other's ranges")
                trial = max(trial, other, key=lambda each: each.error or 0)
        except FoxfireError as error:  # Such as a range that is not finite. A fault of the samples will come again.
            return None, Trial("static", None, None, error.message)
        return model, trial

    def _measured(
        self,
        mode: str,
        tests: Sequence[tuple[onnx.ModelProto, Sequence[Feed]]],
        block_size: int | None = None,
        note: str = "",
    ) -> Trial:
        worst, count, next_look = defaultdict[str, WorstError](WorstError), 0, _MIN_SAMPLES_TO_GIVE_UP
        runners = [(Runner(load(model)), runs) for model, runs in tests]
        work = [(runner, run) for runner, runs in runners for run in runs]
        for runner, run in with_progress(work, f"Trying {mode}" if self._progress else None):
            expected, got = self._reference.outputs(run), runner.outputs(run)
            for name in expected.keys() & got.keys():
                worst[name].add(as_array(expected[name]), as_array(got[name]))
            count += sample_count(self._function, run)
            if count >= next_look:
                if any(each.error() > _HOPELESS * self._max_error for each in worst.values()):
                    break
                next_look = 2 * count
        error, name = max(((each.error(), name) for name, each in worst.items()), default=(0.0, ""))
        if error == math.inf:
            reason = f"output {name!r} changes its shape, or where it is zero, NaN or infinite"
        elif any(each.compared for each in worst.values()):
            reason = f"error {error:.1%} at worst, in output {name!r}, on {count} sample{'s' * (count != 1)}"
        else:
            message = (
                "on these samples the original's outputs are all empty, NaN or infinite, so nothing can be measured"
            )
            raise FoxfireError(Status.INVALID_VALUE, message)
        return Trial(mode, block_size, error, reason + note)


def _has(model: onnx.ModelProto, op_type: str) -> bool:
    return any(node.op_type == op_type for node in model.graph.node)
