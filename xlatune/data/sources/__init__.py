"""Where records come from: files, folders, the hub or memory, and which are for training and for evaluation."""
