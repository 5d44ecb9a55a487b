"""Trains the digit model data-parallel in two processes, and compares the losses with one's.

Run with no arguments, it starts the processes itself on the loopback address. On a cluster, run
`train` on each machine after `jax.distributed.initialize()`.
"""

import json
import socket
import subprocess
import sys

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sklearn.datasets import load_digits
from train_digits import create, optimizer, train_step, with_jaxops

STEPS, BATCH = 20, 64


def train():
    mesh = Mesh(np.array(jax.devices()), ("batch",))

    def spread(array, *axes):
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)

    digits, params = load_digits(), create(jax.random.key(0))
    params, moments = jax.tree.map(spread, (params, optimizer.init(params)))
    losses = []
    for rows in np.random.default_rng(0).integers(len(digits.images), size=(STEPS, BATCH)):
        images, labels = digits.images[rows, ..., None] / 16, digits.target[rows]
        batch = spread(images, "batch"), spread(labels, "batch")
        params, moments, loss = train_step(with_jaxops, params, moments, *batch)
        losses.append(float(loss))
    return losses


def worker(address, rank):
    jax.distributed.initialize(
        address, num_processes=2, process_id=int(rank), coordinator_bind_address=address
    )
    print(json.dumps(train()))


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen([sys.executable, __file__, address, str(rank)], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        printed = [process.communicate(timeout=600)[0] for process in workers]
    finally:
        for process in workers:
            process.kill()
    together, alone = json.loads(printed[0].splitlines()[-1]), train()
    print("step  two processes  one process")
    for step in range(0, STEPS, 4):
        print(f"{step:4}  {together[step]:13.6f}  {alone[step]:11.6f}")
    np.testing.assert_allclose(together, alone, rtol=1e-4)
    print("The losses match.")


if __name__ == "__main__":
    worker(*sys.argv[1:]) if sys.argv[1:] else main()
