"""`SFTTrainer`: the shape of TRL's class, over xlatune's loop."""
