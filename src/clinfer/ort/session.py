"""ONNX Runtime's InferenceSession, on clinfer where it can be and on the real one where it must."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from clinfer.engine.session import engine_of
from clinfer.errors import ClinferError, UnsupportedError
from clinfer.models.sources import resolve_source
from clinfer.ort import real
from clinfer.ort.binding import IOBinding
from clinfer.ort.engine import Engine, log, may_hand_over
from clinfer.ort.options import SessionOptions, fixed_sizes, needs_onnxruntime
from clinfer.ort.rules import Placement, placement_of
from clinfer.ort.values import DEVICE_TYPE, OrtValue, device_value, host_value
from clinfer.runtime.description import ModelMetadata, NodeArg, Port, node_arg

# Azure's provider computes nothing. CPU builds list it, and programs pass the whole list on.
_TAKEN_OVER = (real.CPU_PROVIDER, "AzureExecutionProvider")

Providers = Sequence[str | tuple[str, Mapping[str, Any]]] | None
ProviderOptions = Sequence[Mapping[str, Any]] | None


class InferenceSession:
    _left_to: Any = None  # the real session, where this one is only its front

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **kwargs: Any,
    ) -> None:
        self._model = path_or_bytes
        self._sess_options = SessionOptions() if sess_options is None else sess_options
        self._keywords = kwargs
        self._set_up(providers, provider_options)

    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        self._set_up(providers, provider_options)

    def _set_up(self, providers: Providers, provider_options: ProviderOptions) -> None:
        asked = _options_by_provider(providers, provider_options)
        label = os.fsdecode(self._model) if isinstance(self._model, str | os.PathLike) else "<bytes>"
        placement = self._placement = placement_of(label, asked.get(real.PROVIDER, {}))
        others = [(name, options) for name, options in asked.items() if name != real.PROVIDER]
        options, keywords = self._sess_options, self._keywords

        def open_onnxruntime(model: Any, providers: Sequence[Any] = ()) -> Any:
            return real.original("InferenceSession", f"Running '{label}'")(
                model, options, list(providers or [real.CPU_PROVIDER]), **keywords
            )

        reason = _reason_to_leave(placement, list(asked), options)
        if not reason:
            try:
                self._take_over(open_onnxruntime)
                return
            except ClinferError as error:
                if not may_hand_over(placement):
                    raise
                reason = str(error)
        self._left_to = open_onnxruntime(self._model, others)
        log.warning(f"{label}: left to ONNX Runtime ({self._left_to.get_providers()[0]}). {reason}")

    def _take_over(self, open_onnxruntime: Callable[[Any], Any]) -> None:
        sizes = fixed_sizes(self._sess_options)
        threads = max(getattr(self._sess_options, "intra_op_num_threads", 0), 0) or None
        self._engine = Engine(resolve_source(self._model), self._placement, sizes, open_onnxruntime, threads)
        described = self._engine.description
        self._inputs = [_argument(port, sizes) for port in described.inputs]
        self._outputs = [_argument(port, sizes) for port in described.outputs]
        self._dtypes = {port.name: port.dtype for port in described.inputs if port.type.startswith("tensor")}
        self._scalars = {
            port.name for port in described.inputs if port.shape == () and port.name in self._dtypes
        }
        self._left_to = None

    def __getattr__(self, name: str) -> Any:
        if self._left_to is None:
            raise AttributeError(f"A session of clinfer.ort has no {name!r}.")
        return getattr(self._left_to, name)

    def get_inputs(self) -> list[NodeArg]:
        return self._left_to.get_inputs() if self._left_to else list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return self._left_to.get_outputs() if self._left_to else list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._left_to:
            return self._left_to.get_overridable_initializers()
        return [*map(node_arg, self._engine.description.overridable)]

    def get_modelmeta(self) -> ModelMetadata:
        return self._left_to.get_modelmeta() if self._left_to else self._engine.description.metadata

    def get_session_options(self) -> Any:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._left_to.get_providers() if self._left_to else list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        if self._left_to:
            return self._left_to.get_provider_options()
        if self._engine.is_onnxruntime:
            return {real.CPU_PROVIDER: {}}
        ours = asdict(self._placement) | {
            "device": self._engine.device.name,
            "precision": self._engine.precision,
        }
        return {real.PROVIDER: ours, real.CPU_PROVIDER: {}}

    @property
    def _providers(self) -> list[str]:  # private, but widely read
        return self.get_providers()

    @property
    def _model_path(self) -> str | None:  # likewise
        return os.fsdecode(self._model) if isinstance(self._model, str | os.PathLike) else None

    @property
    def _model_bytes(self) -> bytes | None:
        return self._model if isinstance(self._model, bytes) else None

    _inputs_meta, _outputs_meta = property(get_inputs), property(get_outputs)

    def enable_fallback(self) -> None:
        """About changing providers after a failed run, which only the real engine does."""
        if self._left_to:
            self._left_to.enable_fallback()

    def disable_fallback(self) -> None:
        if self._left_to:
            self._left_to.disable_fallback()

    def end_profiling(self) -> str:
        return self._left_to.end_profiling() if self._left_to else ""

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        if self._left_to:
            return self._left_to.run(output_names, input_feed, run_options)
        _check_run_options(run_options)
        feeds = self._host_feeds(input_feed)
        names = None if output_names is None else list(output_names) or None
        try:
            outputs = self._engine.session(lambda: feeds).run(names, feeds)
        except ClinferError as error:
            outputs = self._after_refusal(error).run(names, feeds)
        return [*map(_with_strings_as_objects, outputs)]

    def warm_up(self) -> None:
        """As on clinfer's own session. ONNX Runtime has no such method."""
        if not self._left_to:
            self._engine.warm_up()

    def _after_refusal(self, error: ClinferError) -> Any:
        """Gives the real engine, if that can do what clinfer can't."""
        if isinstance(error, UnsupportedError) and may_hand_over(self._placement):
            return self._engine.hand_over(str(error))
        raise real.RunError(str(error)) from None

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        def work() -> None:
            try:
                results, failure = self.run(output_names, input_feed, run_options), ""
            except Exception as error:  # the callback is the only way to tell the caller
                results, failure = [], str(error)
            callback(results, user_data, failure)

        threading.Thread(target=work).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        if self._left_to:
            return self._left_to.run_with_ort_values(output_names, input_dict_ort_values, run_options)
        names = output_names or [output.name for output in self.get_outputs()]
        return self._run_values(dict.fromkeys(names, "cpu"), input_dict_ort_values, run_options)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if self._left_to:
            self._left_to.run_with_iobinding(iobinding, run_options)
        else:
            iobinding._run(run_options)

    def _run_values(
        self, places: Mapping[str, str], inputs: Mapping[str, Any], run_options: Any
    ) -> list[OrtValue]:
        """Run, and leave each named output on the type of device given for it."""
        _check_run_options(run_options)
        session = self._engine.session(lambda: self._host_feeds(inputs))
        given = [value.device_name() for value in inputs.values() if isinstance(value, OrtValue)]
        if DEVICE_TYPE in (*given, *places.values()) and hasattr(session, "run_on_device"):
            if unknown := places.keys() - {output.name for output in self._outputs}:
                raise ClinferError(f"The model has no output named {min(unknown)!r}.")
            resident = {name: device_value(value, session) for name, value in inputs.items()}
            results = engine_of(session).complete(resident)
            named = dict(zip((output.name for output in self._outputs), results, strict=True))
            return [
                OrtValue(named[name], place, session)
                if place == DEVICE_TYPE
                else OrtValue(named[name].numpy())
                for name, place in places.items()
            ]
        results = session.run(list(places), self._host_feeds(inputs))
        return [OrtValue(result, place) for result, place in zip(results, places.values(), strict=True)]

    def _host_feeds(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        feeds = dict(inputs)
        for name, value in inputs.items():
            if isinstance(value, list) and self._dtypes.get(name):  # ONNX Runtime takes lists for tensors
                feeds[name] = np.array(value, self._dtypes[name])
            elif not isinstance(value, np.ndarray):
                feeds[name] = host_value(value)
            elif name in self._scalars and value.size == 1:  # and a scalar in any shape
                feeds[name] = value.reshape(())
        return feeds


def _options_by_provider(providers: Providers, options: ProviderOptions) -> dict[str, Mapping[str, Any]]:
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if options is not None and listed and len(options) != len(listed):
        raise ClinferError("provider_options must have one entry for each of the providers.")
    asked: dict[str, Mapping[str, Any]] = {}
    for position, provider in enumerate(listed):
        if isinstance(provider, str):
            asked.setdefault(provider, options[position] if options else {})
        else:
            asked.setdefault(*provider)
    return asked


def _reason_to_leave(placement: Placement, providers: list[str], options: Any) -> str:
    if placement.engine == "onnxruntime":
        return "That engine was chosen."
    if feature := needs_onnxruntime(options):
        return f"Its options use {feature}."
    # Providers after ours are second choices, and without the real engine there are no others.
    ahead = providers[: providers.index(real.PROVIDER)] if real.PROVIDER in providers else providers
    foreign = [name for name in ahead if name not in _TAKEN_OVER]
    if foreign and real.IS_INSTALLED and placement.engine != "clinfer":
        return f"It asks for {foreign[0]}; the engine 'clinfer' takes it over all the same."
    return ""


def _argument(port: Port, sizes: Mapping[Any, int]) -> NodeArg:
    return NodeArg(port.name, port.type, [sizes.get(size, size) for size in port.shape or ()])


def _with_strings_as_objects(output: Any) -> Any:
    return output.astype(object) if isinstance(output, np.ndarray) and output.dtype.kind == "U" else output


def _check_run_options(options: Any) -> None:
    if options is None:
        return
    if options.terminate:
        raise ClinferError("The run was not started, because its options have terminate set.")
    if feature := needs_onnxruntime(options):
        raise ClinferError(
            f"Only ONNX Runtime can honour {feature}. Choose the engine 'onnxruntime' for this model."
        )
