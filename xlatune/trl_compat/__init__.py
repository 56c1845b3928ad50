"""TRL's trainer classes, over xlatune's loop."""
