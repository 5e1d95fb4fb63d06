"""One data-parallel step on two processes that talk over loopback."""

import os
import socket
import subprocess
import sys

import chex
import jax
import numpy as np

import jaxops


def step(ops, parameters, images):
    def loss(parameters):
        x = ops.relu(ops.conv(images, parameters["kernel"], parameters["bias"]))
        return ops.log_softmax(ops.max_pool(x, (2, 2), (2, 2)))[..., 0].mean()

    return jax.tree.map(lambda p, g: p - 0.5 * g, parameters, jax.grad(loss)(parameters))


def data():
    random = np.random.default_rng(0)
    kernel, bias, images = (
        np.float32(random.normal(size=s)) for s in ((3, 3, 2, 8), 8, (4, 6, 6, 2))
    )
    return {"kernel": kernel, "bias": bias}, images


def worker(port, process, path):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, process, initialization_timeout=120, coordinator_bind_address=address
    )
    parameters, images = data()
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "batch"), jax.P("batch"))
    images = jax.make_array_from_process_local_data(sharding, np.split(images, 2)[process])
    updated = jax.jit(lambda *args: step(jaxops, *args))(parameters, images)
    np.savez(path, **{name: array.addressable_data(0) for name, array in updated.items()})


def test_both_processes_take_the_step_that_one_would(tmp_path):
    from tests.support.workloads import STOCK

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    paths = [tmp_path / f"{process}.npz" for process in range(2)]
    # gRPC would send even loopback traffic to a configured proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, str(port), str(process), path],
            env=environment | {"JAX_PLATFORMS": "cpu"},
        )
        for process, path in enumerate(paths)
    ]
    try:
        assert [process.wait(timeout=240) for process in workers] == [0, 0]
    finally:
        for process in workers:
            process.kill()
    updated = [dict(np.load(path)) for path in paths]
    chex.assert_trees_all_close(step(STOCK, *data()), *updated, rtol=1e-5, atol=1e-6)


if __name__ == "__main__":
    worker(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
