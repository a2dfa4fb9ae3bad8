"""The generated code that walks a step table and shares each step's chunks among threads.

A step's chunks are dealt into one range for each thread, so that a thread meets the same rows from step to step.
A thread takes from the front of its own range and then from the back of the others', and the step ends when its
chunks are done: a worker that is asleep or descheduled, and holds no chunk, delays nobody.

A run that is asked to give way leaves between two chunks. Its record keeps the ranges that nobody has taken.
"""

import time

from foxfire.backends.cpu.machine.builder import JUMP_WORD, Builder, Index, Val, Variable
from foxfire.backends.cpu.machine.calls import Routine

# A row of the step table: the kernel, its number of chunks, and the index of its first argument.
STEP_WORDS = 3
# A run's record, in words. FAULT becomes (step << 8) | code; TIMES is null or gets a time before and after each step.
TABLE, STEPS, BUFFERS, SCRATCH, SCRATCH_STRIDE, CANCEL, PAUSE, TIMES, FAULT, FIRST_STEP = range(10)
# How many chunks of a step that has begun nobody has taken, and from UNTAKEN on their range for each thread. Every step
# writes these, so they are a cache line away from what the workers read.
LEFT, UNTAKEN = 16, 17
# A pool's record, in bytes, with a cache line for each field that threads contend for.
THREADS, STOP, CALLERS, OWNED, SLEEPERS, JOB, DONE, MUTEX, WAKE, RANGES = 0, 8, 64, 72, 128, 192, 256, 320, 448, 576
LINE = 64
MAX_CHUNKS = (1 << 31) - 1
# About 0.2 ms: longer than the gap between steps, and short enough that an idle pool uses no processor.
_SPINS = 8192
# No earlier run tells how long a loop will take, so it comes back to Python this often.
_PAUSE_AFTER_NS = 50_000_000


def _read(k: Builder, address: Val, element: str = "i64") -> Val:
    return k.assign(element, 1, f"load atomic {element}, {address} seq_cst, align 8")


def _update(k: Builder, operation: str, address: Val, value: Index) -> Val:
    return k.assign("i64", 1, f"atomicrmw {operation} {address}, {k.value(value)} seq_cst")


def _swap_if(k: Builder, address: Val, expected: Index, value: Index) -> Val:
    pair = k.assign("i64", 1, f"cmpxchg {address}, {k.value(expected)}, {k.value(value)} seq_cst seq_cst")
    return k.assign("i1", 1, f"extractvalue {{i64, i1}} {pair.ref}, 1")


def _pause(k: Builder) -> None:
    if k.target.is_x86:
        k.call("llvm.x86.sse2.pause", returns="void")
    else:
        k.call("llvm.aarch64.isb", k.constant(15, "i32"), returns="void")


def _field(k: Builder, run: Val, index: int, element: str = "ptr") -> Val:
    return k.load(run + index * 8, element)


def _is_set(k: Builder, run: Val, flag: int) -> Val:
    return k.assign("i32", 1, f"load atomic i32, {_field(k, run, flag)} monotonic, align 4").ne(0)


def _is_live(k: Builder, run: Val) -> Val:
    return ~_is_set(k, run, CANCEL) & _read(k, run + FAULT * 8).eq(0)


def _run_chunk(k: Builder, run: Val, step: Val, chunk: Val, thread: Index) -> None:
    with k.when(_is_live(k, run)):
        table = _field(k, run, TABLE)
        row = table + step * (STEP_WORDS * 8)
        scratch = _field(k, run, SCRATCH) + _field(k, run, SCRATCH_STRIDE, "i64") * thread
        code = k.call(k.load(row, "ptr"), table + k.load(row + 16) * 8, _field(k, run, BUFFERS), chunk, scratch)
        with k.when(code.ne(0)):
            _update(k, "xchg", run + FAULT * 8, (step << 8) | code.to("i64"))


def _has_chunks(bounds: Val) -> Val:
    return (bounds >> 32) < (bounds & 0xFFFFFFFF)


def _count(bounds: Val) -> Val:
    return (bounds & 0xFFFFFFFF) - (bounds >> 32)


def _untaken(k: Builder, run: Val, thread: Index) -> Val:
    return run + UNTAKEN * 8 + k.value(thread) * 8


def _deal(k: Builder, run: Val, chunks: Val, threads: Val) -> None:
    with k.loop(0, threads) as thread:
        first, end = ((chunks * each + threads - 1) // threads for each in (thread, thread + 1))
        k.store(_untaken(k, run, thread), (first << 32) | end)


def _even_out(k: Builder, run: Val, threads: Val) -> None:
    """A worker comes only for a range of its own, so each that has none left gets half of the longest."""
    with k.loop(0, threads) as thread, k.when(~_has_chunks(k.load(_untaken(k, run, thread)))):
        longest = k.variable(_untaken(k, run, thread))
        with k.loop(0, threads) as other:
            is_longer = _count(k.load(_untaken(k, run, other))) > _count(k.load(longest.get()))
            longest.set(k.select(is_longer, _untaken(k, run, other), longest.get()))
        bounds = k.load(longest.get())
        half, end = _count(bounds) >> 1, bounds & 0xFFFFFFFF
        k.store(longest.get(), bounds - half)
        k.store(_untaken(k, run, thread), ((end - half) << 32) | end)


def _withdraw(k: Builder, pool: Val, run: Val) -> None:
    """Put the chunks that nobody holds back in the run's record. The thread holds one, so the step cannot end."""
    with k.loop(0, k.load(pool + THREADS)) as thread:
        bounds = _update(k, "xchg", pool + RANGES + thread * LINE, 0)
        with k.when(_has_chunks(bounds)):
            k.store(_untaken(k, run, thread), bounds)
            _update(k, "add", run + LEFT * 8, _count(bounds))
            _update(k, "add", pool + DONE, _count(bounds))


def _take_chunks(k: Builder, pool: Val, thread: Index) -> None:
    threads = k.load(pool + THREADS)
    with k.loop(0, threads) as distance:
        cell = pool + RANGES + (distance + thread) % threads * LINE
        bounds = k.variable(_read(k, cell))
        with k.repeat(lambda: _has_chunks(bounds.get())):
            seen, own = bounds.get(), distance.eq(0)
            with k.when(_swap_if(k, cell, seen, k.select(own, seen + (1 << 32), seen - 1))):
                # The job is read only now: it cannot change while one of its chunks is held.
                chunk = k.select(own, seen >> 32, (seen & 0xFFFFFFFF) - 1)
                run = k.load(pool + JOB, "ptr")
                _run_chunk(k, run, k.load(pool + JOB + 8), chunk, thread)
                with k.when(_is_set(k, run, PAUSE)):
                    _withdraw(k, pool, run)
                _update(k, "add", pool + DONE, 1)
            bounds.set(_read(k, cell))


def _share_step(k: Builder, pool: Val, run: Val, step: Val) -> None:
    threads, chunks = k.load(pool + THREADS), _field(k, run, LEFT, "i64")
    k.store(pool + JOB, run)
    k.store(pool + JOB + 8, step)
    k.store(run + LEFT * 8, 0)
    _update(k, "xchg", pool + DONE, 0)
    with k.loop(0, threads) as thread:
        bounds = k.load(_untaken(k, run, thread))
        k.store(_untaken(k, run, thread), 0)
        _update(k, "xchg", pool + RANGES + thread * LINE, bounds)
    with k.when(_read(k, pool + SLEEPERS) > 0):
        _wake(k, pool)
    _take_chunks(k, pool, 0)
    spins = k.variable(0)
    with k.repeat(lambda: _read(k, pool + DONE) < chunks):
        _pause(k)
        spins.set(spins.get() + 1)
        with k.when(spins.get() > _SPINS):
            k.call("sched_yield")


def _take_one(k: Builder, run: Val, step: Val, cursor: Variable) -> None:
    """Without the workers. The ranges before `cursor` are empty."""
    with k.repeat(lambda: ~_has_chunks(k.load(cursor.get()))):
        cursor.set(cursor.get() + 8)
    bounds = k.load(cursor.get())
    k.store(cursor.get(), bounds + (1 << 32))
    k.store(run + LEFT * 8, _field(k, run, LEFT, "i64") - 1)
    _run_chunk(k, run, step, bounds >> 32, 0)


def _run_step(k: Builder, pool: Val, run: Val, step: Val, chunks: Val) -> None:
    """A step of several chunks, or what is left of it. The workers join in as soon as they are free."""
    threads, cursor = k.load(pool + THREADS), k.variable(_untaken(k, run, 0))
    with k.when(_field(k, run, LEFT, "i64").eq(0)):
        _deal(k, run, chunks, threads)
        k.store(run + LEFT * 8, chunks)
    with k.repeat(lambda: (_read(k, run + LEFT * 8) > 0) & _is_live(k, run)):
        _leave_if(k, pool, run, step, _is_set(k, run, PAUSE))
        is_alone = k.variable(1)
        is_free = (_read(k, pool + CALLERS) < threads) & _read(k, pool + OWNED).eq(0)
        with k.when(is_free), k.when(_swap_if(k, pool + OWNED, 0, 1)):
            with k.when(_field(k, run, LEFT, "i64") < chunks):
                _even_out(k, run, threads)
            _share_step(k, pool, run, step)
            _update(k, "xchg", pool + OWNED, 0)
            cursor.set(_untaken(k, run, 0))
            is_alone.set(0)
        with k.when(is_alone.get().ne(0)):
            _take_one(k, run, step, cursor)


def _leave_if(k: Builder, pool: Val, run: Val, step: Val, condition: Val) -> None:
    with k.when(condition):
        k.store(run + FIRST_STEP * 8, step)
        _update(k, "sub", pool + CALLERS, 1)
        k.leave(1)


def _wake(k: Builder, pool: Val) -> None:
    k.call("pthread_mutex_lock", pool + MUTEX)
    k.call("pthread_cond_broadcast", pool + WAKE)
    k.call("pthread_mutex_unlock", pool + MUTEX)


def _now(k: Builder) -> Val:
    now = k.stack("[2 x i64]")
    k.call("clock_gettime", k.constant(time.CLOCK_MONOTONIC, "i32"), now)
    return k.load(now) * 1_000_000_000 + k.load(now + 8)


def _stamp(k: Builder, run: Val, index: Index) -> None:
    with k.when(_field(k, run, TIMES, "i64").ne(0)):
        k.store(_field(k, run, TIMES) + k.value(index) * 8, _now(k))


def _walk(k: Builder, pool: Val, run: Val) -> None:
    """Run every step. One caller at a time has the workers; the others compute alone meanwhile.

    It returns 1 if it has only paused, and is to be called again.
    """
    jump = _field(k, run, BUFFERS) + JUMP_WORD * 8
    _update(k, "add", pool + CALLERS, 1)
    step, pause_ns = k.variable(_field(k, run, FIRST_STEP, "i64")), k.variable(0)
    with k.when(_field(k, run, LEFT, "i64").eq(0) & step.get().eq(0)):
        _stamp(k, run, 0)
    with k.repeat(lambda: (step.get() < _field(k, run, STEPS, "i64")) & _is_live(k, run)):
        chunks = k.load(_field(k, run, TABLE) + step.get() * (STEP_WORDS * 8) + 8)
        _leave_if(k, pool, run, step.get(), _is_set(k, run, PAUSE))
        with k.when(chunks.eq(1)):
            _run_chunk(k, run, step.get(), k.constant(0), 0)
        with k.when(chunks > 1):
            _run_step(k, pool, run, step.get(), chunks)
        distance = k.load(jump)
        k.store(jump, 0)
        step.set(step.get() + 1 + distance)
        _stamp(k, run, step.get())
        with k.when(distance < 0):
            now = _now(k)
            pause_ns.set(k.select(pause_ns.get().eq(0), now + _PAUSE_AFTER_NS, pause_ns.get()))
            _leave_if(k, pool, run, step.get(), now > pause_ns.get())
    _update(k, "sub", pool + CALLERS, 1)


def _work(k: Builder, pool: Val, thread: Val) -> None:
    """A worker's life. It stands back while callers and the workers before it fill the budget."""

    def is_wanted() -> Val:
        has_room = _read(k, pool + CALLERS) + thread <= k.load(pool + THREADS)
        return _has_chunks(_read(k, pool + RANGES + thread * LINE)) & has_room

    spins = k.variable(0)
    with k.repeat(lambda: _read(k, pool + STOP).eq(0)):
        with k.when(is_wanted()):
            _take_chunks(k, pool, thread)
            spins.set(0)
        _pause(k)
        spins.set(spins.get() + 1)
        with k.when(spins.get() > _SPINS):
            k.call("pthread_mutex_lock", pool + MUTEX)
            _update(k, "add", pool + SLEEPERS, 1)
            with k.when(~is_wanted() & _read(k, pool + STOP).eq(0)):
                k.call("pthread_cond_wait", pool + WAKE, pool + MUTEX)
            _update(k, "sub", pool + SLEEPERS, 1)
            k.call("pthread_mutex_unlock", pool + MUTEX)
            spins.set(0)


def _prepare(k: Builder, pool: Val) -> None:
    defaults = Val(k, "ptr", 1, "null")
    k.call("pthread_mutex_init", pool + MUTEX, defaults)
    k.call("pthread_cond_init", pool + WAKE, defaults)


def _stop(k: Builder, pool: Val) -> None:
    _update(k, "xchg", pool + STOP, 1)
    _wake(k, pool)


ROUTINES = {
    "prepare": Routine(_prepare, ("ptr",)),
    "walk": Routine(_walk, ("ptr", "ptr")),
    "work": Routine(_work, ("ptr", "i64")),
    "stop": Routine(_stop, ("ptr",)),
}
