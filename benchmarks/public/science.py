"""Graph networks from Jraph and e3nn, AlphaFold's Evoformer and a fluid from JAX-CFD."""

import functools
import math
from collections.abc import Callable
from typing import Any

import e3nn_jax as e3nn
import haiku as hk
import jax
import jax.numpy as jnp
import jax_cfd.base as cfd
import jraph
from alphafold.model import config as alphafold_config
from alphafold.model import layer_stack, modules, prng
from jax import Array

from benchmarks.public.program import Program, with_noise

Wrap = Callable[[Any], Any]


def _unchanged(function: Any) -> Any:
    return function


def _of_blocks(network: Callable[..., Array], data: Callable[[Array], tuple[Any, ...]]) -> Program:
    """``network(wrap, *data)`` is a Haiku function that wraps each of its blocks."""
    plain, by_hand = (hk.transform(functools.partial(network, f)) for f in (_unchanged, hk.remat))

    def arguments(key: Array) -> tuple[Any, ...]:
        return with_noise(plain.init(key, *data(key)), key), key, *data(key)

    return Program(plain.apply, by_hand.apply, arguments)


def graph_network(small: bool) -> Program:
    """Message passing with latent edges, as in MeshGraphNets."""
    nodes, edges, width, depth = (24, 96, 8, 3) if small else (2**16, 2**20, 128, 6)

    @jraph.concatenated_args
    def update(features: Array) -> Array:
        return hk.LayerNorm(-1, True, True)(hk.nets.MLP([width] * 3)(features))

    def block(graph: Any) -> Any:
        new = jraph.GraphNetwork(update, update)(graph)
        return graph._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)

    def network(wrap: Wrap, graph: Any) -> Array:
        graph = jraph.GraphMapFeatures(update, update)(graph)
        for _ in range(depth):
            graph = wrap(block)(graph)
        return jnp.mean(hk.Linear(3)(graph.nodes) ** 2)

    def data(key: Array) -> tuple[Any, ...]:
        features = (jax.random.normal(key, (count, 4)) for count in (nodes, edges))
        ends = jax.random.randint(key, (2, edges), 0, nodes)
        return (jraph.GraphsTuple(*features, *ends, None, *jnp.array([[nodes], [edges]])),)

    return _of_blocks(network, data)


def equivariant(small: bool) -> Program:
    """Convolutions with tensor products of spherical harmonics, fitted to an energy."""
    atoms, edges, width, depth = (12, 96, 4, 2) if small else (2**13, 2**18, 32, 3)
    irreps = width * e3nn.Irreps("0e + 1o + 2e")

    def block(features: Any, vectors: Any, senders: Array, receivers: Array) -> Any:
        harmonics = e3nn.spherical_harmonics(range(3), vectors, normalize=True)
        messages = e3nn.tensor_product(features[senders], harmonics, filter_ir_out=irreps)
        radial = e3nn.bessel(e3nn.norm(vectors).array[:, 0], 8, 5.0)
        messages *= hk.nets.MLP([64, messages.irreps.num_irreps], activation=jax.nn.silu)(radial)
        received = e3nn.scatter_sum(messages, dst=receivers, output_size=atoms) / (edges / atoms)
        return e3nn.gate(e3nn.haiku.Linear(f"{2 * width}x0e" + irreps)(received))

    def network(wrap: Wrap, species: Array, vectors: Array, *ends: Array) -> Array:
        features = e3nn.IrrepsArray(f"{width}x0e", hk.Embed(8, width)(species))
        for _ in range(depth):
            features = wrap(block)(features, e3nn.IrrepsArray("1o", vectors), *ends)
        return e3nn.haiku.Linear("0e")(features).array.mean() ** 2

    def data(key: Array) -> tuple[Any, ...]:
        ends = jax.random.randint(key, (2, edges), 0, atoms)
        return jax.random.randint(key, (atoms,), 0, 8), jax.random.normal(key, (edges, 3)), *ends

    return _of_blocks(network, data)


def evoformer(small: bool) -> Program:
    """Four blocks, scanned and with dropout, on the crop that AlphaFold was first trained on."""
    sequences, residues, depth = (6, 8, 2) if small else (128, 256, 4)
    config = alphafold_config.model_config("model_1").model
    settings = config.embeddings_and_evoformer.evoformer, config.global_config

    def network(wrap: Wrap, activations: Any, masks: Any) -> Array:
        iteration = modules.EvoformerIteration(*settings, is_extra_msa=False)

        def block(state: Any) -> Any:
            key, ours = state[1].split()
            return iteration(state[0], masks, is_training=True, safe_key=ours), key

        stack = layer_stack.layer_stack(depth)(wrap(block))
        out, _ = stack((activations, prng.SafeKey(hk.next_rng_key())))
        return jnp.mean(out["msa"] ** 2) + jnp.mean(out["pair"] ** 2)

    def data(key: Array) -> tuple[Any, ...]:
        shapes = {"msa": (sequences, residues, 256), "pair": (residues, residues, 128)}
        activations = {name: jax.random.normal(key, shape) for name, shape in shapes.items()}
        return activations, {name: jnp.ones(shape[:2]) for name, shape in shapes.items()}

    return _of_blocks(network, data)


def fluid(small: bool) -> Program:
    """The first velocity of a flow, from its last. Each step solves for the pressure by FFT."""
    size, steps = (16, 64) if small else (256, 1024)
    grid = cfd.grids.Grid((size, size), domain=((0, 2 * math.pi),) * 2)
    periodic = cfd.boundaries.periodic_boundary_conditions(2)

    def misfit(simulate: Wrap, velocity: Array, observed: Array) -> Array:
        step = cfd.equations.semi_implicit_navier_stokes(1.0, 1e-2, 1e-3, grid)
        last = simulate(step)(cfd.initial_conditions.wrap_variables(velocity, grid, [periodic] * 2))
        return jnp.mean((jnp.stack([each.data for each in last]) - observed) ** 2)

    def nested(step: Any) -> Any:
        count = math.isqrt(steps)
        return cfd.funcutils.repeated(jax.checkpoint(cfd.funcutils.repeated(step, count)), count)

    return Program(
        functools.partial(misfit, lambda step: cfd.funcutils.repeated(step, steps)),
        functools.partial(misfit, nested),
        lambda key: tuple(jax.random.normal(key, (2, 2, size, size))),
    )
