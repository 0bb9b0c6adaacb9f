"""Selects, by timing them, among equivalent forms of the PyTorch baselines' layers.

A form is named "family" or "family:option". Eager timings rank the options of a family. They do not rank families for
a compiled model, since the compiler fuses some and not others, so the best of each family is compiled and timed again.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

_SDPA_BACKENDS = {
    "sdpa:flash": SDPBackend.FLASH_ATTENTION,
    "sdpa:cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa:efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_GPU_DELAY_CYCLES = 30_000_000  # About 15 ms.
_TIMING_ROUNDS = 5
_FULL_TIMING_ROUNDS = 2  # Later rounds omit a form that takes over _MAX_SLOWDOWN times the fastest one's time.
_MAX_SLOWDOWN = 1.3


def get_attention_forms(device: str) -> tuple[str, ...]:
    """Returns the forms for `device`. "sdpa" lets PyTorch choose the backend, and "explicit" is two products."""
    return (*_SDPA_BACKENDS, "explicit") if device == "cuda" else ("sdpa", "explicit")


def restrict_attention_backend(form: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which scaled_dot_product_attention uses the backend that `form` names, if it names one."""
    return sdpa_kernel([_SDPA_BACKENDS[form]]) if form in _SDPA_BACKENDS else contextlib.nullcontext()


@dataclasses.dataclass
class FormChoice:
    """One decision. `set_form` applies a form to the model, and `probe(probe_input)` is the part that is timed."""

    name: str
    forms: Sequence[str]
    set_form: Callable[[str], None]
    probe: Callable[[Tensor], Tensor]
    probe_input: Tensor


class FormSelector:
    """Call `warm_up`, which may share the device with other processes, and then `select`, which needs it idle.

    For a compiled model, repeat both with `compiled=True`. `records` has each choice's timings, failures and result.
    """

    def __init__(self, choices: Sequence[FormChoice], autocast_dtype: torch.dtype | None):
        self._choices = choices
        self._autocast_dtype = autocast_dtype
        self._candidates: dict[str, list[str]] = {}
        self._probes: dict[str, Callable[[Tensor], Tensor]] = {}
        self._stage = "eager"
        self.records: dict[str, dict[str, Any]] = {
            choice.name: {"selected": choice.forms[0], "failures": {}} for choice in choices
        }

    def run_stages(self, compiled: bool) -> None:
        """Warms up and selects, for a caller that has the device to itself."""
        for compiled_stage in (False, True) if compiled else (False,):
            self.warm_up(compiled_stage)
            self.select()

    def warm_up(self, compiled: bool) -> None:
        """Runs each candidate once, which compiles it, and excludes those that the device does not support."""
        self._stage = "compiled" if compiled else "eager"
        torch._dynamo.config.recompile_limit = 32  # Each form of a probe is one recompilation.
        for choice in self._choices:
            record = self.records[choice.name]
            probe = torch.compile(choice.probe, dynamic=False, fullgraph=True) if compiled else choice.probe
            self._probes[choice.name] = probe
            candidates: dict[str, str] = {}
            for form in sorted(record["eager_ms"], key=record["eager_ms"].get) if compiled else choice.forms:
                key = form.partition(":")[0] if compiled else form
                if key in candidates:
                    continue
                choice.set_form(form)
                try:
                    self._run_probe(choice)
                    candidates[key] = form
                except torch.OutOfMemoryError:  # Excluding the form for this reason would weaken the baseline.
                    raise
                except Exception as error:
                    record["failures"][f"{form}, {self._stage}"] = f"{type(error).__name__}: {error}"[:300]
            self._candidates[choice.name] = list(candidates.values())
            if not compiled and candidates:  # The first form may be unsupported.
                record["selected"] = self._candidates[choice.name][0]
            choice.set_form(record["selected"])
        torch.cuda.empty_cache()

    def select(self) -> None:
        """Times the candidates of the last `warm_up`, and applies the fastest of each choice."""
        fastest_forms = {}
        for choice in self._choices:
            timings: dict[str, float] = {}
            for round_index in range(_TIMING_ROUNDS):
                for form in self._candidates[choice.name]:
                    if round_index >= _FULL_TIMING_ROUNDS and timings[form] > _MAX_SLOWDOWN * min(timings.values()):
                        continue
                    choice.set_form(form)
                    milliseconds = self._time_probe(choice)
                    timings[form] = min(timings.get(form, milliseconds), milliseconds)
            record = self.records[choice.name]
            record[f"{self._stage}_ms"] = timings
            fastest_forms[choice.name] = min(timings, key=timings.__getitem__, default=record["selected"])
            choice.set_form(record["selected"])  # The next choice's probe was compiled with this form.
        for choice in self._choices:
            self.records[choice.name]["selected"] = fastest_forms[choice.name]
            choice.set_form(fastest_forms[choice.name])
        torch.cuda.empty_cache()

    def _run_probe(self, choice: FormChoice) -> None:
        device_type = choice.probe_input.device.type
        with torch.autocast(device_type, torch.bfloat16, enabled=self._autocast_dtype == torch.bfloat16):
            output = self._probes[choice.name](choice.probe_input)
        if output.requires_grad:
            output.backward(output.detach())
            choice.probe_input.grad = None

    def _time_probe(self, choice: FormChoice) -> float:
        """Returns the milliseconds of one forward and backward pass."""
        if not choice.probe_input.is_cuda:
            start_time = time.perf_counter()
            self._run_probe(choice)
            return 1000 * (time.perf_counter() - start_time)
        start_event = torch.cuda.Event(enable_timing=True)
        end_event = torch.cuda.Event(enable_timing=True)
        # The delay lets the host queue all kernels first, as it does in a whole step. Launch time is then excluded.
        torch.cuda._sleep(_GPU_DELAY_CYCLES)
        start_event.record()
        self._run_probe(choice)
        end_event.record()
        end_event.synchronize()
        return start_event.elapsed_time(end_event)
