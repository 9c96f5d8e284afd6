"""Each closed-form factor as standardised coordinates, which is all that linear response needs."""
