"""Random faults in a torch model: one of its operations, constants, masks or weights is changed.

Nothing here knows what an operation is for, or which causes TensorQL can name.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

OTHER_FUNCTIONS = {
    "add": torch.sub,
    "sub": torch.add,
    "neg": torch.positive,
    "sin": torch.cos,
    "cos": torch.sin,
    "tanh": torch.sigmoid,
    "sigmoid": torch.tanh,
    "rsqrt": torch.reciprocal,
    "mean": torch.sum,
    "exp": torch.exp2,
    "gelu": lambda x, **_: functional.silu(x),
    "silu": lambda x, **_: functional.gelu(x),
    "relu": lambda x, **_: functional.leaky_relu(x),
    "softplus": lambda x, **_: functional.relu(x),
}


@dataclass(frozen=True)
class Mutation:
    path: str
    """The module whose own code or weight is changed."""
    kind: str
    text: str
    is_called: bool = True


def _size(rng):
    return 10 ** rng.uniform(-3, 0)


def _rows(values):
    return values.view(-1, values.shape[-1]) if values.ndim else values.view(1, 1)


def _damaged(kind, values, rng):
    """The same `rng` state does the same damage to any values of one shape."""
    values = values.clone(memory_format=torch.contiguous_format)
    rows = _rows(values)
    row = rng.randrange(len(rows))
    column = rng.randrange(rows.shape[1])
    factor = rng.choice([0, -1, 1 + _size(rng)])
    if kind == "scale":
        values *= 1 + _size(rng)
    elif kind == "offset":
        values += _size(rng) / 10
    elif kind == "tail":
        values.view(-1)[-rng.randint(1, 16) :] = 0
    elif kind == "row":
        rows[row] *= factor
    elif kind == "column":
        rows[:, column] *= factor
    elif kind == "element":
        rows[row, column] = rng.choice([0, 1, 100, torch.nan])
    elif kind == "shift":
        values = values.roll(1, rng.randrange(max(1, values.ndim))) if values.ndim else -values
    elif kind == "overflow":
        gain = 10 ** rng.uniform(4, 5)
        values = torch.where((values.float() * gain).half().isinf(), rng.choice([0, torch.inf]), values)
    return values


DAMAGES = ("scale", "offset", "tail", "row", "column", "element", "shift", "overflow")


def _is_constant(value):
    return isinstance(value, float) and value not in (0, 1) and abs(value) < 1e4


def _is_mask(value):
    if not torch.is_tensor(value) or value.numel() < 2:
        return False
    return value.dtype == torch.bool or (value.is_floating_point() and bool(value.min() < -1e4))


def _kinds_for(name, arguments, result):
    """Return the mutations that suit one call."""
    if not torch.is_tensor(result) or not result.numel() or name.endswith("_") or name in ("getitem", "get"):
        return []
    if any(
        result is argument or (torch.is_tensor(argument) and result._base is not None)
        for argument in arguments
    ):
        return []
    kinds = ["damage"] if result.is_floating_point() else []
    kinds += ["function"] if name in OTHER_FUNCTIONS and result.is_floating_point() else []
    kinds += ["constant"] if any(map(_is_constant, arguments)) else []
    kinds += ["mask"] if any(map(_is_mask, arguments)) else []
    return kinds


class _OwnCalls(TorchFunctionMode):
    """Passes each function that a module's own code calls through `call`, with its number."""

    def __init__(self, call):
        super().__init__()
        self.call = call
        self.depth = 0
        self.counts = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if self.depth:
            return function(*args, **kwargs or {})
        name = getattr(function, "__name__", "").removeprefix("__").removesuffix("__")
        self.counts[name] += 1
        return self.call((name, self.counts[name]), function, args, kwargs or {})


def _intercept(module, call):
    mode = _OwnCalls(call)

    def outside(forward):
        def run(*args, **kwargs):
            mode.depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                mode.depth -= 1

        return run

    def inside(*args, **kwargs):
        mode.counts.clear()
        with mode:
            return own(*args, **kwargs)

    for child in list(module.modules())[1:]:
        child.forward = _like(child.forward, outside(child.forward))
    own = module.forward
    module.forward = _like(own, inside)


def _like(original, function):
    function.__wrapped__ = original
    return function


def sites_of(model, inputs):
    """List what can be mutated: a module's path, one of its calls, and a kind. It spoils the model."""
    sites = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            name = getattr(function, "__name__", "").removeprefix("__").removesuffix("__")
            path, counts = stack[-1]
            counts[name] += 1
            kinds = _kinds_for(name, [*args, *(kwargs or {}).values()], result)
            sites.extend((path, (name, counts[name]), kind) for kind in kinds)
            return result

    stack = [("", Counter())]
    for path, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, path=path: stack.append((path, Counter())))
        module.register_forward_hook(lambda *_: stack.pop() and None)
    with torch.no_grad(), Watcher():
        model(**inputs)
    return list(dict.fromkeys(sites))


def mutate(model, sites, rng):
    kind = rng.choices(["damage", "function", "constant", "mask", "weight"], [5, 1, 1, 1, 2])[0]
    if kind == "weight":
        name, parameter = rng.choice(list(model.named_parameters()))
        damage = rng.choice(DAMAGES[:-1])
        parameter.data = _damaged(damage, parameter.data, rng)
        path = name.rpartition(".")[0]
        return Mutation(path, kind, f"{damage} in {name}", any(site[0] == path for site in sites))
    path, site, kind = rng.choice([each for each in sites if each[2] == kind] or sites)
    kind = rng.choice(DAMAGES) if kind == "damage" else kind
    state = rng.getstate()
    rng.random()

    def call(key, function, args, kwargs):
        if key != site:
            return function(*args, **kwargs)
        own = type(rng)()
        own.setstate(state)
        if kind == "function":
            return OTHER_FUNCTIONS[site[0]](*args, **kwargs)
        if kind in DAMAGES:
            return _damaged(kind, function(*args, **kwargs), own)
        change = _changed_constant if kind == "constant" else _changed_mask
        return function(
            *(change(each, own) for each in args), **{k: change(v, own) for k, v in kwargs.items()}
        )

    _intercept(model.get_submodule(path), call)
    return Mutation(path, kind, f"{kind} at {site[0]} {site[1]} of {path or 'the model'}")


class Regraded(torch.autograd.Function):
    @staticmethod
    def forward(context, values, change):
        context.change = change
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


def mutate_backward(model, sites, rng):
    """The forward pass stays the same to the bit.

    One operation damages the gradient that it takes or one that it gives, cuts one off, or has the
    derivative of another function.
    """
    kind = rng.choices(["damage", "cut", "function"], [6, 2, 1])[0]
    wanted = "function" if kind == "function" else "damage"
    path, site, found = rng.choice([each for each in sites if each[2] == wanted] or sites)
    kind = rng.choice(DAMAGES) if kind == "damage" or found != wanted else kind
    is_of_argument = rng.random() < 0.6
    state = rng.getstate()
    rng.random()

    def seeded():
        own = type(rng)()
        own.setstate(state)
        return own

    def spoiled(values):
        if kind == "cut":
            return values.detach()
        return Regraded.apply(values, lambda gradient: _damaged(kind, gradient, seeded()))

    def call(key, function, args, kwargs):
        if key != site:
            return function(*args, **kwargs)
        if kind == "function":
            other = OTHER_FUNCTIONS[site[0]](*args, **kwargs)
            return function(*args, **kwargs).detach() + (other - other.detach())
        tracked = [at for at, each in enumerate(args) if torch.is_tensor(each) and each.requires_grad]
        if not (is_of_argument and tracked):
            return spoiled(function(*args, **kwargs))
        at = seeded().choice(tracked)
        return function(*args[:at], spoiled(args[at]), *args[at + 1 :], **kwargs)

    _intercept(model.get_submodule(path), call)
    return Mutation(path, kind, f"{kind} in the backward of {site[0]} {site[1]} of {path or 'the model'}")


def _changed_constant(value, rng):
    return value * rng.choice([1 + _size(rng), 10, 0.1, 1000]) if _is_constant(value) else value


def _changed_mask(value, rng):
    if not _is_mask(value):
        return value
    if rng.random() < 0.5:
        return value.roll(1, -1)
    return torch.ones_like(value) if value.dtype == torch.bool else torch.zeros_like(value)
