"""InferenceSession."""

import copy
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from foxfire.cache.sources import unread_source
from foxfire.errors import FoxfireError, Status
from foxfire.ort import errors
from foxfire.ort.binding import IOBinding, OrtValue
from foxfire.ort.metadata import ModelMetadata, NodeArg, describe_model, node_arg
from foxfire.ort.options import RunOptions, SessionOptions
from foxfire.ort.providers import CPU, ProviderOptions, Providers, check_providers
from foxfire.session import Session
from foxfire.tracing import Trace

_TERMINATED = "Exiting due to terminate flag being set to true."  # Callers tell it from other failures by this text.


class _StoppableSession(Session):
    def run_with(
        self, names: Sequence[str], feed: Mapping[str, Any], options: RunOptions | None, trace: Trace | None
    ) -> list[Any]:
        """As `run`, with ONNX Runtime's exceptions, until the options say to terminate."""
        try:
            run = self._network.prepare(feed, names, trace=trace)
        except FoxfireError as error:
            if error.status == Status.UNIDENTIFIED_NAME:
                raise ValueError(error.message) from error
            raise errors.worded(errors.InvalidArgument, error) from error
        try:
            if options is not None:
                options.runs.add(run)  # Before the flag is read, so that setting it cannot miss this run.
                if options.terminate:
                    raise errors.worded(errors.Fail, _TERMINATED)
            outputs = self._network.execute(run)
        except FoxfireError as error:
            if error.status == Status.CANCELLED:
                raise errors.worded(errors.Fail, _TERMINATED) from error
            raise errors.of_run(error) from error
        finally:
            if options is not None:
                options.runs.discard(run)
        return [outputs[name] for name in names]


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, got {type(path_or_bytes).__name__}")
        if not isinstance(sess_options, SessionOptions | None):
            raise TypeError(f"sess_options must be foxfire.ort's SessionOptions, got {type(sess_options)}")
        check_providers(providers, provider_options)
        self._options = options = copy.deepcopy(sess_options) or SessionOptions()
        if options.optimized_model_filepath:
            raise errors.not_offered("optimized_model_filepath", "leave it empty, since compiled code is cached anyway")
        if int(kwargs.get("read_config_from_model", 0)):
            raise errors.not_offered("read_config_from_model", "give the options as sess_options")
        # Libraries read this private name of ONNX Runtime's.
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fspath(path_or_bytes)
        if self._model_path is not None and not os.path.exists(self._model_path):
            raise errors.worded(errors.NoSuchFile, f"there is no file {self._model_path!r}")
        try:
            overrides = options.sizes_by_name, options.sizes_by_denotation
            self._metadata, self._sizes = unread_source(path_or_bytes).fact(describe_model, *overrides)
            self._session = _StoppableSession(path_or_bytes, threads=max(options.intra_op_num_threads, 0) or None)
        except FoxfireError as error:
            raise errors.of_load(error) from error
        self._inputs, self._outputs, self._overridable = (
            [node_arg(spec, self._sizes.get(spec.name, {})) for spec in specs]
            for specs in (
                self._session.get_inputs(),
                self._session.get_outputs(),
                self._session.get_overridable_initializers(),
            )
        )
        self._output_names = [each.name for each in self._outputs]
        self._trace = Trace() if options.enable_profiling else None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        check_providers(providers, provider_options)

    def disable_fallback(self) -> None:
        """There is no other provider to fall back to."""

    enable_fallback = disable_fallback

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        feed = {name: value.numpy() if type(value) is OrtValue else value for name, value in input_feed.items()}
        if self._sizes:
            self._check_overridden_sizes(feed)
        return self._session.run_with(output_names or self._output_names, feed, run_options, self._trace)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error)` on another thread. The error is empty if the run succeeded."""
        feed = dict(input_feed)

        def work() -> None:
            try:
                outputs, failure = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            callback(outputs, user_data, failure)

        threading.Thread(target=work, name="foxfire-run-async").start()

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        """Every failure is a RuntimeError, as in ONNX Runtime."""
        if not iobinding.buffers:
            raise RuntimeError("no output is bound")
        try:
            outputs = self.run(list(iobinding.buffers), iobinding.inputs, run_options)
        except (ValueError, errors.InvalidArgument, errors.Fail) as error:
            raise RuntimeError(f"Error in execution: {error}") from error
        iobinding.deliver(outputs)

    def end_profiling(self) -> str:
        """Write the trace of the runs so far, and return its file's name, which is empty if profiling is off."""
        trace, self._trace = self._trace, None
        if trace is None:
            return ""
        path = f"{self._options.profile_file_prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{id(self):x}.json"
        trace.save(path)
        return path

    def _check_overridden_sizes(self, feed: Mapping[str, Any]) -> None:
        for name in self._sizes.keys() & feed.keys():
            for axis, size in enumerate(np.shape(feed[name])):
                if (wanted := self._sizes[name].get(axis, size)) != size:
                    message = f"input {name!r}: the options fix axis {axis} at {wanted}, got {size}"
                    raise errors.worded(errors.InvalidArgument, message)
