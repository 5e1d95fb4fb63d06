"""The programs of ``benchmarks.tiles`` in PyTorch, under ``torch.compile`` with a memory budget."""

import importlib
import itertools
import types
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.speed.pytorch import tensor

_numbers = itertools.count()


def _losses(torch: Any) -> dict[str, Callable[..., Any]]:
    nn = torch.nn.functional

    def smoothed(head: Any, labels: Any) -> Any:
        logits, real = head[0] @ head[1], labels > 0
        each = nn.cross_entropy(logits, labels.long(), label_smoothing=0.1, reduction="none")
        total = ((each + 1e-4 * logits.logsumexp(1) ** 2) * real).sum() / real.sum()
        return total, (logits.argmax(1) == labels).float().mean()

    def distillation(head: Any, labels: Any, teacher: Any) -> Any:
        logits, targets = head[0] @ head[1], (teacher[0] @ teacher[1] / 2).softmax(1)
        soft = nn.kl_div((logits / 2).log_softmax(1), targets, reduction="batchmean")
        return 4 * soft + nn.cross_entropy(logits, labels.long()), ()

    def preference(head: Any, labels: Any) -> Any:
        log_p = (head[0] @ head[1]).log_softmax(1)
        chosen, rejected = log_p.gather(1, labels[:, None].long()).reshape(2, 4, -1).mean(2)
        entropy = -(log_p.exp() * log_p).sum(1).mean()
        return -nn.logsigmoid(chosen - rejected).mean() - entropy / 100, entropy

    def contrastive(parameters: Any) -> Any:
        images, texts = (nn.normalize(side, dim=1) for side in parameters[:2])
        logits, labels = images @ texts.T * parameters[2].exp(), torch.arange(len(images))
        return (nn.cross_entropy(logits, labels) + nn.cross_entropy(logits.T, labels)) / 2, ()

    def alibi(layers: Any, x: Any) -> Any:
        distances = torch.arange(len(x))[:, None] - torch.arange(len(x))
        slopes = 0.5 ** torch.arange(1, 17)[:, None, None]
        for kernels in layers:
            queries, keys, values = (torch.einsum("td,dhe->hte", x, each) for each in kernels)
            capped = 30 * torch.tanh((queries @ keys.mT / 8 - slopes * distances) / 30)
            weights = torch.where(distances >= 0, capped, -1e30).softmax(2)
            x = x + (weights @ values).transpose(0, 1).reshape(x.shape)
        return x.square().mean(), ()

    def pairwise(parameters: Any, targets: Any) -> Any:
        features = torch.tanh((parameters[0][:, None] - targets) @ parameters[1])
        return torch.exp(-features.square().sum(2)).mean(), ()

    def long_mlp(layers: Any, x: Any) -> Any:
        for gate, up, down in layers:
            x = x + (nn.silu(x @ gate) * (x @ up)) @ down
        return x.square().mean(), ()

    def messages(layers: Any, nodes: Any, senders: Any, receivers: Any) -> Any:
        for first, second in layers:
            sent = nn.silu(torch.cat([nodes[senders], nodes[receivers]], 1) @ first) @ second
            nodes = nodes + torch.zeros_like(nodes).index_add(0, receivers.long(), sent) / 32
        return nodes.square().mean(), ()

    found = smoothed, distillation, preference, contrastive, alibi, pairwise, long_mlp, messages
    return {each.__name__: each for each in found}


def twin(name: str, arguments: Any) -> tuple[Callable[[], Any], list[Any]] | None:
    """The loss on these arguments, and the arrays that it trains."""
    if (loss := _losses(importlib.import_module("torch")).get(name)) is None:
        return None
    trained, *data = jax.tree.map(tensor, arguments)
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(trained)]
    return lambda: loss(trained, *data)[0], leaves


def compiled_step(loss: Callable[[], Any], leaves: list[Any], budget: float) -> Callable[[], Any]:
    """It gives the loss and the gradients. A ``budget`` of 1 is the default, and 0 saves least."""
    torch = importlib.import_module("torch")

    def call() -> Any:
        return loss()

    # Compiled code is cached by its function's code object, which says nothing of the budget.
    code = call.__code__.replace(co_name=f"step_{next(_numbers)}")
    own = types.FunctionType(code, call.__globals__, closure=call.__closure__)
    compiled = torch.compile(own, dynamic=False, fullgraph=True)

    def run() -> Any:
        value = compiled()
        return value.detach(), torch.autograd.grad(value, leaves)

    with importlib.import_module("torch._functorch.config").patch(activation_memory_budget=budget):
        run()
    return run


def peak_bytes(run: Callable[[], Any]) -> int:
    """The most that a step allocates at once, less its gradients, which XLA does not count."""
    profiler = importlib.import_module("torch.profiler")
    with profiler.profile(profile_memory=True) as profile:
        _, gradients = run()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes() * (event.name() == "[memory]")
        peak = max(peak, held)
    return peak - sum(gradient.nbytes for gradient in gradients)
