"""`xlatune doctor`: what is wrong with this machine, and a short run to prove the rest."""
