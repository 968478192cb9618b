"""The training process's side: it starts the helpers and collects batches."""
