"""Where a model's bytes come from: files, the model hub and bundles."""
