"""Arrays in, numbers out: mergeable partials and the metrics finished from them."""
