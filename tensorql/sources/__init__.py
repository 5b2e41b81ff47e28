"""Files, folders, URLs and live objects as snapshots. Knows no queries."""
