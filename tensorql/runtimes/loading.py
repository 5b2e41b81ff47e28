"""Hugging Face's libraries load models and tokenizers within this context."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tensorql.core.errors import TensorQLError, require


@contextmanager
def loading(failure: str) -> Iterator[None]:
    """Keep the library's own reports off the screen, and give its errors the name of the model."""
    logging = require("transformers", "transformers", "loading a model").logging
    verbosity = logging.get_verbosity()
    hides_bars = logging.is_progress_bar_enabled() and not (sys.stderr and sys.stderr.isatty())
    logging.set_verbosity_error()
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield
    except (Exception, SystemExit) as error:  # Its errors share no narrower class.
        text = " ".join(str(error).split())
        hints = ["if you trust its code, pass --trust-remote-code"] if "trust_remote_code" in text else []
        hints += ["for a folder of mlx-lm, add --runtime mlx"] if "quant_method" in text else []
        raise TensorQLError(f"{failure}: {text}", hints=hints) from error
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()
