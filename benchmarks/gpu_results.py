"""Derives each case's outcome from its jobs' records, as results.json and as a table."""

from collections.abc import Mapping

from benchmarks.gpu_context import Record
from benchmarks.pretrain_step import BASELINE_VARIANTS
from satjax.messages import aligned

CaseRecords = Mapping[str, Mapping[str, Record]]  # By case, and then by job.
KERNELS_OFF = "satjax-kernels-off"
_SINGLE_JOB_CASES = ("parity", "primitives", "train")


def summarize_cases(records: CaseRecords, titles: Mapping[str, str]) -> dict[str, Record]:
    """Returns each case's records, with a "row" if it has a rate and a "failure" if it failed or did not finish.

    A baseline variant without a result fails its case only if no variant has one.
    """
    results: dict[str, Record] = {}
    for case_name, case_records in records.items():
        # Copies, since the jobs' threads are still adding keys.
        jobs = {name: {"status": "unfinished", **record.copy()} for name, record in case_records.items()}
        result: Record = dict(jobs["satjax"] if case_name in _SINGLE_JOB_CASES else jobs)
        failures = {
            name: f"{record['status']} ({record.get('reason', 'still running')})"
            for name, record in jobs.items()
            if record["status"] not in ("ok", "skipped")
        }
        variants = [name for name in jobs if name in BASELINE_VARIANTS]
        if any(jobs[name]["status"] == "ok" for name in variants):
            failures = {name: failure for name, failure in failures.items() if name not in variants}
        if failures:
            result["failure"] = "; ".join(f"{name}: {failure}" for name, failure in failures.items())
        if any("median" in record for record in jobs.values()):
            result["row"] = _create_row(case_name, titles[case_name], jobs)
        results[case_name] = result
    bare_step_rate = results.get("step", {}).get("satjax", {}).get("median")
    if bare_step_rate and "row" in results.get("train", {}):
        row = results["train"]["row"]
        row.update(peer=bare_step_rate, peer_kind="bare step", ratio=row["satjax"] / bare_step_rate)
    return results


def _create_row(case_name: str, title: str, jobs: Mapping[str, Record]) -> Record:
    variants = {name: record for name, record in jobs.items() if name in BASELINE_VARIANTS}
    baseline_rates = {name: record["median"] for name, record in variants.items() if "median" in record}
    best_variant = max(baseline_rates, key=baseline_rates.__getitem__, default=None)
    satjax_rate = jobs["satjax"].get("median")
    baseline_rate = baseline_rates[best_variant] if best_variant else None
    return {
        "case": title,
        "satjax": satjax_rate,
        "peer": baseline_rate,
        "unit": "megapixels/s" if case_name == "predict" else "images/s",
        "ratio": satjax_rate / baseline_rate if satjax_rate and baseline_rate else None,
        "peer_kind": best_variant,
        "satjax_kernels_off": jobs.get(KERNELS_OFF, {}).get("median"),
        "peer_rates": baseline_rates,
        "peers_without_result": {
            name: record["status"] for name, record in variants.items() if name not in baseline_rates
        },
    }


def format_results(results: Mapping[str, Record]) -> str:
    """Returns one line for each failure and check, and then a table of the rates."""
    lines = []
    table = [["Case", "Unit", "satjax", "Kernels off", "Baseline", "Ratio", "Best variant", "Without a result"]]
    for case_name, result in results.items():
        if "failure" in result:
            lines.append(f"{case_name}: FAILED. {' '.join(result['failure'].split())[:400]}")
        lines += [f"{case_name}: {detail}" for detail in _format_details(case_name, result)]
        if row := result.get("row"):
            rates = [_format_number(row[key]) for key in ("satjax", "satjax_kernels_off", "peer", "ratio")]
            missing = ", ".join(f"{name} ({status})" for name, status in row["peers_without_result"].items())
            table.append([case_name, row["unit"], *rates, row["peer_kind"] or "-", missing or "-"])
    return "\n".join([*lines, aligned(table)] if len(table) > 1 else lines)


def _format_details(case_name: str, result: Record) -> list[str]:
    if (satjax_record := result.get("satjax", result)).get("status") == "skipped":
        return [f"skipped. {satjax_record['reason']}"]
    if case_name == "parity":
        return [f"{name} error {result[name]['error']:.1e}" for name in ("float32", "bfloat16") if name in result]
    if case_name == "primitives":
        return [f"{name}, {milliseconds:.3g} ms" for name, milliseconds in result.get("milliseconds", {}).items()]
    if case_name == "train" and "input_wait" in result:
        return [f"first step after {result['first_step_seconds']:.0f} s, input_wait {result['input_wait']:.1%}"]
    if case_name == "kernels":
        selections = {
            name: record["operations"]
            for name, record in result.items()
            if name != "failure" and "operations" in record
        }
        return [
            f"{name} uses a kernel for {sum(row['config'] is not None for row in operations)} of {len(operations)}"
            for name, operations in selections.items()
        ]
    return []


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.3g}" if value < 1000 else f"{value:,.0f}"
