"""The confirmation: fresh launches of exactly what is exported, on which the verdict and the promise rest."""
