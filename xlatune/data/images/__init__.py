"""Images: their bytes, and what the model's processor makes of them."""
