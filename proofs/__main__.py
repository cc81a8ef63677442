"""Run the synthetic experiments and print each one's checks. Exits with 1 if a check fails, except at a known limit."""

import argparse
import importlib
import multiprocessing
import os
import pkgutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from proofs.harness import PROOFS, Proof, Status
from proofs.report import ProofResult, run_trial, write_results_table

PACKAGE_DIRECTORY = Path(__file__).parent
MANUAL_PAGE = PACKAGE_DIRECTORY.parent / "docs" / "proofs.md"


def load_proofs() -> list[Proof]:
    """Import every module of this package, which registers its proofs, and return them sorted by id."""
    for module in pkgutil.iter_modules([str(PACKAGE_DIRECTORY)]):
        if module.name != "__main__":
            importlib.import_module(f"proofs.{module.name}")
    return [PROOFS[proof_id] for proof_id in sorted(PROOFS)]


def run_proofs(proofs: list[Proof], seed_count: int | None, job_count: int) -> list[ProofResult]:
    """Run each seed of each proof in a pool of single-threaded processes, and print the results in order."""
    os.environ["OMP_NUM_THREADS"] = "1"  # Inherited by the workers.
    pool, results = ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")), []
    try:
        futures = {
            proof: [pool.submit(run_trial, proof, seed) for seed in range(seed_count or proof.seed_count)]
            for proof in proofs
        }
        for proof, seed_futures in futures.items():
            results.append(ProofResult(proof, [future.result() for future in seed_futures]))
            print(results[-1].format_details(), flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m proofs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="proof ids or module names (default: all)")
    parser.add_argument("--seeds", type=int, metavar="N", help="seeds for every proof (default: 1 or 3, by proof)")
    parser.add_argument("--jobs", type=int, metavar="N", default=2, help="single-threaded processes (default: 2)")
    parser.add_argument("--write", action="store_true", help="update the results table in docs/proofs.md")
    arguments, proofs = parser.parse_args(), load_proofs()
    if arguments.jobs < 1 or (arguments.seeds is not None and arguments.seeds < 1):
        parser.error("--jobs and --seeds must be at least 1.")
    for name in arguments.names:
        if not any(proof.matches_name(name) for proof in proofs):
            choices = [*sorted({proof.module_name for proof in proofs}), *(proof.id for proof in proofs)]
            parser.error(f"{name} is not a proof id or a module name. Choose from {', '.join(choices)}.")
    selected = [proof for proof in proofs if not arguments.names or any(map(proof.matches_name, arguments.names))]

    start = time.monotonic()
    results = run_proofs(selected, arguments.seeds, arguments.jobs)
    pass_count = sum(result.status is Status.PASS for result in results)
    print(f"\n{pass_count} of {len(results)} passed in {time.monotonic() - start:.0f} s.")
    for result in sorted(results, key=lambda result: result.status):
        if result.status is not Status.PASS:
            print(result.format_summary())
    if arguments.write:
        write_results_table(MANUAL_PAGE, results)
    return int(any(result.status is Status.FAIL for result in results))


if __name__ == "__main__":
    sys.exit(main())
