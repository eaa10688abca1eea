"""A tour of the Python package. go/main.go is the same program on generated stubs."""

import argparse
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from tallygrid import Batch, Client, Reading

THREADS = 16


def commit_once(client: Client, name: str, between: list[str]) -> None:
    request = client.prepare(Batch().add(f"{name}/from", -5).add(f"{name}/to", 5).put(f"{name}/note", b"rent"))
    first = client.commit(request)
    if between:
        subprocess.run(between, check=True)
    again = client.commit(request)
    found = client.read(values=[f"{name}/note"], counters=[f"{name}/from", f"{name}/to"])
    print("sent twice:", *found.counters.values(), found.values[f"{name}/note"].decode(), end=", ")
    print("at one version" if first == again else "at two versions")


def commit_many(client: Client, name: str, batches: int) -> None:
    started = time.monotonic()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(client.commit, (Batch().add(f"{name}/count", 1) for _ in range(batches))))
    rate = batches / (time.monotonic() - started)
    print(f"batches counted: {client.read(counters=[f'{name}/count']).counters[f'{name}/count']} ({rate:.0f} a second)")


def total_readings(client: Client, name: str, meters: int) -> None:
    """Each meter is read hourly for a day, and uses 0.1 an hour."""
    client.metering.import_meters({f"{name}-{meter}": {"district": name} for meter in range(meters)})
    midnight = datetime(2024, 3, 5, tzinfo=UTC)
    hours = [(midnight + timedelta(hours=hour), Decimal("0.1") * hour) for hour in range(25)]
    started = time.monotonic()
    result = client.metering.ingest(Reading(f"{name}-{meter}", *hour) for hour in hours for meter in range(meters))
    print(f"readings stored: {result.stored} ({result.stored / (time.monotonic() - started):.0f} a second)")
    client.metering.catch_up()
    for row in client.metering.rollup("district", "month", member=name, start=date(2024, 3, 1)):
        print(f"total for {row.period}: {row.total}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=100)
    parser.add_argument("--meters", type=int, default=1001)
    parser.add_argument("addresses", help="host:port, separated by commas")
    parser.add_argument("between", nargs=argparse.REMAINDER, help="a command to run before a batch is sent again")
    args = parser.parse_args()
    name = f"python-{time.time_ns()}"
    with Client.from_environment(args.addresses) as client:
        commit_once(client, name, args.between)
        commit_many(client, name, args.batches)
        total_readings(client, name, args.meters)


if __name__ == "__main__":
    main()
