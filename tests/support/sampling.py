"""Log-probabilities as a sampler and a trainer give them, and what `why` says of their temperature."""

import re

import numpy as np


def made_up_logits(random, n_tokens=1024, n_words=200):
    return random.standard_normal((n_tokens, n_words)) * random.uniform(2, 7, (n_tokens, 1))


def noisy(random, logits, size=0.03):
    return logits + size * random.standard_normal(logits.shape)


def log_softmax(logits):
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def truncated(logprobs, top_k=None, top_p=1.0):
    ordered = -np.sort(-logprobs)
    n_kept = top_k or (np.exp(ordered).cumsum(-1) < top_p).sum(-1, keepdims=True) + 1
    least = np.take_along_axis(ordered, np.broadcast_to(n_kept - 1, (len(ordered), 1)), -1)
    return log_softmax(np.where(logprobs >= least, logprobs, -np.inf))


def sampled(random, source, *sides):
    """Draw a token from each row of `source`, and return what each side gives those tokens."""
    through = np.exp(source).cumsum(-1, dtype=float)
    tokens = (through < random.random((len(source), 1)) * through[:, -1:]).sum(-1)
    return [side[np.arange(len(source)), tokens].astype(np.float32) for side in sides]


def stated_temperatures(row, side):
    """Return the least and the most that a row of `why` allows on the "reference" or the "actual"."""
    if row["cause"] != "temperature":
        return None
    low, high = re.search(rf"([0-9.]+)(?: to ([0-9.]+))? on the {side}", row["detail"]).groups()
    return float(low), float(high or low)
