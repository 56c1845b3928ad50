"""Images in the data: where they stand in a conversation, their bytes, and what the model's processor makes of them."""
