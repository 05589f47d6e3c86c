"""A synchronous parameter server, over `torch.distributed.rpc`."""
