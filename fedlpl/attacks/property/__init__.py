"""Property inference: does a batch, or a client's data, hold a property?"""
