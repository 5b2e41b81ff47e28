"""The data model: types, shapes, catalogs, tensors, snapshots and answers."""
