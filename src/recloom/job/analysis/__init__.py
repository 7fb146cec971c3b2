"""Questions about data and models that training and scoring do not answer."""
