"""The wire contract: `splitserve/v1` holds the protos, `v1` the code generated from them."""
