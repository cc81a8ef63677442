"""The results of a proof over its seeds, formatted for the terminal and for the manual."""

import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from proofs.harness import PROOFS, Check, Proof, Status, Trial, at_most

START_MARKER, END_MARKER = "<!-- results:start -->", "<!-- results:end -->"
TABLE_HEADER = ["| Id | Task | Check | Value, by seed | Threshold | Result |", "|---|---|---|---|---|---|"]


@dataclass
class TrialResult:
    checks: list[Check]
    cpu_seconds: float


def run_trial(proof: Proof, seed: int) -> TrialResult:
    """Run one seed. An exception becomes a failed check, so that the other proofs still run."""
    checks, start = [], time.process_time()
    try:
        checks.extend(proof.run(Trial(proof.id, seed)))
        if not checks:
            raise RuntimeError(f"Proof {proof.id} yielded no checks.")
    except Exception as error:
        traceback.print_exc()
        checks.append(at_most(f"{type(error).__name__} raised", 1, 0))
    return TrialResult(checks, time.process_time() - start)


def get_worst_status(checks: list[Check]) -> Status:
    return max(check.status for check in checks)


def format_values(checks: list[Check]) -> str:
    return ", ".join(f"{check.value:.3g}" for check in checks)


def format_check(checks: list[Check]) -> str:
    """Format one named check, given its result for each seed."""
    first = checks[0]
    limit = "" if first.known_limit is None else f"; known limit {first.known_limit:.3g}"
    return f"{first.name} = {format_values(checks)} ({first.format_threshold()}{limit})"


class ProofResult:
    def __init__(self, proof: Proof, trials: list[TrialResult]) -> None:
        self.proof = proof
        self.cpu_seconds = sum(trial.cpu_seconds for trial in trials)
        self.checks_by_name: dict[str, list[Check]] = {}
        for trial in trials:
            for check in trial.checks:
                self.checks_by_name.setdefault(check.name, []).append(check)
        # The first of the checks with the worst status represents the proof in summaries.
        self.summary_checks = max(self.checks_by_name.values(), key=get_worst_status)
        self.status = get_worst_status(self.summary_checks)

    def format_details(self) -> str:
        proof = self.proof
        lines = [f"{proof.id} {proof.title} ({self.cpu_seconds:.0f} CPU s; relflow 0.4.0: {proof.reference_result})"]
        lines += [
            f"  {get_worst_status(group).label:11} {format_check(group)}" for group in self.checks_by_name.values()
        ]
        return "\n".join(lines)

    def format_summary(self) -> str:
        return f"{self.proof.id} {self.status.label}: {format_check(self.summary_checks)}"

    def format_table_row(self) -> str:
        checks, label = self.summary_checks, self.status.label
        result = label if self.status is Status.PASS else f"**{label}**"
        cells = self.proof.id, self.proof.title, checks[0].name, format_values(checks), checks[0].format_threshold()
        return f"| {' | '.join(cells)} | {result} |"


def write_results_table(page: Path, results: list[ProofResult]) -> None:
    """Rewrite the table between the markers in `page`. Proofs that are not in `results` keep their rows."""
    prefix, remainder = page.read_text(encoding="utf-8").split(START_MARKER)
    old_table, suffix = remainder.split(END_MARKER)
    rows = {line.split()[1]: line for line in old_table.splitlines() if line.startswith("| ")}
    rows |= {result.proof.id: result.format_table_row() for result in results}
    table = "\n".join([*TABLE_HEADER, *(rows[proof_id] for proof_id in sorted(PROOFS) if proof_id in rows)])
    page.write_text(f"{prefix}{START_MARKER}\n\n{table}\n\n{END_MARKER}{suffix}", encoding="utf-8")
