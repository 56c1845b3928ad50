"""A result's config, tokenizer, processor and chat template: the publisher's files, with a run's changes."""
