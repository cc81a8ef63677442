"""Measure the server's requests per second and 99th-percentile latency, on the loopback interface.

    python benchmarks/serving.py [--peer PATH] [--seconds 5] [--workers 1]
    python benchmarks/serving.py --soak MINUTES

Each request is one customer's card transactions. A peer needs its `serving` extra. Each release trains its own model
and serves it with default settings, one release at a time. --soak makes 10% of the requests invalid, compares every
response with offline prediction, and samples the server's resident memory (Linux only).
"""

import json
import math
import random
import selectors
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
from common import create_parser, fit_model, read_memory_gigabytes, start_subprocess

import relflow as rf

HOST = "127.0.0.1"
MODEL_FILE = "model.rf"


def generate_customers(customer_count: int, seed: int) -> list[dict]:
    rng = np.random.default_rng(seed)

    def generate_transaction() -> dict:
        return {
            "booked_at": (np.datetime64("2026-01-01") + np.timedelta64(rng.integers(10**7), "s")).item(),
            "amount": float(rng.lognormal(3, 1)),
            "merchant": str(rng.zipf(1.3) % 2000),
            "disputed": bool(rng.random() < 0.1),
        }

    lengths = np.clip(rng.lognormal(math.log(12), 0.9, customer_count), 1, 48).astype(int)
    return [{"trxns": [generate_transaction() for _ in range(length)]} for length in lengths]


def train_and_serve(port: int, workers: int) -> None:
    """Run in the server's subprocess, on any release."""
    booked_at = rf.DateParts(dateparts=["day_of_month", "day_of_week", "hour_of_day"])
    fields = {"booked_at": booked_at, "amount": rf.Number, "merchant": rf.Category, "disputed": rf.Boolean(mask=True)}
    table = pa.Table.from_pylist(generate_customers(512, seed=0))
    model, path = rf.Model.xs(trxns=rf.Branch(length=32, overflow="tail", fields=fields)), Path(MODEL_FILE).absolute()
    fit_model(model, table, table[:8], batch_size=128, max_epochs=1).save(path)
    rf.Deployment(checkpoint=str(path), host=HOST, port=port, workers=workers, log_level="warning").serve()


@contextmanager
def start_server(workers: int, peer: Path | None = None) -> Iterator[tuple[int, int, Path]]:
    """Yield the port, the process id and the model's path once the server accepts connections."""
    with socket.create_server((HOST, 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile("w+") as log:
        process = start_subprocess(train_and_serve, (port, workers), directory, peer, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with socket.socket() as connection:
                    if connection.connect_ex((HOST, port)) == 0:
                        break
                time.sleep(0.2)
            else:
                log.seek(0)
                sys.exit(f"The server exited with status {process.returncode} during startup:\n{log.read()}")
            yield port, process.pid, Path(directory, MODEL_FILE)
        finally:
            process.terminate()
            process.wait()


def encode_request(record: dict) -> bytes:
    body = json.dumps(record, default=lambda timestamp: timestamp.isoformat()).encode()
    head = f"POST /predict HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return head.encode() + b"\r\n\r\n" + body


def generate_load(port: int, requests: list[bytes], client_count: int, seconds: float) -> Iterator[tuple]:
    """Yield (request index, status, body, latency) per response. Each client keeps one request in flight."""
    # Raw sockets minimize the clients' CPU time, which competes with the server's.
    request_indices, deadline = cycle(range(len(requests))), time.perf_counter() + seconds
    selector, pending = selectors.DefaultSelector(), {}

    def send_request(client: socket.socket) -> None:
        pending[client] = (index := next(request_indices)), time.perf_counter(), bytearray()
        client.sendall(requests[index])

    for _ in range(client_count):
        client = socket.create_connection((HOST, port))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(client, selectors.EVENT_READ)
        send_request(client)
    while pending:
        for key, _ in selector.select():
            client = key.fileobj
            index, start, buffer = pending[client]
            if not (chunk := client.recv(1 << 16)):
                sys.exit(f"The server closed the connection before responding to request {index}.")
            buffer += chunk
            headers, separator, body = buffer.partition(b"\r\n\r\n")
            if not separator or len(body) < int(headers.lower().partition(b"content-length:")[2].split(None, 1)[0]):
                continue
            if (now := time.perf_counter()) < deadline:
                send_request(client)
            else:
                del pending[client]
                selector.unregister(client)
                client.close()
            yield index, int(headers[9:12]), body, now - start


def measure_server(name: str, port: int, seconds: float) -> dict[int, tuple[float, float]]:
    """Return the requests per second and the 99th-percentile latency, by client count."""
    requests, results = [encode_request(record) for record in generate_customers(512, seed=1)], {}
    for client_count in (1, 32):
        for _ in generate_load(port, requests, client_count, min(seconds, 2)):  # Warm-up.
            pass
        start, latencies = time.perf_counter(), []
        for _, status, body, latency in generate_load(port, requests, client_count, seconds):
            if status != 200 or b'"error"' in body:
                sys.exit(f"{name} failed with status {status}: {body[:300].decode()}")
            latencies.append(latency)
        rate, p99 = results[client_count] = len(latencies) / (time.perf_counter() - start), np.quantile(latencies, 0.99)
        print(f"{name}, {client_count:2} clients: {rate:8,.0f} requests/s, p99 {1000 * p99:7.2f} ms", flush=True)
    return results


def is_close(actual: object, expected: object) -> bool:
    """Compare two JSON values, including key order, with an absolute tolerance of 1e-4 for floats."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return list(actual) == list(expected) and is_close([*actual.values()], [*expected.values()])
    if isinstance(actual, list) and isinstance(expected, list):
        return len(actual) == len(expected) and all(map(is_close, actual, expected, strict=True))
    if isinstance(actual, float) and isinstance(expected, float):
        return abs(actual - expected) < 1e-4
    return actual == expected


def run_soak_test(port: int, pid: int, model_path: Path, minutes: float) -> bool:
    """Return whether every response matched offline prediction."""
    records, model, rng = generate_customers(1000, seed=1), rf.Model.load(model_path), random.Random(0)
    for record in rng.sample(records, len(records) // 10):
        rng.choice(record["trxns"][-32:]).update(rng.choice([{"amount": "n/a"}, {"booked_at": "now"}, {"merchant": 7}]))

    def predict_offline(record: dict) -> tuple[int, dict]:
        try:
            return 200, model.predict(record).to_pylist()[0]
        except rf.DataError as error:
            details = {"status_code": 422, "message": str(error), "field": error.field, "row": error.row}
            return 422, {"predictions": None, "error": details}

    expected, status_counts, mismatch_count = [*map(predict_offline, records)], Counter(), 0
    memory_samples, next_sample_time = [], 0.0
    for index, status, body, _ in generate_load(port, [*map(encode_request, records)], 32, 60 * minutes):
        status_counts[status] += 1
        mismatch_count += not (status == expected[index][0] and is_close(json.loads(body), expected[index][1]))
        if time.perf_counter() > next_sample_time:
            next_sample_time = time.perf_counter() + 6 * minutes  # Ten samples in total.
            memory_samples.append(int(1024 * read_memory_gigabytes("VmRSS", pid)))
    print(f"{status_counts.total():,} requests, statuses {dict(status_counts)}, {mismatch_count} incorrect responses")
    print("Server memory in MB:", *memory_samples)
    return mismatch_count == 0


def main() -> None:
    parser = create_parser(__doc__, has_peer=True)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--workers", type=int, default=1, help="for both releases; --soak always uses one")
    parser.add_argument("--soak", type=float, metavar="MINUTES")
    arguments = parser.parse_args()
    with start_server(1 if arguments.soak else arguments.workers) as (port, pid, model_path):
        if arguments.soak:
            sys.exit(0 if run_soak_test(port, pid, model_path, arguments.soak) else 1)
        results = measure_server("relflow", port, arguments.seconds)
    if arguments.peer:
        with start_server(arguments.workers, arguments.peer) as (port, _, _):
            peer_results = measure_server("   peer", port, arguments.seconds)
        for client_count, (rate, p99) in results.items():
            peer_rate, peer_p99 = peer_results[client_count]
            print(
                f"{client_count:2} clients: {rate / peer_rate:.1f} times the rate, p99 {peer_p99 / p99:.1f} times lower"
            )


if __name__ == "__main__":
    main()
