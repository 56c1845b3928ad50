"""Operations that are traced otherwise for XLA than torch would trace them."""
