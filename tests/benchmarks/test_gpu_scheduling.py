import functools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from benchmarks import gpu_scheduler, staged_kernel_selection
from benchmarks.gpu_context import run_job
from benchmarks.gpu_measurements import MEMORY_ESTIMATES, StepMeasurements, require_modules
from benchmarks.gpu_results import format_results, summarize_cases
from benchmarks.gpu_scheduler import DeviceMemory, Scheduler
from benchmarks.worker import Worker, WorkerError, WorkerTimeoutError
from satjax.ops import kernel_tuning

TIMEOUT_SECONDS = 120


class FakeProcess:
    def __init__(self):
        self.paused = False
        self.killed = False

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def kill(self):
        self.killed = True

    close = kill


def create_scheduler(query_memory=lambda: DeviceMemory(80, 80)):
    return Scheduler(time.monotonic() + TIMEOUT_SECONDS, TIMEOUT_SECONDS, query_memory)


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_exclusive_section_pauses_other_jobs_and_resumes_them_after_failure():
    with create_scheduler() as scheduler:
        job = scheduler.create_job(evictable=False)
        own_process = job.start_process(FakeProcess)
        other_process = scheduler.create_job(evictable=False).start_process(FakeProcess)
        with pytest.raises(WorkerError), job.run_exclusively(10, "timing"):
            assert other_process.paused and not own_process.paused
            raise WorkerError
        assert own_process.killed and not other_process.paused and not other_process.killed
    assert other_process.killed


def test_waiting_reservations_are_granted_in_priority_order():
    granted_priorities = []

    def reserve_memory(job):
        with job.reserve_memory(50, "working"):
            granted_priorities.append(job.priority)

    with ThreadPoolExecutor() as executor, create_scheduler() as scheduler:
        jobs = [scheduler.create_job(evictable=False) for _ in range(3)]
        with jobs[2].reserve_memory(50, "working"):
            futures = [executor.submit(reserve_memory, job) for job in (jobs[1], jobs[0])]
            wait_until(lambda: len(scheduler._requests) == 3)
            assert not granted_priorities
        for future in futures:
            future.result()
    assert granted_priorities == [0, 1]


def test_stalled_request_evicts_lowest_priority_job_which_then_restarts(monkeypatch):
    monkeypatch.setattr(gpu_scheduler, "_EVICTION_DELAY_SECONDS", 0)
    monkeypatch.setattr(gpu_scheduler, "_MEMORY_TIMEOUT_SECONDS", math.inf)
    monkeypatch.setattr(gpu_scheduler, "_has_free_host_memory", lambda: True)
    processes = []
    record = {}

    def query_memory():
        return DeviceMemory(80 - 20 * sum(not process.killed for process in processes), 80)

    def measure(job, record):
        processes.append(job.start_process(FakeProcess))
        if len(processes) == 2:
            wait_until(lambda: processes[1].killed)
            raise WorkerError("The process exited.")

    with ThreadPoolExecutor() as executor, create_scheduler(query_memory) as scheduler:
        job = scheduler.create_job(evictable=False)
        processes.append(scheduler.create_job(evictable=True).start_process(FakeProcess))
        future = executor.submit(run_job, scheduler.create_job(evictable=True), measure, record)
        wait_until(lambda: len(processes) == 2)
        with job.run_exclusively(50, "timing"):
            assert [process.killed for process in processes] == [False, True]
        future.result()
    assert record["status"] == "ok" and len(processes) == 3


def test_request_waits_for_progressing_job_instead_of_evicting(monkeypatch):
    monkeypatch.setattr(gpu_scheduler, "_EVICTION_DELAY_SECONDS", 0.1)
    monkeypatch.setattr(gpu_scheduler, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(gpu_scheduler, "_has_free_host_memory", lambda: True)
    query_count = 0

    def query_memory():
        nonlocal query_count
        query_count += 1
        return DeviceMemory(80 if query_count > 30 else 10, 80)

    with create_scheduler(query_memory) as scheduler:
        job = scheduler.create_job(evictable=False)
        scheduler.create_job(evictable=False).start_process(FakeProcess)
        evictable_process = scheduler.create_job(evictable=True).start_process(FakeProcess)
        with job.run_exclusively(50, "timing"):
            assert query_count > 30 and not evictable_process.killed


@pytest.mark.parametrize(
    ("error", "retry_any_error", "expected_status", "expected_attempt_count"),
    [
        (WorkerError("torch.OutOfMemoryError: CUDA out of memory."), False, "out of memory", 2),
        (WorkerError("ValueError"), False, "failed", 1),
        (WorkerError("ValueError"), True, "failed", 2),
        (KeyError("median"), False, "failed", 1),
        (WorkerTimeoutError(), True, "unfinished", 1),
    ],
)
def test_run_job_records_failure(error, retry_any_error, expected_status, expected_attempt_count):
    processes = []
    record = {}

    def measure(job, record):
        processes.append(job.start_process(FakeProcess))
        raise error

    with create_scheduler() as scheduler:
        run_job(scheduler.create_job(evictable=False), measure, record, retry_any_error)
        assert all(process.killed for process in processes)
    assert record["status"] == expected_status and len(processes) == expected_attempt_count


def test_expired_time_limit_leaves_job_unfinished():
    record = {}
    with Scheduler(time.monotonic(), TIMEOUT_SECONDS) as scheduler:
        run_job(scheduler.create_job(evictable=False), lambda job, _: job.start_process(FakeProcess), record)
    assert record["status"] == "unfinished"


def test_missing_module_skips_case_without_failure():
    record = {}
    with create_scheduler() as scheduler:
        run_job(scheduler.create_job(evictable=False), lambda *_: require_modules("absent_module"), record)
    results = summarize_cases({"train": {"satjax": record}}, {})
    assert "failure" not in results["train"]
    assert format_results(results) == "train: skipped. Not installed: absent_module."


@pytest.mark.parametrize(
    ("config", "failures", "is_failure"), [(None, ["mismatch"], True), (None, [], False), ({}, ["too large"], False)]
)
def test_kernels_case_fails_if_every_config_failed(config, failures, is_failure):
    operations = [{"operation": "mlp", "shapes": "[4, 8]", "config": config, "failures": failures}]
    context = mock.Mock()
    context.get_memory_bytes.return_value = 0
    context.start_worker.return_value.call.return_value = operations
    step = StepMeasurements(context, "step", mock.Mock(), MEMORY_ESTIMATES["scalemae"])
    record = {}
    with create_scheduler() as scheduler:
        run_job(scheduler.create_job(evictable=False), step.select_kernels, record)
    results = summarize_cases({"kernels": {"step": record}}, {})
    assert results["kernels"]["step"]["operations"] == operations
    assert ("failure" in results["kernels"]) == is_failure == ("FAILED" in format_results(results))


def test_staged_selection_measures_only_in_second_stage(monkeypatch):
    measure_request = mock.Mock(return_value="record")
    step = mock.Mock()
    step.select_kernels = lambda batch_size: [kernel_tuning._measure_request(batch_size)]
    monkeypatch.setattr(kernel_tuning, "_measure_request", measure_request)
    monkeypatch.setattr(staged_kernel_selection, "SatjaxStep", lambda *args: step)
    selection = staged_kernel_selection.StagedKernelSelection(None, 5)
    needs_device = selection.compile_candidates(4)
    early_call_count = measure_request.call_count
    assert selection.measure_candidates() == ["record"]
    assert needs_device and early_call_count == 0


def test_row_names_fastest_variant_and_those_without_result():
    records = {
        "satjax": {"status": "ok", "median": 900.0},
        "eager": {"status": "ok", "median": 200.0},
        "compiled": {"status": "ok", "median": 450.0},
        "max-autotune": {"status": "unfinished", "reason": "timeout"},
    }
    results = summarize_cases({"step": records}, {"step": "title"})
    row = results["step"]["row"]
    assert "failure" not in results["step"]
    assert (row["ratio"], row["peer_kind"]) == (2.0, "compiled")
    assert row["peers_without_result"] == {"max-autotune": "unfinished"}
    assert "max-autotune (unfinished)" in format_results(results)

    del records["eager"], records["compiled"]
    result = summarize_cases({"step": records}, {"step": "title"})["step"]
    assert "max-autotune" in result["failure"] and result["row"]["satjax"] == 900 and result["row"]["ratio"] is None


def test_worker_reports_errors_and_does_not_run_while_paused():
    with Worker("fractions") as worker:
        call = functools.partial(worker.call, timeout=TIMEOUT_SECONDS)
        with pytest.raises(WorkerError, match="ZeroDivisionError"):
            worker.create_object("fractions:Fraction", 1, 0)
        worker.create_object("fractions:Fraction", 3, 4)
        worker.pause()
        worker.resume()
        assert call("denominator.bit_length") == 3
        worker.pause()
        worker.pause()
        worker.resume()
        with pytest.raises(WorkerTimeoutError):
            worker.call("as_integer_ratio", timeout=0.2)
