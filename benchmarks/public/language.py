"""Language models from Tunix and Hugging Face Transformers, and Flax's LSTM."""

import dataclasses
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import transformers
from flax import nnx
from jax import Array, P, lax
from transformers.models.bert import modeling_flax_bert as bert
from transformers.models.llama import modeling_flax_llama as llama
from transformers.models.t5 import modeling_flax_t5 as t5
from tunix.distillation.strategies.logit import LogitStrategy
from tunix.models.qwen3 import model as qwen
from tunix.sft.peft_trainer import _default_loss_fn

from benchmarks.public.program import Program, along_sequence, checkpointing, compute_dtype

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class _Qwen:
    """A published Qwen3, cut to four layers."""

    def __init__(self, config: Any, small: bool) -> None:
        config = dataclasses.replace(config, num_layers=4, dtype=compute_dtype(small))
        if small:
            sizes = {"vocab_size": 200, "embed_dim": 32, "hidden_dim": 48, "head_dim": 8}
            config = dataclasses.replace(config, num_layers=2, **sizes)
        self.config, self.shape = config, (2, 32) if small else (4, 2048)

    def parameters(self, key: Array) -> Any:
        return nnx.state(qwen.Qwen3(self.config, rngs=nnx.Rngs(key)))

    def batch(self, key: Array) -> tuple[Array, ...]:
        """The tokens, those that count, their positions and the causal mask."""
        tokens = jax.random.randint(key, self.shape, 0, self.config.vocab_size)
        positions = jnp.broadcast_to(jnp.arange(self.shape[1]), self.shape)
        return tokens, tokens > 9, positions, positions[:, :, None] >= positions[:, None]

    def model(self, parameters: Any, remat: Any = qwen.RematConfig.NONE) -> Any:
        config = dataclasses.replace(self.config, remat_config=remat)
        empty = nnx.eval_shape(lambda: qwen.Qwen3(config, rngs=nnx.Rngs(0)))
        return nnx.merge(nnx.graphdef(empty), parameters, copy=True)


def qwen3(small: bool) -> Program:
    network = _Qwen(qwen.ModelConfig.qwen3_0p6b(), small)

    def loss(parameters: Any, *batch: Array) -> Array:
        return _default_loss_fn(network.model(parameters), *batch).primary_loss.compute()

    def by_hand(parameters: Any, *batch: Array) -> Array:
        tokens, counted, positions, mask = batch
        model = network.model(parameters, qwen.RematConfig.DECODER)
        hidden, _ = model(tokens, positions, None, mask, skip_lm_head=True)
        losses = along_sequence(
            lambda hidden, labels: cross_entropy(model.compute_final_logits(hidden), labels),
            hidden,
            jnp.roll(tokens, -1, 1),
        )
        return losses[:, :-1].mean(where=counted[:, 1:])

    return Program(loss, by_hand, lambda key: (network.parameters(key), *network.batch(key)))


def qwen3_distilled(small: bool) -> Program:
    student = _Qwen(qwen.ModelConfig.qwen3_0p6b(), small)
    teacher = _Qwen(qwen.ModelConfig.qwen3_1p7b(), small)

    def logits(model: Any, tokens: Array, positions: Array, mask: Array) -> Array:
        return model(tokens, positions, None, mask)[0]

    def labels(tokens: Array, **_: Array) -> Array:
        return jax.nn.one_hot(jnp.roll(tokens, -1, 1), student.config.vocab_size)

    strategy = LogitStrategy(logits, logits, labels)

    def loss(parameters: Any, frozen: Any, *batch: Array) -> Array:
        inputs = {"tokens": batch[0], "positions": batch[2], "mask": batch[3]}
        targets = strategy.get_teacher_outputs(teacher.model(frozen), inputs)
        return strategy.get_train_loss(student.model(parameters), targets, inputs)[0]

    def by_hand(parameters: Any, frozen: Any, *batch: Array) -> Array:
        tokens, _, positions, mask = batch
        models = student.model(parameters, qwen.RematConfig.DECODER), teacher.model(frozen)

        def of_tokens(ours: Array, theirs: Array, following: Array) -> Array:
            both = models[0].compute_final_logits(ours), models[1].compute_final_logits(theirs)
            one_hot = jax.nn.one_hot(following, student.config.vocab_size)
            return jnp.full(following.shape, strategy.compute_loss(*both, one_hot)[0])

        hidden = (model(tokens, positions, None, mask, skip_lm_head=True)[0] for model in models)
        return along_sequence(of_tokens, *hidden, jnp.roll(tokens, -1, 1)).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        first, second = jax.random.split(key)
        return student.parameters(first), teacher.parameters(second), *student.batch(key)

    return Program(loss, by_hand, arguments)


def llama_on_a_mesh(small: bool) -> Program:
    """Its axes are FSDP's and tensor parallelism's. Only the arguments say how it is sharded."""
    shape, width, classes = ((4, 32), 64, 200) if small else ((8, 2048), 2048, 32000)
    config = transformers.LlamaConfig(
        classes, width, 11 * width // 4, 2 if small else 4, 16, max_position_embeddings=shape[1]
    )
    module = llama.FlaxLlamaForCausalLMModule(config, compute_dtype(small))

    def inputs(tokens: Array) -> tuple[Array, ...]:
        return tokens, jnp.ones_like(tokens), jnp.broadcast_to(jnp.arange(shape[1]), shape)

    def loss(parameters: Any, tokens: Array, labels: Array) -> Array:
        logits = module.apply(parameters, *inputs(tokens)).logits
        return cross_entropy(logits.astype(jnp.float32), labels).mean()

    def by_hand(parameters: Any, tokens: Array, labels: Array) -> Array:
        def of_tokens(hidden: Array, labels: Array) -> Array:
            logits = module.apply(parameters, method=lambda model: model.lm_head(hidden))
            return cross_entropy(logits.astype(jnp.float32), labels)

        with checkpointing(llama.FlaxLlamaDecoderLayer):
            hidden = module.apply(parameters, method=lambda model: model.model(*inputs(tokens))[0])
        return along_sequence(of_tokens, hidden, labels).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        tokens, labels = jax.random.randint(key, (2, *shape), 0, classes)
        return module.init(key, *inputs(tokens)), tokens, labels

    def spec(path: Any, parameter: Any) -> Any:
        narrows = path[-2].key in ("o_proj", "down_proj", "embed_tokens")
        return P() if parameter.ndim == 1 else P("y", "x") if narrows else P("x", "y")

    def specs(parameters: Any, *_: Any) -> Any:
        return jax.tree.map_with_path(spec, parameters), P("x"), P("x")

    return Program(loss, by_hand, arguments, specs)


def bert_masked(small: bool) -> Program:
    shape = (4, 32) if small else (32, 512)
    sizes = (200, 24, 2, 2, 96) if small else (30522, 768, 4, 12, 3072)
    config = transformers.BertConfig(*sizes)
    module = bert.FlaxBertForMaskedLMModule(config, compute_dtype(small))

    def inputs(tokens: Array) -> tuple[Any, ...]:
        positions = jnp.broadcast_to(jnp.arange(shape[1]), shape)
        return tokens, tokens > 0, jnp.zeros_like(tokens), positions, None

    def token_losses(logits: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(labels, config.vocab_size))

    def loss(parameters: Any, key: Array, tokens: Array, labels: Array) -> Array:
        out = module.apply(parameters, *inputs(tokens), False, rngs={"dropout": key})
        return token_losses(out.logits, labels).mean(where=labels > 0)

    def by_hand(parameters: Any, key: Array, tokens: Array, labels: Array) -> Array:
        table = parameters["params"]["bert"]["embeddings"]["word_embeddings"]["embedding"]

        def encode(model: Any) -> Array:
            return model.bert(*inputs(tokens), deterministic=False)[0]

        def of_tokens(hidden: Array, labels: Array) -> Array:
            return token_losses(
                module.apply(parameters, method=lambda m: m.cls(hidden, table)), labels
            )

        with checkpointing(bert.FlaxBertLayer):
            hidden = module.apply(parameters, method=encode, rngs={"dropout": key})
        return along_sequence(of_tokens, hidden, labels).mean(where=labels > 0)

    def arguments(key: Array) -> tuple[Any, ...]:
        tokens, labels = jax.random.randint(key, (2, *shape), 0, config.vocab_size)
        return module.init(key, *inputs(tokens)), key, tokens, labels

    return Program(loss, by_hand, arguments)


def t5_smoothed(small: bool) -> Program:
    batch, source, target = (4, 32, 16) if small else (32, 512, 256)
    sizes = (200, 24, 8, 96, 2, 2, 3) if small else (32128, 768, 64, 3072, 2, 2, 12)
    config = transformers.T5Config(*sizes)
    module = t5.FlaxT5ForConditionalGenerationModule(config, compute_dtype(small))

    def inputs(tokens: Array, labels: Array) -> tuple[Array, ...]:
        return tokens, tokens > 0, jnp.roll(labels, 1, 1), jnp.ones_like(labels)

    def token_losses(logits: Array, labels: Array) -> Array:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, config.vocab_size), 0.1)
        return optax.softmax_cross_entropy(logits, targets)

    def forward(parameters: Any, key: Array, *batch: Array, **options: Any) -> Any:
        options |= {"deterministic": False, "rngs": {"dropout": key}}
        return module.apply(parameters, *inputs(*batch), **options)

    def loss(parameters: Any, key: Array, tokens: Array, labels: Array) -> Array:
        return token_losses(forward(parameters, key, tokens, labels).logits, labels).mean()

    def by_hand(parameters: Any, key: Array, tokens: Array, labels: Array) -> Array:
        table = parameters["params"]["shared"]["embedding"].astype(module.dtype)
        with checkpointing(t5.FlaxT5Block):
            out = forward(parameters, key, tokens, labels, output_hidden_states=True)
        hidden = (out.decoder_hidden_states[-1] * config.d_model**-0.5).astype(module.dtype)
        return along_sequence(lambda x, y: token_losses(x @ table.T, y), hidden, labels).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        data = [jax.random.randint(key, (batch, n), 0, config.vocab_size) for n in (source, target)]
        return module.init(key, *inputs(*data)), key, *data

    return Program(loss, by_hand, arguments)


def lstm(small: bool) -> Program:
    """It predicts a number at each step, so the state of every step is a result."""
    batch, steps, width = (2, 64, 8) if small else (128, 4096, 512)
    layer = nn.RNN(nn.OptimizedLSTMCell(width))

    def loss(parameters: Any, x: Array, y: Array) -> Array:
        return optax.l2_loss(layer.apply(parameters[0], x) @ parameters[1], y).mean()

    def by_hand(parameters: Any, x: Array, y: Array) -> Array:
        @jax.checkpoint
        def segment(state: Any, data: Any) -> tuple[Any, Array]:
            state, out = layer.apply(parameters[0], data[0], initial_carry=state, return_carry=True)
            return state, optax.l2_loss(out @ parameters[1], data[1]).mean()

        count = math.isqrt(steps)
        data = [each.reshape(batch, count, -1, *each.shape[2:]).swapaxes(0, 1) for each in (x, y)]
        return lax.scan(segment, (jnp.zeros((batch, width)),) * 2, data)[1].mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        x = jax.random.normal(key, (batch, steps, 32))
        return (layer.init(key, x), jax.random.normal(key, (width,))), x, x[..., 0]

    return Program(loss, by_hand, arguments)
