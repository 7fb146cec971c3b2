"""Learning from a stream: one pass, in order, with each batch scored before it is learnt."""
