"""Runs the Python and Go tours at a size that shows their rates, each on a fresh cluster."""

from local_cluster import TOURS, output, running

for language, tour in TOURS.items():
    with running() as cluster:
        print(language)
        print(output(*tour, "--batches", "20000", "--meters", "40000", ",".join(cluster.addresses)))
