"""Reading a model, the data pass, the loop, the starts and the search over K."""
