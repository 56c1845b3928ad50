"""`SFTTrainer`: the shape of TRL's class, over the loop of xlatune."""
