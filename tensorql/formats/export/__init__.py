"""An export writes a snapshot as a file or a folder. Each format's own writer lies beside its reader."""
