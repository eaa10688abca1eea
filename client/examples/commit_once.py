"""Commits a batch through a bare generated stub, sends it again, and finds it counted once."""

import sys

import grpc
from tallygrid.v1 import grid_pb2 as api
from tallygrid.v1.grid_pb2_grpc import GridServiceStub

grid = GridServiceStub(grpc.insecure_channel(sys.argv[1]))
session = grid.OpenSession(api.OpenSessionRequest()).session
key = f"example/{session}"
batch = api.CommitRequest(session=session, sequence=1, increments=[api.Increment(key=key, delta=5)])

first, again = grid.Commit(batch), grid.Commit(batch)
total = int(grid.Read(api.ReadRequest(counters=[key])).counters[0].total)
assert (again.version, total) == (first.version, 5)
print(f"sent twice, counted once: {total} at version {first.version}")
