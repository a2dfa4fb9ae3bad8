"""An ensemble: each of its steps is a request to another model, made as soon as its inputs are there."""

import functools
import math
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import HostManager, Run
from foxfire.host.running.job import as_foxfire_error
from foxfire.host.running.threads import Workers
from foxfire.values import to_host
from foxfire_server.repository.executors import steps
from foxfire_server.repository.executors.hostless import HostlessExecutor
from foxfire_server.repository.executors.steps import Passed, StepOutcome
from foxfire_server.repository.executors.wiring import EnsembleStep
from foxfire_server.repository.served import RequestOptions, ServedModel
from foxfire_server.repository.signature import Signature


class _Progress:
    """How far one request has come. A value is kept only while it has `readers` to come; the caller is one."""

    def __init__(self, run: Run, options: RequestOptions, needed: Sequence[EnsembleStep], has_rows: bool) -> None:
        self.run, self.options = run, options
        self.deadline_ns = math.inf
        self.values = {name: Passed(value, has_rows) for name, value in run.inputs.items()}
        self.readers = Counter([*run.requested, *(name for step in needed for name in step.inputs.values())])
        self.waiting = list(needed)
        self.unfinished = {step.index for step in needed}
        self.running: dict[int, Run] = {}

    def take_ready(self) -> list[tuple[EnsembleStep, dict[str, Passed]]]:
        """The steps that can start, with their inputs. An optional input that the request left out stays out."""
        ready = [step for step in self.waiting if not step.after & self.unfinished]
        self.waiting = [step for step in self.waiting if step.after & self.unfinished]
        taken = [
            (step, {key: self.values[name] for key, name in step.inputs.items() if name in self.values})
            for step in ready
        ]
        self.readers.subtract(name for step in ready for name in step.inputs.values())
        self.values = {name: value for name, value in self.values.items() if self.readers[name] > 0}
        return taken


class EnsembleExecutor(HostlessExecutor):
    """`members` has the model of each step. They stay loaded until it is released, which calls `let_go`."""

    def __init__(
        self,
        host: HostManager,
        name: str,
        signature: Signature,
        plan: Sequence[EnsembleStep],
        members: Sequence[ServedModel],
        let_go: Callable[[], None],
    ) -> None:
        super().__init__(host, name, signature)
        self.members, self._plan, self._let_go = members, plan, let_go
        self._makers = {name: step for step in plan for name in step.outputs.values()}
        self._progress: dict[Run, _Progress] = {}
        self._lines: dict[int | str, deque[_Progress]] = {}  # By sequence. It is the turn of the first.
        self._workers = Workers()

    @property
    def queue_depth(self) -> int:
        return sum(len(line) - 1 for line in self._lines.copy().values() if line)

    def submit(self, inputs: Mapping[str, Any], outputs: Sequence[str], options: RequestOptions, *, wait: bool) -> Run:
        run, mark = self._prepare(inputs, outputs, options, {}), options.sequence
        # A step of a sequence is run for its state, whether or not its outputs are asked for.
        needed = self._plan if mark is not None else self._steps_for(outputs)
        progress = _Progress(run, options._replace(on_prepared=None, trace=run.trace), needed, self.signature.batched)
        with self._lock:
            if run.ended_ns:
                return run
            self._admit(run)
            progress.deadline_ns, self._progress[run] = run.expires_ns, progress
            if mark is not None:  # Or it could overtake in a step that keeps no order, on its way to one that does.
                line = self._lines.setdefault(mark.id, deque())
                line.append(progress)
                if len(line) > 1:
                    return run
        self._begin(progress)
        return run

    def cancel(self, run: Run, cause: FoxfireError) -> None:
        self._finish(run, cause)

    def release(self) -> None:
        self._drain()
        self._workers.close()
        self._let_go()

    def _steps_for(self, outputs: Sequence[str]) -> list[EnsembleStep]:
        needed: set[int] = set()
        pending = [self._makers[name].index for name in outputs if name in self._makers]
        while pending:
            if (index := pending.pop()) not in needed:
                needed.add(index)
                pending += self._plan[index].after
        return [step for step in self._plan if step.index in needed]

    def _begin(self, progress: _Progress) -> None:
        run = progress.run
        with self._lock:
            if run.ended_ns:
                return
            run.mark_started(time.monotonic_ns())
            run.leads_batch, run.batch_size = True, run.rows
            ready = progress.take_ready()
        if ready:
            self._start(progress, ready)
        else:
            self._answer(progress)

    def _start(self, progress: _Progress, ready: Sequence[tuple[EnsembleStep, dict[str, Passed]]]) -> None:
        for step, inputs in ready:
            if progress.run.ended_ns:
                return
            options = progress.options
            if progress.deadline_ns != math.inf:
                options = options._replace(timeout=(progress.deadline_ns - time.monotonic_ns()) / 1e9)
            wanted = [key for key, name in step.outputs.items() if progress.readers[name] > 0] or list(step.outputs)
            done = functools.partial(self._step_done, progress, step)
            if (step_run := steps.call(self.members[step.index], inputs, wanted, options, done)) is None:
                continue
            with self._lock:
                if step.index in progress.unfinished:
                    progress.running[step.index] = step_run
            if progress.run.ended_ns:
                step_run.cancel()

    def _step_done(self, progress: _Progress, step: EnsembleStep, outcome: StepOutcome) -> None:
        if isinstance(outcome, FoxfireError):
            self._finish(progress.run, outcome.within(str(step)))
            return
        with self._lock:
            progress.unfinished.remove(step.index)
            progress.running.pop(step.index, None)
            progress.values |= {name: outcome[key] for key, name in step.outputs.items() if key in outcome}
            ready, is_last = progress.take_ready(), not progress.unfinished
        if is_last:
            self._answer(progress)
        else:
            self._start(progress, ready)

    def _answer(self, progress: _Progress) -> None:
        run = progress.run
        try:
            self._finish(run, {name: self._output(progress, name) for name in run.requested})
        except Exception as error:
            self._finish(run, as_foxfire_error(error, f"model {self.name!r}"))

    def _output(self, progress: _Progress, name: str) -> Any:
        if name not in progress.values:
            maker = self._makers.get(name, "the request")
            raise FoxfireError(Status.INTERNAL_ERROR, f"{maker} gave nothing for the output {name!r}")
        value = steps.fit(progress.values[name], self.signature.outputs[name].inner_shape, self.signature.batched)
        return value if progress.run.is_step else to_host(value)

    def _finish(self, run: Run, outcome: dict[str, Any] | FoxfireError) -> None:
        if not self._end(run, outcome):
            return
        with self._lock:
            if (progress := self._progress.pop(run, None)) is None:  # It was cancelled before it was admitted.
                return
            others, following = list(progress.running.values()), self._leave_line(progress)
        for step_run in others:
            step_run.cancel()
        if following is not None:
            try:  # On another thread, or a line of requests that fail at once would nest their calls.
                self._workers.submit(functools.partial(self._begin, following))
            except FoxfireError as error:
                self._finish(following.run, error)

    def _leave_line(self, progress: _Progress) -> _Progress | None:
        """The request of its sequence whose turn has come thereby, if any."""
        if (mark := progress.options.sequence) is None:
            return None
        line = self._lines[mark.id]
        had_turn = line[0] is progress
        line.remove(progress)
        if not line:
            del self._lines[mark.id]
        return line[0] if line and had_turn else None
