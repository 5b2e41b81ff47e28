"""The data model is made of element types, boxes, catalogs, tensors, snapshots and errors."""
